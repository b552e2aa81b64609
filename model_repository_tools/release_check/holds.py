"""The versions that the release check has held. They are kept in the repository, and so outlast a restart.

The file is a stored format, which docs/reference/repository.md specifies. Triton ignores a file beside the models.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

FILE = ".tritongate-held.json"
_FORMAT = 1


@dataclass(frozen=True)
class Hold:
    service: str
    version: int
    export: str
    """The hash of the version's files. Other files under the same number are checked afresh."""
    reason: str
    """It quotes no request, since anyone may read it in /statusz."""

    @property
    def remedy(self) -> str:
        return f"to release it anyway, give the service `versions: [latest, {self.version}]`, or `release_check: off`"


def read_holds(repository: Path) -> list[Hold]:
    """None if the file is missing or damaged. Each version is then checked again."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads((repository / FILE).read_text())
        if saved["format"] == _FORMAT:
            return [Hold(one["service"], int(one["version"]), one["export"], one["reason"]) for one in saved["held"]]
    return []


def save_holds(repository: Path, service: str, holds: Iterable[Hold]) -> None:
    """Replace one service's holds. Call this while holding the repository's lock."""
    before = read_holds(repository)
    after = {hold for hold in before if hold.service != service}.union(holds)
    if after == set(before):
        return
    if not after:
        (repository / FILE).unlink()
        return
    held = [dataclasses.asdict(hold) for hold in sorted(after, key=dataclasses.astuple)]
    draft = repository / f"{FILE}.unsaved"
    draft.write_text(json.dumps({"format": _FORMAT, "held": held}, indent=1) + "\n")
    draft.replace(repository / FILE)
