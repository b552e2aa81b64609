"""Downloads, from a loopback server that fails on request, and speaks as much of S3 as a download needs."""

import http.server
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from model_repository_tools.sources import download
from model_repository_tools.sources.exports import fetch_source
from model_repository_tools.sources.service import ServiceConfig, Versions
from model_repository_tools.sources.store import open_store
from tests.support import object_store
from tritongate_core.errors import TransientError, UserError
from tritongate_core.files import list_files

OBJECTS = {
    **dict.fromkeys(["m", "m/", "m/2", "m/2/variables_$folder$", "m/2/assets/"], b""),  # Folder markers.
    "m/1/saved_model.pb": b"archived",
    "m/2/saved_model.pb": b"graph",
    "m/2/variables/v é": b"weights",
    "m2/other": b"not ours",
    "iris.onnx": b"onnx" * 300,
    "bad/../../escaped": b"x",
}


class Bucket(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        server.credentials.append(self.headers.get("Authorization", ""))
        key = unquote(url.path).removeprefix(server.root).removeprefix("/")
        status, body = 200, OBJECTS.get(key)
        fault = server.faults.pop(0) if server.faults and self.command == "GET" and body else None
        if not key:
            keys = [key for key in OBJECTS if key.startswith(parse_qs(url.query)["prefix"][0])]
            entries = "".join(f"<Contents><Key>{key}</Key><Size>{len(OBJECTS[key])}</Size></Contents>" for key in keys)
            body = f"<ListBucketResult>{entries}</ListBucketResult>".encode()
        elif body is None:
            status, body = 404, b"<Error><Code>NoSuchKey</Code></Error>"
        elif body == b"archived" and self.command == "GET":
            status, body = 403, b"<Error><Code>InvalidObjectState</Code></Error>"
        elif isinstance(fault, int):
            status, body = fault, b"<Error><Code>SlowDown</Code></Error>"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:10] if fault == "cut" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.url, server.root = f"http://127.0.0.1:{server.server_port}", "/bucket"
        server.credentials, server.faults = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        own = {"AWS_ACCESS_KEY_ID": "s3-key", "OSS_ACCESS_KEY_ID": "oss-key", "AWS_MAX_ATTEMPTS": "1"}
        for name, value in (object_store.environment(server.url) | own).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(download, "_RETRY_PAUSES", (0, 0))
        open_store.cache_clear()
        yield server
        server.shutdown()


@pytest.fixture
def get(server, tmp_path):
    def get(url, limit=1 << 20, **settings):
        return fetch_source(ServiceConfig("m", url.replace("HTTP", server.url), **settings), tmp_path, limit)[0][0].path

    return get


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in list_files(root)}


@pytest.mark.parametrize("faults", [[], [503, "cut"]])
@pytest.mark.parametrize("url", ["HTTP/bucket/iris.onnx?signature=1", "s3://bucket/iris.onnx"])
def test_a_file_comes_whole_and_under_its_name_also_after_passing_faults(get, server, url, faults):
    server.faults += faults
    path = get(url)
    assert (path.name, path.read_bytes(), server.faults) == ("iris.onnx", OBJECTS["iris.onnx"], [])


@pytest.mark.parametrize("url", ["HTTP/bucket/iris.onnx", "oss://bucket/iris.onnx"])
def test_a_fault_that_lasts_is_reported_as_transient(get, server, url):
    server.faults += [503] * 3
    with pytest.raises(TransientError, match="503"):
        get(url)


@pytest.mark.parametrize("url", ["s3://bucket/m", "oss://bucket/m/"])
def test_a_folder_comes_without_its_markers_and_with_its_own_scheme_s_credentials(get, server, url):
    assert contents(get(url)) == {"saved_model.pb": b"graph", "variables/v é": b"weights"}
    assert all(f"Credential={url.partition(':')[0]}-key/" in header for header in server.credentials)


def test_a_custom_domain_of_oss_stands_for_the_bucket(get, server):
    server.root = ""
    assert contents(get("oss://bucket/m"))["saved_model.pb"] == b"graph"
    assert get("oss://bucket/iris.onnx").read_bytes() == OBJECTS["iris.onnx"]


def test_tensorflow_serving_s_variables_give_the_endpoint(server, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    monkeypatch.setenv("S3_ENDPOINT", server.url.removeprefix("http://"))
    monkeypatch.setenv("S3_USE_HTTPS", "0")
    store = open_store("s3://bucket/iris.onnx", None)
    assert store._client.meta.endpoint_url == server.url  # First, so that no fault can send a call elsewhere.
    assert list(store.list().objects) == ["iris.onnx"]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("HTTP/bucket/absent?signature=secret", "answered 404"),
        ("s3://bucket/absent", "holds nothing"),
        ("s3://bucket/bad/", "outside its folder"),
        ("s3://bucket/m", "is archived; restore it"),
        ("HTTP/bucket/iris.onnx", "--max-source-mb"),
        ("oss://bucket/iris.onnx", "--max-source-mb"),
        ("gs://bucket/m", "gs:// is not supported"),
    ],
)
def test_a_failure_is_explained(get, url, message):
    with pytest.raises(UserError, match=message) as caught:
        get(url, limit=1000, versions=Versions(latest=None))
    assert "secret" not in str(caught.value)
