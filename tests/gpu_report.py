"""`make test-gpu`: runs every check, test and benchmark that needs a GPU, and writes a short report."""

import subprocess
import sys
from pathlib import Path

from tests.support import commands
from tritongate.doctor import machine
from tritongate_core.errors import UserError

REPORT = Path("build/gpu-report.md")
STEPS = {
    "The host": (*commands.COMMAND, "doctor", "--device=gpu"),
    "The tests": (
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rA",
        "--tb=line",
        "--show-capture=no",
        "tests/e2e/test_gpu.py",
    ),
    "Concurrency": (sys.executable, "-c", "from benchmarks import gpu; print(*gpu.real(), sep='\\n')"),
}


def main():
    try:
        sections = [f"# Tritongate on a GPU\n\nDriver: {machine.check_driver()}"]
    except UserError as error:
        sys.exit(f"This machine has no usable GPU: {error}")
    failed = []
    for title, command in STEPS.items():
        print(f"{title}...", flush=True)
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        failed += [title] if done.returncode else []
        sections.append(f"## {title}: {'FAILED' if done.returncode else 'passed'}\n\n```\n{done.stdout.strip()}\n```")
    REPORT.parent.mkdir(exist_ok=True)
    REPORT.write_text("\n\n".join(sections) + "\n")
    print(f"The report is {REPORT}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
