"""Folders of versions in a real S3-compatible server."""

import time

import numpy as np
import pytest

from model_repository_tools.sources import download, stored_versions
from model_repository_tools.sources.exports import fetch_source
from model_repository_tools.sources.service import ServiceConfig, Versions
from model_repository_tools.sources.store import Store
from tests.support import commands, models, object_store
from tests.support.object_store import BUCKET
from tritongate_core.errors import NoVersionYetError, TransientError
from tritongate_core.files import list_files

SAVED_MODEL = ("saved_model.pb", "variables/variables.data-00000-of-00002", "variables/variables.data-00001-of-00002")
INDEX = "variables/variables.index"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with object_store.running(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def downloaded(monkeypatch):
    keys, original = [], Store.download
    monkeypatch.setattr(Store, "download", lambda self, one, *more: keys.append(one.key) or original(self, one, *more))
    return keys


@pytest.fixture
def fetch(store, tmp_path, monkeypatch):
    """Returns each chosen version's export. It does not wait for an upload to rest."""
    for name, value in object_store.environment(store.url).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(stored_versions, "_REST_SECONDS", -2)
    monkeypatch.setattr(download, "_RETRY_PAUSES", ())

    def fetch(key, scheme="s3", **versions):
        service = ServiceConfig("m", f"{scheme}://{BUCKET}/{key}", versions=Versions(**versions))
        exports, _, _ = fetch_source(service, tmp_path / "scratch", 1 << 20, cache=tmp_path / "cache")
        return {export.version: export.path for export in exports}

    return fetch


@pytest.mark.parametrize("scheme", ["s3", "oss"])
def test_only_the_served_versions_are_downloaded_and_each_once(store, fetch, downloaded, scheme):
    for version in range(1, 21):
        store.put(f"{scheme}/export/{version}/model.onnx", b"%d" % version)
    assert fetch(scheme, scheme)[20].read_bytes() == b"20"
    assert fetch(scheme, scheme, skipped=frozenset({20}))[19].read_bytes() == b"19"
    assert list(fetch(scheme, scheme, latest=2, named=(3,))) == [3, 19, 20]
    assert downloaded == [f"{scheme}/export/{version}/model.onnx" for version in (20, 19, 3)]


def test_a_version_is_left_out_until_its_last_part_has_arrived(store, fetch):
    store.put("parts/1/saved_model.pb")
    for name in (INDEX, *SAVED_MODEL):
        assert list(fetch("parts")) == [1]
        store.put(f"parts/2/{name}")
    assert len(list_files(fetch("parts")[2])) == 4


def test_a_version_is_left_out_while_a_file_of_it_is_being_uploaded(store, fetch):
    service = ServiceConfig("m", f"s3://{BUCKET}/large")
    for version in (1, 2):
        store.put(f"large/{version}/model.onnx")
    place = {"Bucket": BUCKET, "Key": "large/2/weights"}
    place["UploadId"] = store.client.create_multipart_upload(**place)["UploadId"]
    part = {"PartNumber": 1, "ETag": store.client.upload_part(**place, PartNumber=1, Body=b"weights")["ETag"]}
    state = download.remote_state(service)
    assert (list(fetch("large")), download.remote_state(service)) == ([1], state)
    with pytest.raises(TransientError, match="version 2 is still being uploaded"):
        fetch("large", latest=0, named=(2,))
    store.client.complete_multipart_upload(**place, MultipartUpload={"Parts": [part]})
    assert download.remote_state(service) != state
    assert fetch("large")[2].with_name("weights").read_bytes() == b"weights"


def test_a_version_that_is_overwritten_is_not_taken_as_a_mix_of_two_exports(store, fetch):
    for name in ("model.onnx", "weights"):
        store.put(f"mixed/1/{name}", b"old")
    fetch("mixed")
    time.sleep(1)  # A store's times count whole seconds.
    store.put("mixed/1/model.onnx", b"new")
    with pytest.raises(TransientError, match="still being uploaded"):
        fetch("mixed")
    store.put("mixed/1/weights", b"new")
    assert [file.read_bytes() for file in list_files(fetch("mixed")[1].parent)] == [b"new", b"new"]


def test_a_servable_comes_with_its_shared_files_and_without_its_other_models(store, fetch):
    for name in ("servable_config.py", "1/net.onnx", "1/labels.txt", "2/net.onnx"):
        store.put(f"servable/{name}")
    root = fetch("servable")[2].parent
    names = [str(file.relative_to(root.parent)) for file in list_files(root)]
    assert names == ["servable/1/labels.txt", "servable/2/net.onnx", "servable/servable_config.py"]


def test_an_empty_folder_is_waited_for(fetch):
    with pytest.raises(NoVersionYetError):
        fetch("empty")


def test_serve_follows_uploads_and_serves_on_while_the_store_is_away(store, tmp_path):
    """It ends the store, so it must stay the last test. A store of its own would be slow to start."""

    def upload(version):
        store.put(f"m/{version}/model.onnx", models.times(tmp_path / "m.onnx", version).read_bytes())

    def factor():
        return server.client().predict("m", {"x": np.ones((1, 2), np.float32)})["y"][0, 0]

    upload(1)
    flags = ("--model_name=m", f"--model_base_path=s3://{BUCKET}/m", "--file_system_poll_wait_seconds=1")
    with commands.serve(*flags, env=object_store.environment(store.url)) as server:
        assert factor() == 1
        upload(2)
        commands.wait_for(lambda: factor() == 2)
        store.client.delete_object(Bucket=BUCKET, Key="m/2/model.onnx")
        commands.wait_for(lambda: factor() == 1)
        store.process.kill()
        server.wait_for_output("the store is not reachable")
        assert factor() == 1
