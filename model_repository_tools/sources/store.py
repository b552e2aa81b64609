"""Lists and reads the objects at an s3:// or oss:// URL. OSS speaks S3's protocol, so boto3 serves for both."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from model_repository_tools.sources import locations
from tritongate_core.errors import NoVersionYetError, TransientError, UserError

SCHEMES = ("s3", "oss")
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = ("RequestTimeout", "NoSuchKey", "404", "PreconditionFailed")
"""Besides a slow connection, these mean that an object was removed or replaced after it was listed."""
_ABANDONED_SECONDS = 3600
"""A store lists an interrupted multipart upload for ever, so an older one does not count."""


@dataclass(frozen=True)
class StoredObject:
    key: str
    size: int
    etag: str
    modified: float


@dataclass(frozen=True)
class Listing:
    """Each name starts with the last part of the URL. A name that ends in a slash is an empty folder."""

    objects: Mapping[str, StoredObject]
    uploading: frozenset[str]
    """The objects whose multipart upload is under way."""
    now: float
    """By the store's own clock."""


class Store:
    """The object, or the folder of objects, that one URL names."""

    def __init__(self, location: str, oss_endpoint: str | None) -> None:
        scheme, _, rest = location.partition("://")
        self._bucket, _, self._key = rest.partition("/")
        if not re.fullmatch(r"[\w.-]*", self._bucket) or re.search(r"\?.*=", self._key):
            raise UserError(
                f"expected {scheme}://BUCKET/KEY with no credentials or query; "
                "give credentials in the environment, or use a signed https:// URL"
            )
        self._is_oss = scheme.lower() == "oss"
        if self._is_oss and "." in self._bucket:  # oss://bucket.oss-cn-hangzhou.aliyuncs.com/key
            self._bucket, _, oss_endpoint = self._bucket.partition(".")
        self.name = PurePosixPath(self._key).name or self._bucket
        with _explained_errors():
            self._client = _oss_client(oss_endpoint, self._bucket) if self._is_oss else _s3_client()

    def list(self) -> Listing:
        from botocore.exceptions import ClientError

        with _explained_errors():
            try:
                return self._list_object() or self._list_folder()
            except ClientError as error:
                # A custom domain stands for the bucket, so OSS took the bucket in our path for an object's key.
                if not (self._is_oss and error.response["Error"].get("Code") == "NoSuchKey"):
                    raise
            _leave_bucket_out(self._client, self._bucket)
            return self._list_object() or self._list_folder()

    def download(self, stored: StoredObject, target: Path, on_progress: Callable[[int], object]) -> None:
        with _explained_errors(), target.open("wb") as file:
            self._client.download_fileobj(self._bucket, stored.key, file, Callback=on_progress)

    def _list_object(self) -> Listing | None:
        from botocore.exceptions import ClientError

        if not self._key or self._key.endswith("/"):
            return None
        try:
            head = self._client.head_object(Bucket=self._bucket, Key=self._key)
        except ClientError as error:
            if error.response["ResponseMetadata"].get("HTTPStatusCode") in TRANSIENT_STATUSES:
                raise
            return None
        stored = _stored({"Key": self._key, "Size": head["ContentLength"], **head})
        return Listing({self.name: stored}, frozenset(), _time_of(head)) if stored.size else None  # Or a marker.

    def _list_folder(self) -> Listing:
        from botocore.exceptions import ClientError

        prefix = self._key and self._key.rstrip("/") + "/"
        uploads = []  # They are listed first, so that one which ends meanwhile is in one of the two lists.
        with contextlib.suppress(ClientError):  # A reader need not have the permission.
            uploads = self._client.list_multipart_uploads(Bucket=self._bucket, Prefix=prefix).get("Uploads", [])
        pages = list(self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix))
        found = {one["Key"]: _stored(one) for page in pages for one in page.get("Contents", ())}
        # Tools mark a folder with an empty object, named with a slash, without one, or with Hadoop's suffix.
        folders = {str(parent) for key in found for parent in PurePosixPath(key).parents}
        objects = {
            f"{self.name}/{key.removeprefix(prefix).replace('_$folder$', '/')}": stored
            for key, stored in found.items()
            if stored.size or key.removesuffix("_$folder$").rstrip("/") not in folders
        }
        if not any(stored.size for stored in objects.values()):
            raise NoVersionYetError("the bucket holds nothing under that key; check the URL")
        now = _time_of(pages[0])
        uploading = frozenset(
            f"{self.name}/{one['Key'].removeprefix(prefix)}"
            for one in uploads
            if _is_under_way(one, found.get(one["Key"]), now)
        )
        return Listing(objects, uploading, now)


open_store = functools.lru_cache(maxsize=256)(Store)
"""A store is polled, and making a client costs far more than a listing does."""


def _stored(entry: Mapping[str, Any]) -> StoredObject:
    modified = entry["LastModified"].timestamp() if "LastModified" in entry else 0
    return StoredObject(entry["Key"], entry["Size"], entry.get("ETag", ""), modified)


def _time_of(reply: Mapping[str, Any]) -> float:
    date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
    return parsedate_to_datetime(date).timestamp() if date else float("inf")


def _is_under_way(upload: Mapping[str, Any], stored: StoredObject | None, now: float) -> bool:
    """An upload that was interrupted and then made again has an object that is newer than itself."""
    if "Initiated" not in upload:
        return stored is None
    started = upload["Initiated"].timestamp()
    return bool(now - started < _ABANDONED_SECONDS and not (stored and stored.modified >= started))


@contextlib.contextmanager
def _explained_errors() -> Iterator[None]:
    """boto3 has already tried a transient failure again. Its own texts are not shown: they quote the endpoint."""
    from botocore import exceptions
    from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

    try:
        yield
    except exceptions.ClientError as error:
        code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"].get("HTTPStatusCode")
        if status in TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
            raise TransientError(f"the store answered {status} {code}; try again later") from None
        if code == "InvalidObjectState":
            raise UserError("an object in it is archived; restore it, or serve another version") from None
        raise UserError(f"the store answered {status} {code}; check the URL, endpoint and credentials") from None
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        RetriesExceededError,
        S3DownloadFailedError,
    ) as error:
        raise TransientError(f"the store is not reachable ({type(error).__name__}); check the endpoint") from None
    except (exceptions.BotoCoreError, ValueError) as error:
        cause = type(error).__name__
        raise UserError(f"the store cannot be called ({cause}); check the URL, endpoint and credentials") from None


def _s3_client() -> Any:
    """Takes boto3's own settings, and otherwise the variables that TensorFlow Serving's S3 file system reads."""
    variable = os.environ.get
    options: dict[str, Any] = {"region_name": variable("AWS_DEFAULT_REGION") or variable("AWS_REGION") or None}
    if (endpoint := variable("S3_ENDPOINT")) and not (variable("AWS_ENDPOINT_URL") or variable("AWS_ENDPOINT_URL_S3")):
        scheme = "http" if variable("S3_USE_HTTPS") == "0" else "https"
        options["endpoint_url"] = endpoint if locations.is_url(endpoint) else f"{scheme}://{endpoint}"
        options["verify"] = False if variable("S3_VERIFY_SSL") == "0" else None
    return _client({}, **options)


def _oss_client(endpoint: str | None, bucket: str) -> Any:
    from botocore import UNSIGNED

    def credential(*names: str) -> str | None:
        return next(filter(None, map(os.environ.get, names)), None)

    endpoint = endpoint or os.environ.get("OSS_ENDPOINT")
    if not endpoint:
        raise UserError(
            "oss:// needs an endpoint, such as oss-cn-hangzhou.aliyuncs.com; set oss_endpoint or OSS_ENDPOINT"
        )
    url = endpoint if locations.is_url(endpoint) else f"https://{endpoint}"
    url = url.replace(f"://{bucket}.oss-", "://oss-")  # The console also shows the endpoint with the bucket in it.
    host = urlsplit(url).hostname or ""
    key_id = credential("OSS_ACCESS_KEY_ID", "ALIBABA_CLOUD_ACCESS_KEY_ID")
    return _client(
        {
            "signature_version": "s3v4" if key_id else UNSIGNED,
            "s3": {"addressing_style": "virtual" if host.endswith(".aliyuncs.com") else "path"},
            "response_checksum_validation": "when_required",
        },
        endpoint_url=url,
        region_name=host.partition(".")[0].removesuffix("-internal") if host.startswith("oss-") else "oss",
        aws_access_key_id=key_id,
        aws_secret_access_key=credential("OSS_ACCESS_KEY_SECRET", "ALIBABA_CLOUD_ACCESS_KEY_SECRET"),
        aws_session_token=credential("OSS_SESSION_TOKEN", "ALIBABA_CLOUD_SECURITY_TOKEN"),
    )


def _client(config: Mapping[str, Any], **options: Any) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(retries={"mode": "standard"}, connect_timeout=10, **config)
    return boto3.session.Session().client("s3", config=config, **options)


def _leave_bucket_out(client: Any, bucket: str) -> None:
    def shorten(request: Any, **_: Any) -> None:
        url = urlsplit(request.url)
        request.url = url._replace(path=url.path.removeprefix(f"/{bucket}") or "/").geturl()

    client.meta.events.register("before-sign.s3", shorten, unique_id="custom-domain")
