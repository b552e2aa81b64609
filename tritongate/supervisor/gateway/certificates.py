"""Reads and validates PEM files, since Envoy and gRPC report a bad one obscurely or not at all.

`ssl` decides whether a file is usable, because it applies the rules of TLS, such as the minimum key size.
"""

import logging
import re
import ssl
import tempfile
import warnings
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

from cryptography import x509

from tritongate_core.errors import UserError
from tritongate_core.text import file_errors

_log = logging.getLogger(__name__)
_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----\n[ -~\n]*?-----END \1-----")


def read_certificates(file: str) -> str:
    """The file's certificates, as normalised PEM."""
    text = _read_blocks(file, "CERTIFICATE")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except ssl.SSLError:
        raise UserError(f"{file}: a certificate in it is damaged; copy the file again") from None
    return text


def read_identity(certificate_file: str, key_file: str, folder: Path) -> tuple[str, str]:
    """A certificate chain and its key, as normalised PEM. `folder` must be private: the key is written there."""

    def refuse_password() -> NoReturn:
        raise UserError(f"{key_file}: the key is encrypted; decrypt it with: openssl pkey -in KEY -out PLAIN")

    chain, key = read_certificates(certificate_file), _read_blocks(key_file, "PRIVATE KEY")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile("w", dir=folder) as both:
        both.write(chain + key)
        both.flush()
        try:
            context.load_cert_chain(both.name, password=refuse_password)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise UserError(
                    f"{key_file} is not the key of the first certificate in {certificate_file}; "
                    "give the matching key, and put your own certificate before its issuers"
                ) from None
            cause = (error.reason or "the key is damaged").lower().replace("_", " ")
            raise UserError(f"{certificate_file} and {key_file} cannot be used ({cause}); issue a new pair") from None
    if problem := _validity_problem(chain):
        _log.warning("%s: a certificate %s, so the other side will refuse it; renew it", certificate_file, problem)
    return chain, key


def _read_blocks(file: str, kind: str) -> str:
    """The PEM blocks of one kind. The text around them is ignored, whatever its encoding."""
    with file_errors(f"{file}: "):
        data = Path(file).read_bytes()
    # PEM is ASCII, so dropping every other byte reads UTF-16 and a byte order mark too.
    text = "\n".join(map(str.strip, data.decode("ascii", "ignore").replace("\0", "").splitlines()))
    blocks = [f"{found[0]}\n" for found in _BLOCK.finditer(text) if found[1].endswith(kind)]
    if not blocks:
        raise UserError(
            f"{file}: it holds no {kind.lower()} in PEM form (-----BEGIN {kind}-----); "
            "check that it is the right file, and convert DER or PKCS #12 with openssl"
        )
    return "".join(blocks)


def _validity_problem(chain: str) -> str | None:
    # cryptography is stricter than TLS libraries: it warns of, or refuses, some old certificates that work well.
    try:
        with warnings.catch_warnings(action="ignore"):
            certificates = x509.load_pem_x509_certificates(chain.encode())
    except (ValueError, x509.InvalidVersion):
        return None
    now = datetime.now(UTC)
    if any(now > certificate.not_valid_after_utc for certificate in certificates):
        return "has expired"
    return "is not valid yet" if any(now < certificate.not_valid_before_utc for certificate in certificates) else None
