"""Removes a supervisor's processes and files once it has exited, even if it was killed with SIGKILL.

The supervisor writes a line `+GROUP` or `-GROUP` to this script's input as each child's process group starts and
ends. However it exits, the kernel then closes the pipe. The script uses only the standard library, to stay small.
"""

import contextlib
import glob
import os
import shutil
import signal
import sys
import time


def main(folder: str, shm_prefix: str) -> None:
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
    for path in glob.glob(f"{shm_prefix}*"):
        with contextlib.suppress(OSError):
            os.unlink(path)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
