"""Unpacks tar and zip archives as plain files, inside one folder and within a size limit."""

import errno
import lzma
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import IO

from tritongate_core.errors import UserError, first_line
from tritongate_core.files import inside
from tritongate_core.permissions import create_like

_MAX_FILES = 100_000
_MAGIC = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"PK\x03\x04", b"PK\x05\x06")
_CORRUPTION_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
    OverflowError,
)


def check_size(size: int, limit: int) -> None:
    """For the bytes that a source writes to disk."""
    if size > limit:
        raise UserError(f"it holds more than {limit >> 20} MB; if that is right, raise --max-source-mb")


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(262)
    return head.startswith(_MAGIC) or head[257:] == b"ustar"


def unpack(path: Path, folder: Path, limit: int) -> None:
    folder.mkdir(parents=True)
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    try:
        (_unpack_zip if is_zip else _unpack_tar)(path, folder, limit)
    except (*_CORRUPTION_ERRORS, OSError) as error:
        # A damaged offset or stream can raise an OSError too. Any other errno is a problem with the disk.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        cause = first_line(error).rstrip(":")
        raise UserError(f"it cannot be unpacked ({cause}); pack or download it again, as tar or zip") from None


def _unpack_zip(path: Path, folder: Path, limit: int) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.strip("/\\")]
        _check_file_count(len(members))
        targets = [inside(folder, member.filename) for member in members]
        check_size(sum(member.file_size for member in members), limit)  # zipfile never reads past a stated size.
        for member, target in zip(members, targets, strict=True):
            if member.filename.endswith(("/", "\\")):
                target.mkdir(parents=True, exist_ok=True)  # An empty folder can be a servable's version.
            else:
                _write(archive.open(member), target, member.external_attr >> 16, path)


def _unpack_tar(path: Path, folder: Path, limit: int) -> None:
    links, size = [], 0
    with tarfile.open(path) as archive:
        for count, member in enumerate(archive, 1):
            _check_file_count(count)
            target = inside(folder, member.name)
            if member.issym() or member.islnk():
                start = posixpath.dirname(member.name) if member.issym() else ""
                links.append((inside(folder, posixpath.join(start, member.linkname)), target))
            elif member.isdir():
                target.mkdir(parents=True, exist_ok=True)
            elif member.isfile() and (content := archive.extractfile(member)):
                check_size(size := size + member.size, limit)
                _write(content, target, member.mode, path)
    for original, target in links:
        if not original.is_file():
            raise UserError(f"{target.name!r} is a link to no file in the archive; pack it with tar --dereference")
        if original != target:
            check_size(size := size + original.stat().st_size, limit)
            _write(original.open("rb"), target, original.stat().st_mode, path)


def _check_file_count(files: int) -> None:
    if files > _MAX_FILES:
        raise UserError(f"it holds more than {_MAX_FILES} files; pack only the model")


def _write(content: IO[bytes], target: Path, mode: int, archive: Path) -> None:
    """The file is no more open than its archive, or than its own mode. A zip file from Windows has no modes."""
    create_like(archive, target, mode & 0o666 or 0o666)
    with content, target.open("wb") as file:
        shutil.copyfileobj(content, file, 1 << 20)
    if mode & stat.S_IXUSR:  # A servable may run a program from its own folder. Whoever may read that may run it.
        readable = target.stat().st_mode
        target.chmod(readable | (readable & 0o444) >> 2)
