"""Unpacks tar and zip archives as plain files, inside one folder and within a size limit."""

from __future__ import annotations

import errno
import lzma
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import IO

from tritongate_core.errors import UserError
from tritongate_core.files import keep_executable

_MOST_FILES = 100_000
_MAGIC = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"PK\x03\x04", b"PK\x05\x06")
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
    OverflowError,
)


class Allowance:
    """The bytes that a source may still take on disk."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spent = 0

    def check(self, size: int) -> None:
        if self._spent + size > self._limit:
            raise UserError(f"it holds more than {self._limit >> 20} MB; if that is right, raise --max-source-mb")

    def spend(self, size: int) -> None:
        self.check(size)
        self._spent += size


def inside(folder: Path, name: str) -> Path:
    """Where a name from outside goes. No link is ever written, so looking at the name is enough."""
    relative = posixpath.normpath(name.replace("\\", "/"))
    if relative.startswith("/") or relative.split("/")[0] == ".." or "\0" in relative:
        raise UserError(f"{name!r} would land outside its folder; pack the model again with relative paths")
    return folder / relative


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(262)
    return head.startswith(_MAGIC) or head[257:] == b"ustar"


def unpack(path: Path, folder: Path, limit: int) -> None:
    folder.mkdir(parents=True)
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    try:
        (_unpack_zip if is_zip else _unpack_tar)(path, folder, Allowance(limit))
    except (*_DAMAGE, OSError) as error:
        # A damaged offset or stream shows as an OSError too. Other such errors are the disk's.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        cause = str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"it cannot be unpacked ({cause}); pack or download it again, as tar or zip") from None


def _unpack_zip(path: Path, folder: Path, allowance: Allowance) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.strip("/\\")]
        _count(len(members))
        targets = [inside(folder, member.filename) for member in members]
        allowance.spend(sum(member.file_size for member in members))  # zipfile never reads past a stated size.
        for member, target in zip(members, targets, strict=True):
            if member.filename.endswith(("/", "\\")):
                target.mkdir(parents=True, exist_ok=True)  # An empty folder can be a servable's version.
            else:
                _write(archive.open(member), target, member.external_attr >> 16)


def _unpack_tar(path: Path, folder: Path, allowance: Allowance) -> None:
    links = []
    with tarfile.open(path) as archive:
        for count, member in enumerate(archive, 1):
            _count(count)
            target = inside(folder, member.name)
            if member.issym() or member.islnk():
                start = posixpath.dirname(member.name) if member.issym() else ""
                links.append((inside(folder, posixpath.join(start, member.linkname)), target))
            elif member.isdir():
                target.mkdir(parents=True, exist_ok=True)
            elif member.isfile() and (content := archive.extractfile(member)):
                allowance.spend(member.size)
                _write(content, target, member.mode)
    for original, target in links:
        if not original.is_file():
            raise UserError(f"{target.name!r} is a link to no file in the archive; pack it with tar --dereference")
        if original != target:
            allowance.spend(original.stat().st_size)
            _write(original.open("rb"), target, original.stat().st_mode)


def _count(files: int) -> None:
    if files > _MOST_FILES:
        raise UserError(f"it holds more than {_MOST_FILES} files; pack only the model")


def _write(content: IO[bytes], target: Path, mode: int) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with content, target.open("wb") as file:
        shutil.copyfileobj(content, file, 1 << 20)
    keep_executable(mode, target)
