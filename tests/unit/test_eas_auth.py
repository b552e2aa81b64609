import base64
import hashlib

import pytest

from gateway.protocols.eas_auth import EasCredential
from tests.support import corpus, eas
from tritongate_core.errors import UnauthenticatedError

TOKEN = "dG9rZW4=="
PATH = "/api/predict/demo"
BODY = next(body for body in (b"%d" % n for n in range(999)) if hashlib.md5(body).hexdigest().startswith("0"))
RECORDED = [request for request in corpus.recorded_requests() if request["token"]]


def credential(target, headers):
    path, _, query = target.encode().partition(b"?")
    scope = {"method": "POST", "raw_path": path, "query_string": query}
    return EasCredential(scope, {name.lower().encode(): value.encode() for name, value in headers.items()})


@pytest.mark.parametrize("request_", RECORDED, ids=[request["id"] for request in RECORDED])
def test_a_recorded_request_proves_its_token_and_no_other(request_):
    shown = credential(request_["path"], request_["headers"])
    assert not shown.proves(b"another")
    assert shown.proves(request_["token"].encode())
    assert shown.signed == (request_["expect"]["auth"] == "hmac")
    if shown.signed:
        shown.check_body(base64.b64decode(request_["body_base64"]))


@pytest.mark.parametrize(
    ("sent", "signed"),
    [
        ("/" + PATH, PATH),
        ("/prefix/of/two" + PATH + "/suffix?a=1", PATH + "/suffix?a=1"),
        (PATH + "?in=setUrl", PATH),
        (PATH + "/caf%C3%A9%20au", PATH + "/café au"),
        (PATH, PATH + "/"),
    ],
)
def test_each_sdk_s_gap_between_what_is_sent_and_what_is_signed_is_allowed(sent, signed):
    assert credential(sent, eas.signed(TOKEN, signed, BODY)).proves(TOKEN.encode())


@pytest.mark.parametrize("sent", ["application/x-protobuf", "application/octet-stream,text/plain"])
def test_the_default_content_type_may_be_signed_while_another_is_sent(sent):
    assert credential(PATH, eas.signed(TOKEN, PATH, BODY) | {"Content-Type": sent}).proves(TOKEN.encode())


def test_java_s_short_md5_is_accepted():
    shown = credential(PATH, eas.signed(TOKEN, PATH, BODY, md5=hashlib.md5(BODY).hexdigest().lstrip("0")))
    assert shown.proves(TOKEN.encode())
    shown.check_body(BODY)


@pytest.mark.parametrize("size", [1, 2047, 2048, 4094, 4095, 50_000])
def test_a_signature_covers_every_byte_of_the_body(size):
    shown = credential(PATH, eas.signed(TOKEN, PATH, bytes(size)))
    shown.check_body(bytes(size))
    with pytest.raises(UnauthenticatedError, match="Content-MD5"):
        shown.check_body(bytes(size - 1) + b"\x01")


def test_a_signature_for_one_service_does_not_open_another():
    assert not credential("/api/predict/other" + PATH, eas.signed(TOKEN, PATH, BODY)).proves(TOKEN.encode())


@pytest.mark.parametrize(
    ("header", "accepted"),
    [(TOKEN, True), (f"Bearer {TOKEN}", True), (TOKEN[:-1], False), ("", False), ("EAS é", False)],
)
def test_a_plain_token_must_match_exactly(header, accepted):
    assert credential(PATH, {"Authorization": header}).proves(TOKEN.encode()) is accepted
