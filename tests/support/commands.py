"""Runs the real `tritongate` command."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.eas import Client

COMMAND = (str(Path(sys.executable).with_name("tritongate")),)
_START_SECONDS = 400  # Enough for a dozen TensorFlow processes on a busy machine. A start that fails ends the command.


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TRITONGATE_")}
    return {**inherited, **(extra or {})}


def run(*arguments, status=0, command=COMMAND, env=None, cwd=None):
    """Returns all that it printed."""
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, env=environment(env), cwd=cwd, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


@dataclass
class Running:
    process: subprocess.Popen
    log: Path
    port: int

    @property
    def output(self):
        return self.log.read_text()

    def wait_for_output(self, text, seconds=90):
        """Fails at once if the command ends or prints a traceback first, and shows what it printed instead."""
        deadline = time.monotonic() + seconds

        def printed():
            ended, output = self.process.poll() is not None, self.output
            hopeless = ended or "Traceback" in output or time.monotonic() > deadline
            assert text in output or not hopeless, f"{text!r} was not printed:\n{output}"
            return text in output

        wait_for(printed, math.inf)

    def client(self, token=""):
        return Client(self.port, token)

    def processes(self, text):
        """Its live descendants with this text in their command line, oldest first."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if text in " ".join(process.cmdline()):
                    found.append(process)
        return sorted(found, key=psutil.Process.create_time)

    def model_process(self, service):
        """`service` may end in a version. Only a portable model's name goes on with its signature."""
        return (self.processes(f"/{service}.") or self.processes(f"/{service}/"))[-1]

    def interrupt(self):
        """As a terminal does on Ctrl-C: to the whole foreground group."""
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)


@contextlib.contextmanager
def start(*arguments, port=0, command=COMMAND, env=None, cwd=None):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, *map(str, arguments)], stdout=log, stderr=log, env=environment(env), cwd=cwd, process_group=0
        )
        running = Running(process, Path(log.name), port)
        try:
            yield running
        finally:
            if process.poll() is None:
                running.interrupt()
        assert "Traceback" not in running.output, running.output


@contextlib.contextmanager
def serve(*arguments, **options):
    port = free_port()
    with start("serve", *arguments, "--port", port, port=port, **options) as running:
        running.wait_for_output("Serving the models" if "--triton" in arguments else "Ready on", _START_SECONDS)
        wait_for(lambda: running.client().get("/readyz").status == 200)
        yield running


@contextlib.contextmanager
def triton(repository, *arguments, port=None):
    port = port or free_port()
    with start("triton", repository, "--grpc-port", port, *arguments, port=port) as running:
        running.wait_for_output("Triton serves", _START_SECONDS)
        yield running


def open_channel(port):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    return grpc.insecure_channel(f"127.0.0.1:{port}", options)


@contextlib.contextmanager
def triton_stub(port):
    with open_channel(port) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def statistics(port, model):
    with triton_stub(port) as stub:
        return stub.ModelStatistics(service_pb2.ModelStatisticsRequest(name=model)).model_stats[0]
