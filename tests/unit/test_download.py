"""Downloads, from a loopback server that serves files and speaks as much of S3 as a download needs."""

import http.server
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from model_repository_tools.sources.download import fetch
from tritongate_core.errors import UserError

OBJECTS = {
    "m/1/saved_model.pb": b"graph",
    "m/1/variables/v é": b"weights",
    "m/1/assets/": b"",
    "m2/other": b"not ours",
    "iris.onnx": b"onnx" * 300,
    "bad/../../escaped": b"x",
}


class Bucket(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.credentials.append(self.headers.get("Authorization", ""))
        body = OBJECTS.get(unquote(url.path).removeprefix("/bucket/"))
        if "list-type" in url.query:
            keys = [key for key in OBJECTS if key.startswith(parse_qs(url.query)["prefix"][0])]
            entries = "".join(f"<Contents><Key>{key}</Key><Size>{len(OBJECTS[key])}</Size></Contents>" for key in keys)
            body = f"<ListBucketResult>{entries}</ListBucketResult>".encode()
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.url, server.credentials = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for name, value in {
            "AWS_ENDPOINT_URL_S3": server.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(tmp_path / "absent"),
            "AWS_ACCESS_KEY_ID": "s3-key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "OSS_ACCESS_KEY_ID": "oss-key",
            "OSS_ACCESS_KEY_SECRET": "secret",
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.fixture
def get(server, tmp_path):
    return lambda url, limit=1 << 20: fetch(url.replace("HTTP", server.url), tmp_path / "to", limit, server.url)


@pytest.mark.parametrize(
    "url", ["HTTP/bucket/iris.onnx?signature=1", "s3://bucket/iris.onnx", "oss://bucket/iris.onnx"]
)
def test_a_file_keeps_its_name(get, url):
    path = get(url)
    assert (path.name, path.read_bytes()) == ("iris.onnx", OBJECTS["iris.onnx"])


@pytest.mark.parametrize("url", ["s3://bucket/m", "oss://bucket/m/"])
def test_a_folder_comes_whole_with_its_own_scheme_s_credentials(get, server, url):
    root = get(url)
    files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    assert files == {"1/saved_model.pb": b"graph", "1/variables/v é": b"weights"}
    assert all(f"Credential={url.partition(':')[0]}-key/" in header for header in server.credentials)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("HTTP/bucket/absent?signature=secret", "answered 404"),
        ("s3://bucket/absent", "holds nothing"),
        ("s3://bucket/bad/", "outside its folder"),
        ("HTTP/bucket/iris.onnx", "--max-source-mb"),
        ("oss://bucket/iris.onnx", "--max-source-mb"),
        ("gs://bucket/m", "gs:// is not supported"),
    ],
)
def test_a_failure_is_explained(get, url, message):
    with pytest.raises(UserError, match=message) as caught:
        get(url, limit=1000)
    assert "secret" not in str(caught.value)
