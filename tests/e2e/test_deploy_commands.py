"""The containers' own commands, taken from the files in deploy/ and run as local processes.

A container's paths become temporary folders, its ports free ones on loopback, and NVIDIA's `tritonserver` the
embedded one. That has no native ONNX backend, so ours serves the model.
"""

import contextlib
import json
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import trustme

from tests.support import commands, deploy, eas, models
from tests.support.comparing import compare
from tritongate import cli
from tritongate.doctor import frameworks
from tritongate.supervisor.triton import installation

_X = np.array([[1, 2]], np.float32)


class Machine:
    def __init__(self, root):
        self.root = root
        self.ports = {port: commands.free_port() for port in (8000, 8001, 8002, 8080, 8081)}
        self._triton = installation.find()
        self._backends = self.path("/opt/tritonserver/backends")
        (self._backends / "python").mkdir(parents=True)
        for file in self._triton.python_backend:
            Path(shutil.copy(file, self._backends / "python")).chmod(0o755)
        self.path("/models").mkdir()
        image = deploy.Image.named("tritongate-triton:any")
        (step,) = (step for step in image.steps if step[:2] == ["python3", "-m"] and step[2] != "venv")
        self.run(step)
        source, target = image.all("COPY")[-1].split()
        self.write(target, (deploy.DEPLOY.parent / source).read_bytes())

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def write(self, inside, content):
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_bytes(content)

    def models(self):
        return [config.parent.name for config in self.path("/models/repository").glob("*/config.pbtxt")]

    def _local(self, word):
        word = re.sub(r"\b80(0[012]|8[01])\b", lambda port: str(self.ports[int(port[0])]), word)
        word = re.sub(r"^(--[\w-]+=)?/(?=opt|models|settings|secrets)", rf"\1{self.root}/", word)
        return re.sub(r"0\.0\.0\.0|(?<==)(shop-)?triton(?=:)", "127.0.0.1", word)

    def _options(self, command, variables=None):
        local = {name: self._local(value) for name, value in (variables or {}).items()}
        local["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return {"command": [self._local(word) for word in command], "env": local}

    def run(self, command, *more, variables=None, **options):
        return commands.run(*more, **self._options(command, variables), **options)

    def start_gateway(self, image, arguments, variables=None):
        return commands.start(**self._options([*image.entrypoint, *arguments], image.environment | (variables or {})))

    @contextlib.contextmanager
    def start_triton(self, image, arguments):
        script, server, *flags = image.entrypoint
        assert (script, server) == ("/opt/nvidia/nvidia_entrypoint.sh", "tritonserver")
        options = self._options([*flags, *arguments])
        options["command"].insert(0, self._triton.server)
        options["env"]["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, self._triton.libraries))
        here = [f"--backend-directory={self._backends}"]
        for kind, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
            here += [f"--{kind}-address=127.0.0.1", f"--{kind}-port={self.ports[port]}"]
        with commands.start(*here, **options) as running:
            running.wait_for_output("Started Metrics Service")
            yield running

    def install_tritonserver(self):
        """Returns the folder that NVIDIA's image has on PATH."""
        libraries = os.pathsep.join(map(str, self._triton.libraries))
        command = shlex.join(["env", f"LD_LIBRARY_PATH={libraries}", str(self._triton.server)])
        self.write("/opt/tritonserver/bin/tritonserver", f'#!/bin/sh\nexec {command} "$@"\n'.encode())
        self.path("/opt/tritonserver/bin/tritonserver").chmod(0o755)
        return self.path("/opt/tritonserver/bin")

    def probe_triton(self, command, triton, status=0):
        return self.run(command, "--port", self.ports[8000], "--pid", triton.process.pid, status=status)

    def passes(self, container, probe):
        request = container[probe]["httpGet"]
        (port,) = (port["containerPort"] for port in container["ports"] if port["name"] == request["port"])
        return self.answers(port, request["path"])

    def answers(self, port, path):
        with contextlib.suppress(OSError):
            return eas.Client(self.ports[port]).get(path).status == 200
        return False


@pytest.fixture
def machine(tmp_path):
    models.times(tmp_path / "sources" / "triple.onnx", 3)
    return Machine(tmp_path)


def _assert_the_probe_can_replay_the_warm_up(machine, model):
    """It does so by itself only on a GPU."""
    probe, port = runpy.run_path(str(deploy.DEPLOY / "triton_health.py")), machine.ports[8000]
    config = json.loads(probe["_call"](port, f"/v2/models/{model}/config")[1])
    assert probe["_replay_warm_up"](port, config, machine.path(f"/models/repository/{model}/warmup"), 60) == ""


def test_the_charts_pods_build_serve_pass_their_probes_and_notice_a_dead_model(machine):
    source = str(machine.path("/sources/triple.onnx"))
    objects = deploy.render(
        {
            "services": [{"source": source, "token_required": True, "backend": "tritongate"}],
            "tokenSecret": "tokens",
            "gateway": {"tls": {"secret": "tls"}},
        }
    )
    (build,), (server,) = (deploy.pod(objects, "triton")[key] for key in ("initContainers", "containers"))
    (front,) = deploy.pod(objects, "gateway")["containers"]
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    machine.write("/ca.pem", authority.cert_pem.bytes())
    machine.write("/secrets/tls/tls.crt", certificate.cert_chain_pems[0].bytes())
    machine.write("/secrets/tls/tls.key", certificate.private_key_pem.bytes())
    machine.write("/secrets/tokens/tokens", b"triple: secret\n")
    machine.write("/settings/services.yaml", objects["ConfigMap", "triton"]["data"]["services.yaml"].encode())

    with machine.start_gateway(deploy.Image.named(front["image"]), front["args"]) as gateway:
        commands.wait_for(lambda: machine.passes(front, "startupProbe"))
        assert machine.passes(front, "livenessProbe") and not machine.passes(front, "readinessProbe")
        machine.run([*build["command"], *build["args"]], variables=deploy.Image.named(build["image"]).environment)
        assert machine.models() == ["triple.1"]  # One packed model for the version.
        with machine.start_triton(deploy.Image.named(server["image"]), server["args"]) as triton:
            assert machine.passes(server, "startupProbe")
            machine.probe_triton(server["readinessProbe"]["exec"]["command"], triton)
            commands.wait_for(lambda: machine.passes(front, "readinessProbe"))

            url = f"https://127.0.0.1:{machine.ports[8080]}/api/predict/triple"
            machine.write("/request.json", b'{"x": [[1, 2]]}')
            both = (machine.path("/sources/triple.onnx"), url, machine.path("/request.json"), "--repeat=2")
            assert compare(*both, "--new-ca", machine.path("/ca.pem"), "--new-token=secret")["verdict"] == "equal"
            assert "give the token" in compare(*both, "--new-ca", machine.path("/ca.pem"))["reason"]

            (stub,) = psutil.Process(triton.process.pid).children()
            stub.kill()
            commands.wait_for(lambda: stub.status() == psutil.STATUS_ZOMBIE)
            assert "has died" in machine.probe_triton(server["livenessProbe"]["exec"]["command"], triton, status=1)
        gateway.process.terminate()
        assert gateway.process.wait(60) == 0


def test_the_compose_services_build_serve_and_pass_their_health_checks(machine):
    variables = {"SOURCES": str(machine.path("/sources")), "SOURCE": "t=triple.onnx", "TRITONGATE_TOKEN": "secret"}
    build, server, front = map(
        deploy.compose("compose.yaml", **variables)["services"].get, ("build", "triton", "gateway")
    )
    server_image, front_image = deploy.Image.named(server["image"]), deploy.Image.named(front["image"])

    command = [*build["entrypoint"], *build["command"]]
    given = {name: value for name, value in build["environment"].items() if value is not None}
    machine.run(command, variables=server_image.environment | given, cwd=machine.path(build["working_dir"]))
    assert "--target=tritongate" in command
    assert machine.models() == ["t.1.serving_default"]  # With named tensors, for the image's native backend.
    with machine.start_triton(server_image, server["command"] or ()) as triton:
        machine.probe_triton(server_image.healthcheck, triton)
        _assert_the_probe_can_replay_the_warm_up(machine, "t.1.serving_default")
        with machine.start_gateway(front_image, front["command"], front["environment"]):
            client = eas.Client(machine.ports[front["ports"][0]["target"]], "secret")
            commands.wait_for(lambda: machine.answers(8081, "/readyz"))
            machine.run(front_image.healthcheck)
            assert client.predict("t", {"x": _X})["y"].tolist() == [[3, 6]]
            assert eas.Client(client.port).post("t", eas.encode({"x": _X})).status == 401
        triton.process.terminate()
        assert triton.process.wait(60) == 0


def test_doctor_tries_the_images_own_triton_and_quotes_why_a_model_does_not_load(machine, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(machine.install_tritonserver()), prepend=os.pathsep)
    monkeypatch.setattr(frameworks, "FRAMEWORKS", frameworks.FRAMEWORKS[1:])
    arguments = cli.parse(["doctor", "--device=cpu"])
    assert cli.run(arguments) == 0
    assert re.search(r"ok +Triton +NVIDIA's.*ok +ONNX Runtime model", capsys.readouterr().out, re.DOTALL)

    for entry in machine.path("/opt/tritonserver/backends").glob("*/model.py"):
        entry.write_text("import absent_package")
    assert cli.run(arguments) == 1
    assert re.search(r"FAIL +ONNX Runtime model.*No module named 'absent_package'", capsys.readouterr().out)
