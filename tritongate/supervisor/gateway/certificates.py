"""Reads and checks PEM files, since what Envoy and gRPC say about a bad one is hard to read, or nothing."""

from __future__ import annotations

import re
import ssl
import tempfile
from pathlib import Path
from typing import NoReturn

from tritongate.commands import console
from tritongate_core.errors import UserError
from tritongate_core.text import read_text

_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----\n[ -~\n]*?-----END \1-----")
_OUT_OF_DATE = {9: "is not valid yet", 10: "has expired"}  # By OpenSSL's verification codes.


def read_authorities(file: str) -> str:
    """The file's certificates, as clean PEM."""
    text = _blocks(file, "CERTIFICATE")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except ssl.SSLError:
        raise UserError(f"{file}: a certificate in it is damaged; copy the file again") from None
    return text


def read_identity(certificate_file: str, key_file: str, folder: Path) -> tuple[str, str]:
    """A certificate chain and its key, as clean PEM. `folder` must be private."""

    def ask_password() -> NoReturn:
        raise UserError(f"{key_file}: the key is encrypted; decrypt it with: openssl pkey -in KEY -out PLAIN")

    chain, key = read_authorities(certificate_file), _blocks(key_file, "PRIVATE KEY")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile("w", dir=folder) as both:
        both.write(chain + key)
        both.flush()
        try:
            context.load_cert_chain(both.name, password=ask_password)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise UserError(
                    f"{key_file} is not the key of the first certificate in {certificate_file}; "
                    "give the matching key, and put your own certificate before its issuers"
                ) from None
            cause = (error.reason or "the key is damaged").lower().replace("_", " ")
            raise UserError(f"{certificate_file} and {key_file} cannot be used ({cause}); issue a new pair") from None
    if fault := _date_fault(context, chain):
        console.warn(f"{certificate_file}: a certificate {fault}, so the other side will refuse it; renew it")
    return chain, key


def _blocks(file: str, kind: str) -> str:
    try:
        text = "\n".join(map(str.strip, read_text(Path(file)).split("\n")))
    except UserError as error:
        if not isinstance(error.__context__, UnicodeError):
            raise
        text = Path(file).read_bytes().decode("latin-1").replace("\r", "")
    blocks = [f"{found[0]}\n" for found in _BLOCK.finditer(text) if found[1].endswith(kind)]
    if not blocks:
        raise UserError(
            f"{file}: it holds no {kind.lower()} in PEM form (-----BEGIN {kind}-----); "
            "check that it is the right file, and convert DER or PKCS #12 with openssl"
        )
    return "".join(blocks)


def _date_fault(server: ssl.SSLContext, chain: str) -> str | None:
    """The standard library cannot read a certificate's dates, but a handshake in memory checks them."""
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    client.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    client.load_verify_locations(cadata=chain)
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    caller, callee = client.wrap_bio(back, there), server.wrap_bio(there, back, server_side=True)
    for side in (caller, callee, caller):
        try:
            side.do_handshake()
        except ssl.SSLCertVerificationError as error:
            return _OUT_OF_DATE.get(error.verify_code)
        except ssl.SSLError:
            pass  # It waits for the other side.
    return None
