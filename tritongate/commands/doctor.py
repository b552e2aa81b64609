"""`tritongate doctor`: one line for each check of this machine, and of a tiny model of each framework on Triton."""

import functools
import platform
from collections.abc import Callable
from pathlib import Path

from tritongate import __version__
from tritongate.commands import console
from tritongate.commands.options import DoctorOptions
from tritongate.doctor import frameworks, machine, repository
from tritongate.doctor.triton import Triton
from tritongate_core.errors import UserError


class Checklist:
    def __init__(self) -> None:
        self.failures = 0

    def check(self, title: str, check: Callable[[], str]) -> bool:
        """`check` returns what it found, or raises UserError with the cause and the remedy."""
        try:
            self._show("ok", title, check())
        except UserError as error:
            self.fail(title, str(error))
            return False
        return True

    def fail(self, title: str, cause: str) -> None:
        self.failures += 1
        self._show("FAIL", title, cause)

    def skip(self, title: str, reason: str) -> None:
        self._show("skip", title, reason)

    def _show(self, verdict: str, title: str, text: str) -> None:
        console.say(f"{verdict:<4}  {title:<22}  {' '.join(text.split())}")


def run(options: DoctorOptions) -> int:
    device, checks = options.device, Checklist()
    console.say(f"tritongate {__version__} on {platform.platform()}, for the {device.upper()}")
    triton = Triton.find()
    ready = [
        checks.check("Python", machine.check_python),
        checks.check("/dev/shm", machine.check_shared_memory),
        checks.check("TMPDIR", lambda: machine.check_temp_folder(embedded=triton.embedded)),
        checks.check("Triton", triton.check),
    ]
    if device == "gpu":
        ready.append(checks.check("Driver", machine.check_driver))
        if ready[-1]:
            ready.append(checks.check("GPU", machine.check_gpus))
    else:
        checks.skip("Driver and GPU", "only with --device gpu")
    if options.repository:
        folder = Path(options.repository)
        checks.check("Repository's /dev/shm", lambda: repository.check_shared_memory(folder))
        if device == "gpu" and all(ready):
            checks.check("Repository's GPUs", lambda: repository.check_gpu_memory(folder, machine.list_gpus()))

    installed = [framework for framework in frameworks.FRAMEWORKS if framework.is_installed()]
    for framework in frameworks.FRAMEWORKS:
        if framework not in installed:
            checks.skip(framework.title, f"not installed; the [{framework.model_format.extra}] extra has it")
            continue
        with frameworks.FrameworkChecks(framework, triton, device) as own:
            works = checks.check(framework.title, own.check_version)
            if works and device == "gpu":
                works = checks.check(f"{framework.title}'s CUDA", own.check_cuda)
            for backend in triton.backends(framework.model_format):
                title = f"{framework.title} model"
                if works and all(ready):
                    checks.check(title, functools.partial(own.run_model, backend))
                else:
                    checks.skip(title, "mend the failures above first")
    if not installed:
        checks.fail("Frameworks", "none is installed; run: pip install '.[tensorflow,onnx]'")
    console.say(f"{checks.failures} of the checks failed." if checks.failures else "Every check passed.")
    return 1 if checks.failures else 0
