"""Reads the file of `serve --cutover`. docs/guides/cutover.md specifies it."""

import contextlib
import dataclasses
import ipaddress
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from gateway.cutover.plan import CutoverPlan, OldServer, Split
from model_repository_tools.sources import locations
from model_repository_tools.sources.fleet import open_yaml
from model_repository_tools.sources.section import Section
from tritongate.supervisor.gateway import certificates
from tritongate_core.compare.differences import Tolerance
from tritongate_core.errors import UserError

FORMAT = 1
_SERVER_KEYS = ("old", "old_grpc", "old_address", "old_ca", "old_cert", "old_key", "open")


class CutoverFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = [path]
        """Itself, and the certificates that it named when it was last read."""
        self.content = b""
        """Its bytes when it was last read."""

    def read(self, copy: Path | None = None) -> CutoverPlan:
        """`copy` is read in the file's place, if it is given. Raises UserError."""
        self.files = [self.path]
        with contextlib.suppress(OSError):  # The parser reports it.
            self.content = (copy or self.path).read_bytes()
        top = open_yaml(copy or self.path, FORMAT)
        ca = self._read_ca(top)
        old = self._with_identity(top, _read_old(top, None, ca))
        entries = {name: top.child(f"services.{name}", entry) for name, entry in top.named("services").items()}
        top.reject_unknown_keys()
        # A save that failed halfway must not move all the traffic to us, so an empty plan has to be spelt out.
        if not old and not entries and top.raw("services") != {}:
            raise top.error("old", "it is missing; give the old server's URL, or end the move with `services: {}`")
        services = {name: self._read_split(entry, old, ca) for name, entry in entries.items()}
        return CutoverPlan(old, services)

    def _read_ca(self, section: Section) -> str | None:
        if not (name := section.text("old_ca")):
            return None
        self.files.append(path := self.path.parent / name)
        try:
            return certificates.read_certificates(str(path))
        except UserError as error:
            raise section.error("old_ca", str(error)) from None

    def _with_identity(self, section: Section, server: OldServer | None) -> OldServer | None:
        """Add the client certificate that the section names, if it names one."""
        certificate, key = section.text("old_cert"), section.text("old_key")
        if not (certificate or key):
            return server
        if not certificate:
            raise section.error("old_cert", "it is missing; give the certificate that goes with old_key")
        if not (server and "https:" in (server.url[:6], server.grpc_url[:6])):
            raise section.error("old_cert", "a client certificate needs TLS; give `old` as an https:// URL")
        self.files += (paths := [self.path.parent / name for name in (certificate, key or certificate)])
        try:
            with tempfile.TemporaryDirectory() as private:
                chain, key = certificates.read_identity(str(paths[0]), str(paths[1]), Path(private))
        except UserError as error:
            raise section.error("old_cert", str(error)) from None
        return dataclasses.replace(server, certificate=chain, key=key)

    def _read_split(self, entry: Section, inherited: OldServer | None, ca: str | None) -> Split:
        old, old_version = None, entry.integer("old_version", 0, 2**63 - 1)
        if old_version is None:
            old = self._with_identity(entry, _read_old(entry, inherited, self._read_ca(entry) or ca))
        elif other := next(filter(entry.has, _SERVER_KEYS), None):
            raise entry.error(other, "old_version takes the place of an old server; remove one of the two keys")
        new_percent, compare_percent = (entry.number(key, 0, 100, 0) for key in ("new_percent", "compare_percent"))
        rtol = entry.number("rtol", 0, 1, Tolerance.rtol)
        atol = None if entry.raw("atol") is None else entry.number("atol", 0, 1e30, 0)
        wait_ms, take_over = entry.integer("fallback_after_ms", 1), entry.flag("take_over") is not False
        entry.reject_unknown_keys()
        if old is None and old_version is None:
            remedy = "give the old server's URL here or at the top of the file, or give old_version"
            raise entry.error("old", f"it is missing; {remedy}")
        return Split(old, new_percent, compare_percent, rtol, atol, wait_ms, take_over, old_version)


def _read_old(section: Section, inherited: OldServer | None, ca: str | None) -> OldServer | None:
    """A section that has its own `old` means another server, so it inherits only the authorities."""
    url, grpc_url = _read_url(section, "old"), _read_url(section, "old_grpc")
    address, is_open = _read_address(section), section.flag("open")
    server = OldServer(url, url) if url else inherited
    if server is None:
        if grpc_url or address or is_open:
            raise section.error("old", "it is missing; give it too, even if the old server has only gRPC")
        return None
    if address and _has_ip_address(server.url):
        raise section.error("old_address", f"{server.url} already has an address; write the host's name there")
    return dataclasses.replace(
        server,
        grpc_url=grpc_url or server.grpc_url,
        ca=ca,
        address=address or server.address,
        is_open=server.is_open if is_open is None else is_open,
    )


def _read_address(section: Section) -> str | None:
    text = section.text("old_address")
    try:
        return text and str(ipaddress.ip_address(text))
    except ValueError:
        raise section.error("old_address", "expected an IP address, with no port") from None


def _has_ip_address(url: str) -> bool:
    try:
        return bool(ipaddress.ip_address(urlsplit(url).hostname or ""))
    except ValueError:
        return False


def _read_url(section: Section, key: str) -> str | None:
    if not (text := section.text(key)):
        return None
    if not locations.is_server_url(text):
        raise section.error(
            key,
            "expected http://HOST[:PORT] or https://HOST[:PORT]; leave out any path or user, "
            "since each call keeps its own, and write gRPC's address in this form too",
        )
    return text.lower().removesuffix("/")
