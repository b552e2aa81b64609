"""`tritongate status` against scripted servers, and what `serve --cutover` says about its plan."""

import contextlib
import http.server
import json
import math
import socket
import ssl
import threading

import pytest
import trustme

from gateway.cutover.plan import OldServer, Split
from gateway.metrics import declared, statusz
from gateway.metrics.counts import Counts
from tritongate import cli

OLD = OldServer("http://old.invalid", "http://old.invalid")  # Never called.
SPLIT = Split(OLD, 25, 10, 1e-4, 1e-5)


@pytest.fixture
def document(tmp_path):
    supervisor, worker = Counts(tmp_path, "supervisor"), Counts(tmp_path)
    supervisor.set(declared.CONFIGURED, {("ranker",): 1, ("un\x1bbuilt\n",): 1})
    supervisor.count(declared.MODEL_RESTARTS, "ranker")
    supervisor.count(declared.TRITON_RESTARTS)
    supervisor.set(declared.MEMORY, {("ranker",): 300 << 20})
    worker.set(declared.NEW_PERCENT, {("ranker",): 25})
    worker.set(declared.COMPARE_PERCENT, {("ranker",): 10})
    worker.set(declared.READY, {(): 1})
    worker.set(declared.SERVICE_READY, {("ranker",): 1})
    worker.set(declared.QUEUED, {("ranker", 3): 0, ("ranker", 2): 0})
    worker.observe(declared.REQUESTS, ("ranker", 3, "eas", 503), 0.004)
    for side in ("old", "old", "old", "old", "new"):
        worker.observe(declared.CUTOVER, ("ranker", side, "ok"), 0.02)
    worker.observe(declared.CUTOVER, ("", "old", "error"), 0.02)
    worker.increase(declared.FALLBACKS, ("ranker", 503))
    worker.increase(declared.COMPARED, ("ranker", "", "different"))
    worker.merge(declared.DIFFERENCE, ("ranker", ""), [True, math.inf, "scores"])
    return statusz.render(worker.totals())


@contextlib.contextmanager
def answering(body, code=200, tls=None):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(code if self.path == "/statusz" else 404)
            self.send_header("Location", "/elsewhere")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def status(capsys, monkeypatch):
    monkeypatch.setattr(cli.signals, "install_handlers", lambda: None)

    def run(*arguments, code=0):
        assert cli.main(["status", *map(str, arguments)]) == code
        return capsys.readouterr()[code]

    return run


def test_the_tables_show_the_services_the_sides_and_the_comparisons(document, status):
    with answering(document) as url:
        lines = [" ".join(line.split()) for line in status(url).splitlines()]
        assert json.loads(status(f"{url}/statusz/", "--json")) == json.loads(document)
    assert [line for line in lines if line and not line.isupper()] == [
        "Ready. Restarts of Triton: 1. Counts are since the gateway started.",
        "ranker 2,3 ready 1 1 3.8 5.0 300 1 0",
        r"un\x1bbuilt\n - not ready 0 0 - - - 0 0",
        "ranker old 75% 80.0% 4 0 17.5 24.9 -",
        "ranker new 25% 20.0% 1 0 17.5 24.9 1",
        "(unlisted) old - 100.0% 1 1 17.5 24.9 -",
        "(unlisted) new - 0.0% 0 0 - - -",
        "ranker 10% 0 1 0 0 a mismatch in scores",
    ]


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b"", 404, "answers with status 404"),
        (b"", 302, "answers with status 302"),
        (b"<html>", 200, "does not answer with a gateway's status"),
        (b"[]", 200, "does not answer with a gateway's status"),
        (b'{"format": 1, "services": [null]}', 200, "does not answer with a gateway's status"),
        (b'{"format": 2}', 200, "upgrade Tritongate"),
    ],
)
def test_another_server_s_answer_is_a_clear_error(status, body, code, cause):
    with answering(body, code) as url:
        assert cause in status(url, code=1)


@pytest.fixture
def closed():
    """An address of our own that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_a_wrong_address_is_a_clear_error(status, closed):
    assert "that the gateway runs" in status(f"http://{closed}", code=1)
    assert "need TLS" in status(f"http://{closed}", "--ca=ca.pem", code=1)
    assert "expected the gateway's URL" in status("http://127.0.0.1:99999", code=1)
    for url in (closed, f"grpc://{closed}", f"http://user:hunter2@{closed}"):
        assert "expected the gateway's URL" in (message := status(url, code=1)) and "hunter2" not in message


def test_it_speaks_mutual_tls(document, status, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "own.pem")
    with answering(document, tls=context) as url:
        assert "ranker" in status(url, "--ca", ca, "--certificate", own, "--private-key", own)
        assert "check --ca and --certificate" in status(url, code=1)
        assert "check --ca and --certificate" in status(url, "--ca", ca, code=1)
        assert "use https://" in status(url.replace("https", "http"), code=1)
        assert "give a PEM file" in status(url, "--ca", tmp_path / "absent", code=1)
