"""Fetches http(s)://, s3:// and oss:// sources."""

import functools
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from tqdm import tqdm

from model_repository_tools.sources import locations
from model_repository_tools.sources.archives import SizeBudget
from tritongate_core.errors import UserError
from tritongate_core.files import inside

_TIMEOUT_SECONDS = 60
_progress = functools.partial(tqdm, unit="B", unit_scale=True, leave=False, disable=None)


def fetch(location: str, folder: Path, limit: int, oss_endpoint: str | None) -> Path:
    """Return a local path for the location, downloading at most `limit` bytes into `folder` if it is a URL."""
    if not locations.is_url(location):
        return Path(location)
    scheme, _, rest = location.partition("://")
    folder.mkdir(parents=True)
    if scheme.lower() in ("http", "https"):
        return _fetch_http(location, folder, SizeBudget(limit))
    if scheme.lower() in ("s3", "oss"):
        bucket, _, key = rest.partition("/")
        if not re.fullmatch(r"[\w.-]*", bucket) or re.search(r"\?.*=", key):
            raise UserError(
                f"expected {scheme}://BUCKET/KEY with no credentials or query; "
                "give credentials in the environment, or use a signed https:// URL"
            )
        return _fetch_objects(scheme.lower(), bucket, key, oss_endpoint, folder, SizeBudget(limit))
    raise UserError(f"{scheme}:// is not supported; use http(s)://, s3:// or oss://, or copy the model here first")


def _fetch_http(url: str, folder: Path, budget: SizeBudget) -> Path:
    import requests

    try:
        name = PurePosixPath(unquote(urlsplit(locations.redacted(url)).path)).name
        target = inside(folder, name or "download")
        with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            if not response.ok:
                raise UserError(f"the server answered {response.status_code} {response.reason}; check the URL")
            size = int(response.headers.get("content-length", 0))
            budget.check(size)
            with target.open("wb") as file, _progress(desc=name, total=size or None) as bar:
                for chunk in response.iter_content(1 << 20):
                    budget.spend(len(chunk))
                    bar.update(file.write(chunk))
    except (requests.RequestException, ValueError) as error:
        # The library's own text would repeat the URL with its query, which may be a secret.
        raise UserError(f"the download failed ({type(error).__name__}); check the URL and the network") from None
    return target


def _fetch_objects(scheme: str, bucket: str, key: str, endpoint: str | None, folder: Path, budget: SizeBudget) -> Path:
    """The key names one object, or a folder of them."""
    from botocore.exceptions import BotoCoreError, ClientError

    if scheme == "oss" and "." in bucket:  # oss://bucket.oss-cn-hangzhou.aliyuncs.com/key
        bucket, _, endpoint = bucket.partition(".")
    try:
        client = _oss_client(endpoint) if scheme == "oss" else _s3_client()
        root = inside(folder, PurePosixPath(key).name or bucket)
        objects = _list_objects(client, bucket, key)
        targets = {name: root if name == key else inside(root, name[len(key) :].lstrip("/")) for name in objects}
        for size in objects.values():
            budget.spend(size)
        with _progress(desc=root.name, total=sum(objects.values())) as bar:
            for name, target in targets.items():
                if name.endswith("/"):
                    target.mkdir(parents=True, exist_ok=True)  # An empty folder can be a servable's version.
                    continue
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    client.download_fileobj(bucket, name, file, Callback=bar.update)
    except (BotoCoreError, ClientError, ValueError) as error:
        cause = " ".join(map(locations.redacted, str(error).split()))  # It may quote the endpoint.
        raise UserError(f"the download failed ({cause}); check the URL, the endpoint and the credentials") from None
    return root


def _list_objects(client: Any, bucket: str, key: str) -> dict[str, int]:
    from botocore.exceptions import ClientError

    if key and not key.endswith("/"):
        try:
            return {key: client.head_object(Bucket=bucket, Key=key)["ContentLength"]}
        except ClientError:
            key += "/"  # Not an object, so perhaps a folder.
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
    found = {o["Key"]: o["Size"] for page in pages for o in page.get("Contents", ())}
    if all(name.endswith("/") for name in found):
        raise UserError("the bucket holds nothing under that key; check the URL")
    return found


def _s3_client(**options: Any) -> Any:
    import boto3

    return boto3.session.Session().client("s3", **options)


def _oss_client(endpoint: str | None) -> Any:
    """OSS speaks S3's protocol, with the bucket in the host name."""
    from botocore import UNSIGNED
    from botocore.config import Config

    def credential(*names: str) -> str | None:
        return next(filter(None, map(os.environ.get, names)), None)

    endpoint = endpoint or os.environ.get("OSS_ENDPOINT")
    if not endpoint:
        raise UserError(
            "oss:// needs an endpoint, such as oss-cn-hangzhou.aliyuncs.com; set oss_endpoint or OSS_ENDPOINT"
        )
    url = endpoint if locations.is_url(endpoint) else f"https://{endpoint}"
    host = urlsplit(url).hostname or ""
    key_id = credential("OSS_ACCESS_KEY_ID", "ALIBABA_CLOUD_ACCESS_KEY_ID")
    config = Config(
        signature_version="s3v4" if key_id else UNSIGNED,
        s3={"addressing_style": "virtual" if host.endswith(".aliyuncs.com") else "path"},
        response_checksum_validation="when_required",
    )
    return _s3_client(
        endpoint_url=url,
        region_name=host.partition(".")[0].removesuffix("-internal") if host.startswith("oss-") else "oss",
        aws_access_key_id=key_id,
        aws_secret_access_key=credential("OSS_ACCESS_KEY_SECRET", "ALIBABA_CLOUD_ACCESS_KEY_SECRET"),
        aws_session_token=credential("OSS_SESSION_TOKEN", "ALIBABA_CLOUD_SECURITY_TOKEN"),
        config=config,
    )
