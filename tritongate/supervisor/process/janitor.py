"""Cleans up after a supervisor that was killed. Runs as a script, on the standard library alone, to stay small.

The supervisor writes `+GROUP` and `-GROUP` lines as its children's process groups come and go. However it ends,
the kernel then closes the pipe.
"""

import contextlib
import glob
import os
import shutil
import signal
import sys
import time


def main(folder: str, shared_memory: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line.startswith("+") else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    if groups:
        time.sleep(0.2)  # A dying process may still write a file.
    for path in glob.glob(f"{shared_memory}*"):
        with contextlib.suppress(OSError):
            os.unlink(path)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
