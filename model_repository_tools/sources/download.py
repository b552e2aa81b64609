"""Downloads from http(s)://, s3:// and oss:// URLs into a cache, in which each download is whole and never changes."""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from tqdm import tqdm

from model_repository_tools.sources import locations, store
from model_repository_tools.sources.archives import check_size
from model_repository_tools.sources.service import ServiceConfig
from model_repository_tools.sources.store import Store, StoredObject
from tritongate_core.errors import TransientError, UserError
from tritongate_core.files import inside

_T = TypeVar("_T")
_TIMEOUT_SECONDS = 60
_RETRY_PAUSES = (0.5, 1, 2)
_SPARE_DOWNLOADS = 2
"""Kept beside those in use, so that a fallback or a rollback downloads nothing."""
_progress = functools.partial(tqdm, unit="B", unit_scale=True, leave=False, disable=None)


class Downloads:
    """A folder with a subfolder for each download, named by a label and by a hash of what the server said of it."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self.limit = limit
        self._used: set[Path] = set()

    def place_of(self, label: object, state: object) -> Path:
        return self._folder / f"{label}-{hashlib.sha256(ascii(state).encode()).hexdigest()[:32]}"

    def earlier(self, label: object) -> list[Path]:
        """The downloads with this label, the most recently used first."""
        return sorted(self._folder.glob(f"{label}-*"), key=os.path.getmtime, reverse=True)

    def obtain(self, place: Path, write: Callable[[Path], None]) -> Path:
        """`write` fills an empty folder. It is called only if the cache lacks the download."""
        if not place.is_dir():
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as partial:
                write(Path(partial))
                os.rename(partial, place)
        os.utime(place)
        self._used.add(place)
        return place

    def drop_unused(self) -> None:
        for place in [one for one in self.earlier("*") if one not in self._used][_SPARE_DOWNLOADS:]:
            shutil.rmtree(place)


def retrying(attempt: Callable[[], _T]) -> _T:
    for pause in _RETRY_PAUSES:
        with contextlib.suppress(TransientError):
            return attempt()
        time.sleep(pause)
    return attempt()


def store_of(location: str, oss_endpoint: str | None) -> Store | None:
    return store.open_store(location, oss_endpoint) if locations.scheme(location) in store.SCHEMES else None


def remote_state(service: ServiceConfig) -> Hashable | None:
    """A value that changes when the objects of an s3:// or oss:// source do. None for any other source."""
    listing = found.list() if (found := store_of(service.location, service.oss_endpoint)) else None
    return listing and (frozenset(listing.objects.values()), listing.uploading)


def fetch_file(location: str, downloads: Downloads, oss_endpoint: str | None) -> Path:
    """Return a local path for the location, downloading it if it is a URL."""
    scheme = locations.scheme(location)
    if not scheme:
        return Path(location)
    if scheme in ("http", "https"):
        return retrying(lambda: _fetch_http(location, downloads))
    if found := store_of(location, oss_endpoint):
        return retrying(lambda: _fetch_object(found, downloads))
    raise UserError(f"{scheme}:// is not supported; use http(s)://, s3:// or oss://, or copy the model here first")


def _fetch_object(source: Store, downloads: Downloads) -> Path:
    objects = source.list().objects
    if source.name not in objects:
        raise UserError("it is a folder; name a file")
    place = downloads.place_of("file", objects)
    return downloads.obtain(place, lambda folder: write_objects(source, objects, folder, downloads.limit)) / source.name


def write_objects(source: Store, objects: Mapping[str, StoredObject], folder: Path, limit: int) -> None:
    size = sum(stored.size for stored in objects.values())
    check_size(size, limit)
    with _progress(desc=source.name, total=size) as bar:
        for name, target in make_folders(objects, folder):
            source.download(objects[name], target, bar.update)
            target.chmod(0o600)  # A bucket does not say who else may read it.
            os.utime(target, (objects[name].modified,) * 2)
    if not objects.items() <= source.list().objects.items():
        raise TransientError("it changed during the download; try again when the upload has ended")


def make_folders(names: Collection[str], folder: Path) -> Iterator[tuple[str, Path]]:
    """Make the folders for these objects. Yields each name that is a file's, with that file's path."""
    for name in names:
        path = inside(folder, name)
        if name.endswith("/"):
            path.mkdir(parents=True, exist_ok=True)  # An empty folder can be a servable's version.
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield name, path


def _fetch_http(url: str, downloads: Downloads) -> Path:
    import requests

    def write(folder: Path) -> None:
        size = int(response.headers.get("content-length", 0))
        check_size(size, downloads.limit)
        if urlsplit(url).username or urlsplit(url).query:  # Not everyone may download it.
            inside(folder, name).touch(0o600)
        with inside(folder, name).open("wb") as file, _progress(desc=name, total=size or None) as bar:
            for chunk in response.iter_content(1 << 20):
                check_size(file.tell() + len(chunk), downloads.limit)
                bar.update(file.write(chunk))

    try:
        name = PurePosixPath(unquote(urlsplit(locations.redacted(url)).path)).name or "download"
        with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            if not response.ok:
                kind = TransientError if response.status_code in store.TRANSIENT_STATUSES else UserError
                raise kind(f"the server answered {response.status_code} {response.reason}; check the URL")
            # Only an ETag shows that the file is the same as before. Last-Modified counts whole seconds.
            place = downloads.place_of("file", (url, response.headers.get("etag") or time.time_ns()))
            return inside(downloads.obtain(place, write), name)
    except (requests.RequestException, ValueError) as error:
        passing = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)
        kind = TransientError if isinstance(error, passing) else UserError
        # The library's own text would repeat the URL with its query, which may be a secret.
        raise kind(f"the download failed ({type(error).__name__}); check the URL and the network") from None
