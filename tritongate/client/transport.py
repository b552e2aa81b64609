"""The interface of a connection to one endpoint, which the HTTP and the gRPC transport implement."""

import os
import ssl
from dataclasses import dataclass, field
from typing import Protocol

from tritongate_core.compare.replies import RawReply

File = str | os.PathLike[str]

CONNECT_SECONDS = 5.0
"""The connect timeout. It is short so that a host that drops packets leaves time to try the next endpoint."""


@dataclass(frozen=True)
class Credentials:
    token: str = field(repr=False)
    ca: File | None
    certificate: File | None
    private_key: File | None

    def bearer(self) -> str:
        """The token as a header's value. Raises ValueError."""
        if not (self.token.isascii() and self.token.isprintable()):
            raise ValueError("a header can carry only a token of printable ASCII characters")
        return f"Bearer {self.token}"

    def tls_context(self) -> ssl.SSLContext:
        """Raises ValueError if a certificate or key file cannot be loaded."""

        def no_password() -> str:
            raise ValueError(f"the private key {self.private_key} is encrypted; give one without a password")

        try:
            context = ssl.create_default_context(cafile=self.ca)
        except OSError as error:
            raise ValueError(f"the CA file {self.ca} cannot be used ({error.strerror}); give a PEM file") from None
        if self.certificate:
            try:
                context.load_cert_chain(self.certificate, self.private_key, no_password)
            except OSError as error:
                raise ValueError(
                    f"the certificate {self.certificate} and its private key cannot be used ({error.strerror}); "
                    "give PEM files that belong together"
                ) from None
        return context


class Transport(Protocol):
    """Sends a request once, and raises ClientError if no reply comes. Over HTTP, a body of None makes a GET."""

    def send(self, route: str, body: bytes | None, timeout: float) -> RawReply: ...

    async def send_async(self, route: str, body: bytes | None, timeout: float) -> RawReply: ...

    def close(self) -> None: ...
