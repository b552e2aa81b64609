"""`tritongate doctor`: one line for each check of this machine, and of a tiny model of each framework on Triton."""

import platform
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec

from model_repository_tools.formats.child import FrameworkProcess
from tritongate import __version__
from tritongate.commands import console
from tritongate.commands.options import DoctorOptions
from tritongate.doctor import frameworks, machine, repository
from tritongate.doctor.triton import Triton
from tritongate_core.errors import UserError
from tritongate_core.processes import cuda_environment

_P = ParamSpec("_P")


class Checklist:
    def __init__(self) -> None:
        self.failures = 0

    def check(self, title: str, check: Callable[_P, str], *args: _P.args, **kwargs: _P.kwargs) -> bool:
        """`check` returns what it found, or raises UserError with the cause and the remedy."""
        try:
            self._show("ok", title, check(*args, **kwargs))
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
        checks.check("TMPDIR", machine.check_temp_folder, embedded=triton.embedded),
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
        checks.check("Repository's /dev/shm", repository.check_shared_memory, folder)
        if device == "gpu" and all(ready):
            checks.check("Repository's GPUs", lambda: repository.check_gpu_memory(folder, machine.list_gpus()))

    installed = [framework for framework in frameworks.FRAMEWORKS if framework.is_installed()]
    for framework in frameworks.FRAMEWORKS:
        if framework not in installed:
            checks.skip(framework.title, f"not installed; the [{framework.model_format.extra}] extra has it")
            continue
        with FrameworkProcess(cuda_environment() if device == "gpu" else {"CUDA_VISIBLE_DEVICES": ""}) as child:
            works = checks.check(framework.title, frameworks.check_version, child, framework, triton)
            if works and device == "gpu":
                works = checks.check(f"{framework.title}'s CUDA", child.call, framework.check_cuda)
            for backend in triton.backends(framework.model_format):
                title = f"{framework.title} model"
                if works and all(ready):
                    checks.check(title, frameworks.check_model, child, framework, triton, device, backend)
                else:
                    checks.skip(title, "mend the failures above first")
    if not installed:
        checks.fail("Frameworks", "none is installed; run: pip install '.[tensorflow,onnx]'")
    console.say(f"{checks.failures} of the checks failed." if checks.failures else "Every check passed.")
    return 1 if checks.failures else 0
