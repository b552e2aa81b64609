"""TLS, client certificates, and tokens that change while the server runs."""

import contextlib
import http.client
import socket
import ssl

import grpc
import numpy as np
import pytest
import trustme

from tests.support import commands, eas, models, traffic

X = {"x": np.array([[1, 2]], np.float32)}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    source = models.times(folder / "m.onnx", 2)
    commands.run("build", f"first={source}", f"second={source}", "-o", folder / "repository")
    with commands.triton(folder / "repository") as running:
        yield f"127.0.0.1:{running.port}"


def save_identity(authority, folder):
    """As an editor on Windows would."""
    identity = authority.issue_cert("127.0.0.1")
    for name, pem in (("cert.pem", identity.cert_chain_pems[0]), ("key.pem", identity.private_key_pem)):
        (folder / name).write_bytes(b"\xef\xbb\xbf" + pem.bytes().replace(b"\n", b"\r\n"))
    return "--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"


@contextlib.contextmanager
def secure_gateway(triton, *flags):
    port, status = commands.free_port(), commands.free_port()
    with commands.start("serve", "--triton", triton, "--port", port, "--status-port", status, *flags, port=port) as one:
        one.wait_for_output(f"on https://127.0.0.1:{port}")
        commands.wait_for(lambda: eas.Client(status).get("/readyz").status == 200)
        yield one, eas.Client(status)


def over_https(port, authority, identity=None):
    """The answer, or None if the handshake fails."""
    context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    if identity:
        identity.configure_cert(context)
    with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, context=context)) as connection:
        try:
            return traffic.over_eas(connection, "first", X).tolist()
        except OSError:
            return None


def over_grpcs(port, authority, identity=None):
    own = (identity.private_key_pem.bytes(), identity.cert_chain_pems[0].bytes()) if identity else ()
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *own)
    with grpc.secure_channel(f"127.0.0.1:{port}", credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            return traffic.over_grpc(channel, "first", X).tolist()
        except traffic.RefusedError:
            return None


def test_tls_serves_http_and_grpc_and_takes_up_a_renewed_certificate(triton, tmp_path):
    old, new = trustme.CA(), trustme.CA()
    with secure_gateway(triton, *save_identity(old, tmp_path)) as (gateway, _):
        assert over_https(gateway.port, old) == over_grpcs(gateway.port, old) == [[2, 4]]
        (tmp_path / "key.pem").write_text("spoilt")
        gateway.wait_for_output("The earlier certificates stay in use")
        assert (over_https(gateway.port, old), over_https(gateway.port, new)) == ([[2, 4]], None)
        save_identity(new, tmp_path)
        commands.wait_for(lambda: over_https(gateway.port, new) == [[2, 4]])


def test_a_client_certificate_is_required_and_stands_in_for_the_token(triton, tmp_path):
    servers, clients = trustme.CA(), trustme.CA()
    clients.cert_pem.write_to_path(tmp_path / "ca.pem")
    flags = (*save_identity(servers, tmp_path), "--tls-client-ca", tmp_path / "ca.pem", "--token", "unused")
    with secure_gateway(triton, *flags) as (gateway, status):
        for call in (over_https, over_grpcs):
            assert call(gateway.port, servers, clients.issue_cert("caller")) == [[2, 4]]
            assert call(gateway.port, servers, servers.issue_cert("stranger")) is None
            assert call(gateway.port, servers) is None
        with pytest.raises((OSError, http.client.HTTPException)):
            gateway.client().get("/healthz")
        assert [status.get(path).status for path in ("/healthz", "/api/predict/first")] == [200, 404]
        commands.wait_for(lambda: 'service="first"' in status.get("/metrics").text)


def test_tokens_rotate_with_their_file_and_show_nowhere(triton, tmp_path):
    file = tmp_path / "tokens"
    file.write_text("first: secret-1\nfirst: secret-2\nsecond: secret-3\n")
    with commands.serve("--triton", triton, "--token-file", file, "--access-log", "-") as gateway:

        def accepted(service):
            tokens = ("", *(f"secret-{number}" for number in range(1, 5)))
            return [token for token in tokens if gateway.client(token).post(service, eas.encode(X)).status == 200]

        assert (accepted("first"), accepted("second")) == (["secret-1", "secret-2"], ["secret-3"])
        file.write_text("first: secret-2\nfirst: secret-4\n")
        commands.wait_for(lambda: accepted("first") == ["secret-2", "secret-4"])
        assert accepted("second") == []
        for process in gateway.processes(""):
            assert "secret-" not in str((process.cmdline(), process.environ()))
        assert "secret-" not in gateway.output


def test_connections_past_the_cap_are_closed_and_the_others_served(triton):
    """The cap follows the limit on open files."""
    limited = ("sh", "-c", 'ulimit -n 300 && exec "$0" "$@"', *commands.COMMAND)
    with commands.serve("--triton", triton, command=limited) as gateway, contextlib.ExitStack() as stack:
        early = stack.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", gateway.port)))
        traffic.over_eas(early, "first", X)
        crowd = [stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port), 20)) for _ in range(400)]
        assert crowd[-1].recv(1) == b""
        assert traffic.over_eas(early, "first", X).tolist() == [[2, 4]]
