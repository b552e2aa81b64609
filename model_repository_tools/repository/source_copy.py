"""Copies a version's files before they are hashed and built, so that its fingerprint describes the bytes it read.

Anyone may replace a source at any moment, and even put it back before the build ends. Nobody else writes to the copy.
"""

import contextlib
import dataclasses
import os
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from model_repository_tools.sources import locations
from model_repository_tools.sources.exports import Export
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import TransientError, UserError
from tritongate_core.files import copy_file
from tritongate_core.permissions import ANY, OWNER_ONLY, folder_limit

LOG_SUFFIXES = (".log", "nohup.out")
"""Changes to such files are ignored, since a folder with a log in it would never stop changing."""


class SourceInFluxError(TransientError):
    """Someone is still writing the source. That is no failure of the build."""


@dataclass(frozen=True)
class VersionSource:
    """Every file that a build of one version reads."""

    export: Export
    files: Mapping[str, Path]
    """By names that do not depend on where the export is stored."""
    sample_file: Path | None
    private_modes: Mapping[str, int] = field(default_factory=dict)
    """The limit on the mode of each file that not everyone may read. The sample file's has an empty name."""


def with_private_modes(source: VersionSource, service: ServiceConfig, repository: Path) -> VersionSource:
    def mode_of(file: Path, location: str) -> int:
        limit = ANY if locations.is_url(location) else folder_limit(file, Path(location), repository)
        return file.stat().st_mode & limit & ANY | OWNER_ONLY

    modes = {name: mode_of(file, service.location) for name, file in source.files.items() if file.is_file()}
    modes |= {"": mode_of(source.sample_file, service.warmup or "")} if source.sample_file else {}
    return dataclasses.replace(source, private_modes={name: m for name, m in modes.items() if not m & stat.S_IROTH})


@contextlib.contextmanager
def copied(
    source: VersionSource, list_again: Callable[[], Mapping[str, Path]], folder: Path
) -> Iterator[VersionSource]:
    """Yield a copy in `folder`. Raises SourceInFluxError if the source is being written, or changes before the end."""
    being_written, ignored = open_for_writing(source.files.values()), set()
    if source.export.is_servable:  # A running servable may write logs, and other files outside its versions' folders.
        root = source.export.path.parent
        ignored = {path for path in being_written if not os.path.relpath(path, root).split("/")[0].isdecimal()}
        ignored |= {path for path in source.files.values() if path.name.endswith(LOG_SUFFIXES)}
    if unfinished := being_written - ignored:
        raise SourceInFluxError(f"{min(unfinished)} is still open for writing; it can be built once that is closed")

    def read_state(files: Mapping[str, Path]) -> set[tuple[Path, int, int, int]]:
        found = ((path, path.stat()) for path in files.values() if path not in ignored and path.is_file())
        return {(path, status.st_ino, status.st_size, status.st_mtime_ns) for path, status in found}

    def require_unchanged() -> None:
        try:
            changed = {path for path, *_ in before ^ read_state(list_again())}
        except (UserError, OSError):
            changed = {source.export.path}
        if changed:
            raise SourceInFluxError(f"{min(changed)} changed during the build; move a finished folder into place")

    before = read_state(source.files)
    try:
        yield _copy(source, folder)
    except (UserError, OSError) as error:
        require_unchanged()  # A half-replaced export can fail in any way.
        if isinstance(error, UserError):  # The copy's path would mean nothing to the user.
            error.args = (str(error).replace(str(folder / "export"), str(source.export.path.parent)),)
        raise
    require_unchanged()


def _copy(source: VersionSource, folder: Path) -> VersionSource:
    export = source.export
    root = folder / "export" / ("" if export.is_servable else export.path.name)
    files = {name: Path(os.path.normpath(root / name)) for name in source.files}
    for name, path in source.files.items():
        if path.is_dir():
            files[name].mkdir(parents=True, exist_ok=True)
        else:
            copy_file(path, files[name], source.private_modes.get(name, ANY))
    if sample_file := source.sample_file:
        copy_file(sample_file, sample_file := folder / "sample" / sample_file.name, source.private_modes.get("", ANY))
    # A servable's build reads only `files`, and asks the original for the name of its version's folder.
    export = export if export.is_servable else dataclasses.replace(export, path=root)
    return VersionSource(export, files, sample_file, source.private_modes)


def open_for_writing(files: Collection[Path]) -> set[Path]:
    """As far as /proc shows: a writer on another machine, in another container or of another user is not seen."""
    written = set()
    for descriptors in Path("/proc").glob("[0-9]*/fd"):
        with contextlib.suppress(OSError):
            for link in descriptors.iterdir():
                with contextlib.suppress(OSError):
                    if link.lstat().st_mode & stat.S_IWUSR:
                        written.add(os.readlink(link))
    return {file for file in files if os.path.realpath(file) in written}
