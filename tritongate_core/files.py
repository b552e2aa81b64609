"""Listing, opening, copying, linking and hashing files."""

import hashlib
import os
import posixpath
import shutil
from collections.abc import Iterable
from pathlib import Path

from tritongate_core.errors import UserError
from tritongate_core.permissions import ANY, create_like

STAGING_SUFFIX = ".tritongate-staging"
"""Ends the name of a folder that a build is still writing. Whatever lists a source or a repository skips it."""


def private_opener(path: str, flags: int) -> int:
    """For `open`: a file that it creates can be read only by its owner."""
    return os.open(path, flags, 0o600)


def inside(folder: Path, name: str) -> Path:
    """Join an untrusted name to `folder`, unless it escapes. We write no symlinks, so checking the name is enough."""
    relative = posixpath.normpath(name.replace("\\", "/"))
    if relative.startswith("/") or relative.split("/")[0] == ".." or "\0" in relative:
        raise UserError(f"{name!r} would land outside its folder; pack the model again with relative paths")
    return folder / relative


def list_files(root: Path) -> list[Path]:
    """Every file under a folder, sorted and following symlinks. If `root` is a file, just that."""
    if not root.is_dir():
        return [root]

    def fail(error: OSError) -> None:
        raise error

    walked = os.walk(root, onerror=fail, followlinks=True)
    return sorted(Path(folder, name) for folder, _, names in walked for name in names)


def visible_children(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def copy_file(source: Path, target: Path, limit: int = ANY) -> None:
    """The copy is no more open than its source, or than the mode `limit`."""
    create_like(source, target, limit)
    shutil.copyfile(source, target)


def link_file(source: Path, target: Path) -> None:
    """Hard-link, or copy if that fails. Only for files that we wrote: a user may overwrite theirs in place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        copy_file(source, target)


def copy_tree(source: Path, target: Path) -> None:
    for file in list_files(source):
        copy_file(file, target / file.relative_to(source))


def link_tree(source: Path, target: Path) -> None:
    for file in list_files(source):
        link_file(file, target / file.relative_to(source))


def digest_files(root: Path, files: Iterable[Path]) -> str:
    """A hash of the files' contents, and of their names below `root`."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(os.fsencode(os.path.relpath(path, root)) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
