"""Token files and PEM files, as people save them."""

import datetime
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from gateway.server import worker
from gateway.server.settings import WorkerSettings
from model_repository_tools.sources.service import ServiceConfig
from tests.support.settings import worker_settings
from tritongate import cli
from tritongate.commands import console, options, serve
from tritongate.supervisor.gateway import certificates
from tritongate.supervisor.gateway.tokens import TokenSources
from tritongate_core.errors import UserError

BLANK = worker_settings()
AUTHORITY = trustme.CA()
IDENTITY = AUTHORITY.issue_cert("localhost")
CERTIFICATE, KEY = IDENTITY.cert_chain_pems[0].bytes(), IDENTITY.private_key_pem.bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tokens_come_from_options_services_and_files(tmp_path, encoding):
    text = '# rotated\r\n  YWJj== \r\n\r\nm: "b:c"\r\nmy model :\td\r\n'
    (tmp_path / "tokens").write_bytes(text.encode(encoding))
    found = TokenSources(["a", "n: e"], [ServiceConfig("m", "", tokens=("own",))], [tmp_path / "tokens"]).apply(BLANK)
    assert (found.tokens, found.service_tokens) == (
        ["a", "YWJj=="],
        {"n": ["e"], "m": ["own", "b:c"], "my model": ["d"]},
    )


@pytest.mark.parametrize(
    "text", ["", "# secret", "m secret", "m:secret", "m=secret", "secret:", "m: a secret", "M:secret"]
)
def test_an_unclear_token_file_is_refused_without_being_quoted(tmp_path, text):
    (tmp_path / "tokens").write_text(text)
    with pytest.raises(UserError, match=r"no token|line 1: expected") as caught:
        TokenSources([], [ServiceConfig("m", "")], [tmp_path / "tokens"]).apply(BLANK)
    assert "secret" not in str(caught.value).removeprefix(str(tmp_path))


def test_taking_away_the_last_common_token_opens_nothing(tmp_path):
    file = tmp_path / "tokens"
    file.write_text("old")
    tokens = TokenSources([], [], [file])
    before = tokens.apply(BLANK)
    file.write_text("m: new")
    tokens.read_files()
    assert set(tokens.apply(before).tokens) - {"old"}


def read_identity(folder, certificate, key):
    (folder / "cert").write_bytes(certificate)
    (folder / "key").write_bytes(key)
    with console.printing_supervisor_log():
        return certificates.read_identity(str(folder / "cert"), str(folder / "key"), folder)


def test_one_untidy_file_may_hold_both_the_certificate_and_the_key(tmp_path, capsys):
    both = (b"Bag Attributes: caf\xe9\n" + KEY + CERTIFICATE).replace(b"\n", b"\r\n")
    assert read_identity(tmp_path, both, both) == (CERTIFICATE.decode(), KEY.decode())
    assert not capsys.readouterr().err


def test_a_worker_calls_triton_with_the_certificates_that_the_options_name(tmp_path):
    authority = AUTHORITY.cert_pem.bytes()
    flags = ["--triton=localhost:1"]
    for name, pem in {"ca": authority, "cert": CERTIFICATE, "key": KEY}.items():
        (tmp_path / name).write_text(pem.decode(), encoding="utf-16")
        flags.append(f"--triton-{name}={tmp_path / name}")
    given = options.resolve(options.ServeOptions, cli.parse(["serve", *flags]))
    serve._worker_settings(given, given.triton, [], tmp_path).save(tmp_path)
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(KEY, CERTIFICATE)], authority, True))
    server.start()
    name = [("grpc.ssl_target_name_override", "localhost")]
    with grpc.secure_channel(f"127.0.0.1:{port}", worker._credentials(WorkerSettings.load(tmp_path)), name) as channel:
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary("/no/method")(b"", timeout=30)
        server.stop(0)
    assert caught.value.code() is grpc.StatusCode.UNIMPLEMENTED


ENCRYPTED = serialization.load_pem_private_key(KEY, None).private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"word")
)
DER = x509.load_pem_x509_certificate(CERTIFICATE).public_bytes(serialization.Encoding.DER)
BAD_PAIRS = {
    "swapped": (KEY, CERTIFICATE, "cert: it holds no certificate in PEM form"),
    "DER": (DER, KEY, "cert: it holds no certificate in PEM form"),
    "no key": (CERTIFICATE, b"", "key: it holds no private key"),
    "damaged": (CERTIFICATE[:100] + CERTIFICATE[200:], KEY, "a certificate in it is damaged"),
    "damaged key": (CERTIFICATE, KEY[:60] + KEY[120:], "cannot be used"),
    "encrypted": (CERTIFICATE, ENCRYPTED, "the key is encrypted"),
    "another's": (CERTIFICATE, AUTHORITY.private_key_pem.bytes(), "is not the key of the first certificate"),
    "issuer first": (AUTHORITY.cert_pem.bytes() + CERTIFICATE, KEY, "before its issuers"),
}


@pytest.mark.parametrize("case", BAD_PAIRS)
def test_a_bad_pair_is_explained(tmp_path, case):
    certificate, key, message = BAD_PAIRS[case]
    with pytest.raises(UserError, match=message):
        read_identity(tmp_path, certificate, key)


def test_an_expired_certificate_gets_a_warning(tmp_path, capsys):
    expired = AUTHORITY.issue_cert("localhost", not_after=datetime.datetime(2001, 1, 1))
    read_identity(tmp_path, expired.cert_chain_pems[0].bytes(), expired.private_key_pem.bytes())
    assert "has expired" in capsys.readouterr().err


def test_a_certificate_that_is_not_valid_yet_gets_a_warning(tmp_path, capsys):
    early = AUTHORITY.issue_cert("localhost", not_before=datetime.datetime(2900, 1, 1))
    read_identity(tmp_path, early.cert_chain_pems[0].bytes(), early.private_key_pem.bytes())
    assert capsys.readouterr().err.startswith(f"warning: {tmp_path}/cert: a certificate is not valid yet")
