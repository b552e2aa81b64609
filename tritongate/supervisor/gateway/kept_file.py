"""What the gateway must remember about one of the user's files, so that a restart opens no service."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path

from tritongate_core.files import private_opener

_log = logging.getLogger(__name__)


class KeptFile:
    """It lies beside the user's file, or else in the user's state folder, since settings are often read-only."""

    def __init__(self, about: Path, suffix: str) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "tritongate")
        digest = hashlib.sha256(os.fsencode(about.absolute())).hexdigest()[:16]
        self._about = about
        self._places = about.with_name(f".{about.name}.{suffix}"), state / f"{digest}.{suffix}"

    def find(self) -> Path | None:
        return next(filter(os.path.isfile, self._places), None)

    def replace(self, content: bytes | None) -> None:
        """Afterwards only one place has the file, or none if there is no content."""
        for place in self._places:
            with contextlib.suppress(OSError):
                if content is None:
                    place.unlink()
                else:
                    place.parent.mkdir(parents=True, exist_ok=True)
                    with open(draft := f"{place}.{os.getpid()}", "wb", opener=private_opener) as file:
                        file.write(content)
                    os.replace(draft, place)
                    content = None
        if content is not None:
            _log.warning(
                "cannot write %s or %s, so after a restart an edit of %s could open a service; "
                "set XDG_STATE_HOME to a folder that can be written, and that lasts",
                *(*self._places, self._about),
            )
