"""Downloads the served versions from a folder in an object store, and never one that is still being uploaded.

A store writes each object whole, but a folder one object at a time. So a version is taken only when no part of it is
known to be missing, and its newest object has rested for a moment.
"""

import re
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath

from model_repository_tools.backends.servable.mindspore_api.definition import CONFIG_FILE
from model_repository_tools.sources.download import Downloads, make_folders, write_objects
from model_repository_tools.sources.store import Listing, Store, StoredObject
from tritongate_core.errors import TransientError
from tritongate_core.model_formats import FORMATS, SAVEDMODEL

_REST_SECONDS = 2
_REST_SECONDS_IF_PARTLY_REPLACED = 30
"""A version that is overwritten in place mixes two exports until the upload ends, and such a mix may well load."""
_SHARD = re.compile(r"(.*/variables/variables)\.(?:index|data-\d{5}-of-(\d{5}))")
_MODEL_FILE = re.compile("|".join(rf".*\{one.suffix}(\.data)?" for one in FORMATS), re.IGNORECASE)


class StoredVersions:
    def __init__(self, store: Store, listing: Listing, locate: Callable[[Path], Mapping[int, Path]]) -> None:
        """`locate` finds the exports in a local folder by their names alone, so it runs on empty stand-ins."""
        self._store = store
        self._listing = listing
        with tempfile.TemporaryDirectory(prefix="tritongate-") as folder:
            for _, path in make_folders(listing.objects, Path(folder)):
                path.touch()
            found = locate(Path(folder, store.name))
            self._exports = {version: path.relative_to(folder).as_posix() for version, path in found.items()}

    @property
    def versions(self) -> list[int]:
        return sorted(self._exports)

    def is_partial(self, version: int) -> bool:
        names = self._own(version, self._listing.objects)
        return bool(self._own(version, self._listing.uploading)) or _lacks_variables(names)

    def download(self, version: int, downloads: Downloads) -> Path:
        """Return the export's path."""
        objects = {name: self._listing.objects[name] for name in self._own(version, self._listing.objects)}
        place = downloads.place_of(version, objects)
        if not place.is_dir():
            mixed = any(_is_partly_replaced(objects, earlier) for earlier in downloads.earlier(version)[:1])
            rested = self._listing.now - max(stored.modified for stored in objects.values())
            if self.is_partial(version) or rested < (_REST_SECONDS_IF_PARTLY_REPLACED if mixed else _REST_SECONDS):
                raise TransientError(f"version {version} is still being uploaded; try again when that has ended")
        downloads.obtain(place, lambda folder: write_objects(self._store, objects, folder, downloads.limit))
        return place / self._exports[version]

    def _own(self, version: int, names: Collection[str]) -> list[str]:
        """Those of the names that this version needs."""
        export = self._exports[version]
        folder = export.rpartition("/")[0] if export in self._listing.objects else export
        found = [name for name in names if name.startswith(f"{folder}/")]
        if PurePosixPath(export).name != CONFIG_FILE:
            return found
        # A servable's code may read any version's vocabulary, so only the other versions' models are left out.
        saved_models = tuple(name.rpartition("/")[0] + "/" for name in found if name.endswith(SAVEDMODEL.marker_files))

        def is_needed(name: str) -> bool:
            top, slash, _ = name.removeprefix(f"{folder}/").partition("/")
            is_anothers = slash and top.isdecimal() and int(top) != version
            return not (is_anothers and (_MODEL_FILE.fullmatch(name) or name.startswith(saved_models)))

        return list(filter(is_needed, found))


def _lacks_variables(names: Collection[str]) -> bool:
    """Whether a SavedModel has only some of its variables' index and shards."""
    parts = [part for part in map(_SHARD.fullmatch, names) if part]
    for stem in {part[1] for part in parts}:
        shards = [int(part[2]) for part in parts if part[1] == stem and part[2]]
        if f"{stem}.index" not in names or not shards or len(shards) < min(shards):
            return True
    return False


def _is_partly_replaced(objects: Mapping[str, StoredObject], earlier: Path) -> bool:
    """A downloaded file has its object's time."""
    files = {name: earlier / name for name in objects if (earlier / name).is_file()}
    return len({abs(file.stat().st_mtime - objects[name].modified) < 0.001 for name, file in files.items()}) > 1
