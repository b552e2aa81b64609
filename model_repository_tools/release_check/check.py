"""The release check: would the current version's clients break if the new one took over?

They would if its interface has lost something, if it refuses a request that the current one answers, or if it gives NaN
or infinity where that one does not. Other differences are what a new model is for.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.release_check import interface
from model_repository_tools.release_check.replay import Outcomes, read_warmups, replay
from model_repository_tools.repository.writer import BuiltVersion
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import TransientError, UserError, quote, shorten
from tritongate_core.files import list_files
from tritongate_core.model_formats import FORMATS
from tritongate_core.request_files import TF_SERVING_FILE, Sample, read_warmup

_MAX_DETAIL_LENGTH = 300


@dataclass(frozen=True)
class Objection:
    reason: str
    detail: str = ""
    """The model's own error. It may quote a caller's input, so it goes only to the log."""


@dataclass(frozen=True)
class ReleaseCheck:
    service: ServiceConfig
    child: FrameworkProcess
    sample_file: Path | None
    recent_files: Sequence[Path]
    """Recordings of real requests."""

    def compare(self, current: BuiltVersion, new: BuiltVersion) -> Objection | None:
        """A rollback, or new files under the same number, may change the interface. Only NaN speaks against those."""
        is_next = new.number > current.number
        breaks = interface.find_breaks(current.manifests, new.manifests, self.service.signatures)
        if is_next and (reason := next(breaks, None)):
            return Objection(reason)
        if (current.is_servable or new.is_servable) and not self.service.policy.idempotent:
            return None
        requests = [*self._read_own(current, new), *self._read(self.recent_files, current)]
        for folder in (*current.folders, *new.folders):
            with contextlib.suppress(OSError, ValueError, KeyError):  # Someone may have edited the folder.
                requests += read_warmups(folder)
        return self._compare_answers(current, new, requests, refusals_count=is_next)

    def compare_unknown(self, new: BuiltVersion, build_previous: Callable[[], BuiltVersion | None]) -> Objection | None:
        """With no record of what was live, only NaN on the user's own requests speaks against the newest version."""
        gives_nan = new.gives_nan  # A build has tried an export on those requests, but runs no stage of a servable.
        if new.is_servable and self.service.policy.idempotent:
            outcomes, _ = self._replay(new, self._read_own(new))
            gives_nan = any(oddity == "NaN" for outcome in outcomes.values() for _, oddity in outcome.oddities)
        if gives_nan and (previous := build_previous()):
            return self._compare_answers(previous, new, self._read_own(new), refusals_count=False)
        return None

    def _compare_answers(
        self, current: BuiltVersion, new: BuiltVersion, requests: Sequence[Sample], *, refusals_count: bool
    ) -> Objection | None:
        before, _ = self._replay(current, requests)
        answered = {key: outcome for key, outcome in before.items() if not outcome.error}
        after, crash = self._replay(new, requests) if answered else ({}, "")
        if crash and refusals_count:
            return Objection(f"it crashes or hangs on requests that version {current.number} answers", crash)
        for key in filter(after.__contains__, answered):
            if after[key].error and refusals_count:
                reason = f"it refuses a request to {quote(key[1])} that version {current.number} answers"
                return Objection(reason, shorten(after[key].error, _MAX_DETAIL_LENGTH))
            for output, oddity in sorted(after[key].oddities - answered[key].oddities):
                return Objection(f"it gives {oddity} in {quote(output)}, where version {current.number} does not")
        return None

    def _replay(self, version: BuiltVersion, requests: Sequence[Sample]) -> tuple[Outcomes, str]:
        """Return the outcomes, or none and how the child ended."""
        if not requests:
            return {}, ""
        try:
            if version.is_servable:
                return _replay_servable(version, requests), ""
            with self.child.isolated_if_needed(self.service, [f for one in version.folders for f in list_files(one)]):
                return self.child.call(replay, version.folders, requests), ""
        except TransientError:
            raise
        except UserError as error:
            return {}, str(error)

    def _read_own(self, *versions: BuiltVersion) -> list[Sample]:
        """The user's warm-up file, and TensorFlow Serving's inside these versions."""
        bundled = (file for one in versions for file in one.folders[0].glob(f"1/*/assets.extra/{TF_SERVING_FILE}"))
        return self._read([*filter(None, [self.sample_file]), *bundled], versions[0])

    def _read(self, files: Sequence[Path], version: BuiltVersion) -> list[Sample]:
        inputs, requests = [spec.name for spec in version.manifests[0].signatures[0].inputs], []
        for file in files:
            with contextlib.suppress(UserError):  # The build has reported a warm-up file that it cannot read.
                requests += read_warmup(file, self.service.policy, inputs, self.service.name)
        return requests


def _replay_servable(version: BuiltVersion, requests: Sequence[Sample]) -> Outcomes:
    """The user's code gets a process of its own, and a copy of its folder, since it may change either."""
    used = (one for one in FORMATS if any((folder / "1" / one.filename).exists() for folder in version.folders))
    environment = {name: value for one in used for name, value in one.environment}
    with tempfile.TemporaryDirectory(prefix="tritongate-") as scratch, FrameworkProcess(environment) as child:
        folders = [
            shutil.copytree(folder, Path(scratch, folder.name)) if manifest.methods else folder
            for folder, manifest in zip(version.folders, version.manifests, strict=True)
        ]
        return child.call(replay, folders, requests)
