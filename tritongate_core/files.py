"""Listing, opening, copying, linking and hashing files."""

import hashlib
import os
import posixpath
import shutil
from collections.abc import Callable, Iterable, Iterator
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


def walk(root: Path, wanted: Callable[[Path], object] = lambda _: True, *, strict: bool = True) -> Iterator[Path]:
    """The files and folders below `root` that are `wanted`, and whose folders are. If `strict`, faults are raised.

    It follows links, except to a folder that it is already inside.
    """

    def on_error(error: OSError) -> None:
        if strict:
            raise error

    inside_of = {str(root): {os.path.realpath(root)}}
    for folder, folders, files in os.walk(root, onerror=on_error, followlinks=True):
        above = inside_of.pop(folder)
        real = {name: os.path.realpath(os.path.join(folder, name)) for name in folders}
        folders[:] = [name for name in folders if real[name] not in above and wanted(Path(folder, name))]
        inside_of |= {os.path.join(folder, name): {*above, real[name]} for name in folders}
        yield from (Path(folder, name) for name in folders)
        yield from filter(wanted, (Path(folder, name) for name in files))


def list_files(root: Path, wanted: Callable[[Path], object] = lambda _: True) -> list[Path]:
    """The files that `walk` finds, sorted. If `root` is a file, just that."""
    return sorted(path for path in walk(root, wanted) if not path.is_dir()) if root.is_dir() else [root]


def is_visible(path: Path) -> bool:
    return not path.name.startswith((".", "__MACOSX"))


def visible_children(folder: Path) -> list[Path]:
    return sorted(filter(is_visible, folder.iterdir()))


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
