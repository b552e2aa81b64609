"""What the client needs of a connection to one endpoint."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import ssl

File = str | os.PathLike[str]

CONNECT_SECONDS = 5.0
"""A host that drops packets must leave time for the next endpoint."""


@dataclass(frozen=True)
class Credentials:
    token: str = field(repr=False)
    ca: File | None
    certificate: File | None
    private_key: File | None

    def tls_context(self) -> ssl.SSLContext:
        """Raises ValueError if a file is not what it is given as."""
        import ssl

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


class Link(Protocol):
    """Sends once, and raises ClientError. A body of None is HTTP's GET."""

    def send(self, route: str, body: bytes | None, timeout: float) -> bytes: ...

    async def send_async(self, route: str, body: bytes | None, timeout: float) -> bytes: ...

    def close(self) -> None: ...
