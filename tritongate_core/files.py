"""Copying, linking and hashing model files."""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path


def list_files(root: Path) -> list[Path]:
    """Every file under a folder, through links, in a fixed order; or the file itself."""
    if not root.is_dir():
        return [root]

    def fail(error: OSError) -> None:
        raise error

    walked = os.walk(root, onerror=fail, followlinks=True)
    return sorted(Path(folder, name) for folder, _, names in walked for name in names)


def copy_file(source: Path, target: Path) -> None:
    """A read-only source must not make a repository that cannot be replaced, so its other permissions stay behind."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    keep_executable(source.stat().st_mode, target)


def keep_executable(mode: int, target: Path) -> None:
    """A servable may run a program that it holds."""
    if mode & stat.S_IXUSR:
        present = target.stat().st_mode
        target.chmod(present | (present & 0o444) >> 2)  # For whoever may read it.


def link_file(source: Path, target: Path) -> None:
    """Shares the bytes where the file system can. Only for files of our own, which nobody overwrites."""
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
