"""A server whose folders are full, tiny or read-only, or whose log cannot be written."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import commands, eas, models

X = {"x": np.ones((1, 2), np.float32)}
PRIVATE_MOUNTS = ("unshare", "--user", "--map-root-user", "--mount")


def with_mounts(script):
    """The command, run in a mount namespace of its own in which the script has run."""
    trial = [*PRIVATE_MOUNTS, "mount", "-t", "tmpfs", "none", "/mnt"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True, check=False).returncode:
        pytest.skip("this machine does not permit a private mount namespace")
    return (*PRIVATE_MOUNTS, "sh", "-ec", f'{script}; exec "$@"', "sh", *commands.COMMAND)


def as_seen_by(server, path):
    return Path(f"/proc/{server.process.pid}/root{path}")


def fill(file):
    with pytest.raises(OSError, match="No space"):
        file.write_bytes(bytes(shutil.disk_usage(file.parent).total))


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("mount -t tmpfs -o noexec none /mnt", "the temporary folder /mnt is mounted noexec"),
        ("mount -t tmpfs -o size=1m none /mnt", "the temporary folder /mnt has only 1024 KB free"),
        ("mount -t tmpfs -o ro none /mnt", "the temporary folder /mnt cannot be written (Read-only file system)"),
        (
            "mount -t tmpfs none /mnt; mount --rbind /tmp /tmp; mount -o remount,bind,ro /tmp",
            "/tmp cannot be written (Read-only file system); Triton makes a folder there",
        ),
    ],
    ids=["noexec", "tiny", "read-only", "read-only /tmp"],
)
def test_an_unusable_temporary_folder_gets_one_sentence(script, cause, tmp_path):
    model, command = models.times(tmp_path / "m.onnx", 2), with_mounts(script)
    (line,) = commands.run("serve", model, status=1, command=command, env={"TMPDIR": "/mnt"}).splitlines()
    assert line.startswith(f"error: {cause}")


def test_shared_memory_is_given_back_and_a_token_is_revoked_once_there_is_space(tmp_path):
    command = with_mounts("mount -t tmpfs -o size=32m none /mnt; mount -t tmpfs -o size=32m none /dev/shm")
    (tokens := tmp_path / "tokens").write_text("old")
    model = models.write_onnx(tmp_path / "m.onnx", "(float[n, m] x) => (float[n, m] y) { y = Neg(x) }")
    with commands.serve(model, "--token-file", tokens, command=command, env={"TMPDIR": "/mnt"}) as server:
        large = {"x": np.ones((1, 14 << 18), np.float32)}  # 14 MB in one row, which cannot be split.
        assert server.client("old").post("m", eas.encode(large)).status == 200

        def freed():
            assert server.client("old").post("m", eas.encode(X)).status == 200
            return shutil.disk_usage(as_seen_by(server, "/dev/shm")).used < 4 << 20

        commands.wait_for(freed)
        assert "large requests to m.1 took" in server.output

        fill(as_seen_by(server, "/mnt/filler"))
        tokens.write_text("new")
        commands.wait_for(lambda: "(No space left on device); free some space there" in server.output)
        as_seen_by(server, "/mnt/filler").unlink()
        commands.wait_for(lambda: server.client("old").post("m", eas.encode(X)).status == 401)
        assert server.client("new").post("m", eas.encode(X)).status == 200


def test_a_reply_that_does_not_fit_shared_memory_gets_a_500_at_once(tmp_path):
    command = with_mounts("mount -t tmpfs -o size=16m none /dev/shm")
    model = models.write_onnx(tmp_path / "m.onnx", "(float[1] x, int64[1] n) => (float[m] y) { y = Expand(x, n) }")
    with commands.serve(model, command=command) as server:

        def ask(size):
            return server.client().post("m", eas.encode({"x": np.ones(1, np.float32), "n": np.array([size // 4])}))

        for _ in range(4):  # More calls than the gateway sends at once, so that lost ones would block the next.
            reply = ask(20 << 20)
            assert (reply.status, "/dev/shm is full" in reply.text) == (500, True)
        for size in (4, 9 << 20):  # Two copies of the second would not fit.
            assert eas.decode(ask(size).body)["y"].nbytes == size


def test_a_server_outlives_a_closed_pipe_and_a_full_disk_for_its_logs(tmp_path):
    port, (unread, pipe) = commands.free_port(), os.pipe()
    os.close(unread)
    arguments = [models.times(tmp_path / "m.onnx", 2), f"gone={tmp_path}/gone", "--port", str(port)]
    command = [*commands.COMMAND, "serve", *arguments, "--triton-log", "-", "--access-log", "-"]
    with open("/dev/full", "wb") as full:
        process = subprocess.Popen(command, stdout=full, stderr=pipe, env=commands.environment())
    os.close(pipe)

    def answers(factor):
        assert process.poll() is None
        try:
            reply = eas.Client(port).post("m", eas.encode(X))
        except OSError:
            return False
        return reply.status == 200 and eas.decode(reply.body)["y"][0, 0] == factor

    try:
        commands.wait_for(lambda: answers(2), 200)
        models.times(tmp_path / "m.onnx", 3)
        commands.wait_for(lambda: answers(3), 200)
    finally:
        process.terminate()
    assert process.wait(60) == 0
