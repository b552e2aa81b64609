"""What the workers are told: their settings and their certificates, kept up with the user's files."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from gateway.server import listener
from gateway.server.settings import WorkerSettings
from model_repository_tools.sources.service import ServiceConfig
from tritongate.commands import console
from tritongate.supervisor.gateway import certificates
from tritongate.supervisor.gateway.tokens import Tokens
from tritongate.supervisor.process.changes import Changes, stamp
from tritongate_core.errors import UserError

_QUIET_SECONDS = 0.5


class Access:
    """Checks the files and saves into the private folder when it is made, and again on `tend`."""

    def __init__(
        self, arguments: argparse.Namespace, tritons: Sequence[str], services: Sequence[ServiceConfig], folder: Path
    ) -> None:
        self._folder = folder
        self._tokens = Tokens(arguments.token, services, arguments.token_file)
        self._pem_files = [file for file in (arguments.tls_cert, arguments.tls_key, arguments.tls_client_ca) if file]
        self.tls = bool(self._pem_files)
        self.settings = _settings(arguments, tritons, folder)
        self._watched = {
            "tokens": (Changes(lambda: stamp(*self._tokens.files), _QUIET_SECONDS), self._save_tokens),
            "certificates": (Changes(lambda: stamp(*map(Path, self._pem_files)), _QUIET_SECONDS), self._save_tls),
        }
        self._save_tokens()
        self._save_tls()

    def tend(self) -> None:
        for what, (changes, save) in self._watched.items():
            if changes.settled():
                try:
                    save()
                except (UserError, OSError) as error:
                    console.error(f"{error}. The earlier {what} stay in use")
                else:
                    console.say(f"Read the {what} again")

    def _save_tokens(self) -> None:
        settings = self._tokens.put_in(self.settings)
        settings.save(self._folder)
        self.settings = settings

    def _save_tls(self) -> None:
        if self.tls:
            certificate, key, *authorities = self._pem_files
            chain, key = certificates.read_identity(certificate, key, self._folder)
            listener.save_tls(self._folder, chain, key, "".join(map(certificates.read_authorities, authorities)))


def _settings(arguments: argparse.Namespace, tritons: Sequence[str], folder: Path) -> WorkerSettings:
    def clean_copy(name: str, text: str) -> str:
        (folder / name).write_text(text)
        return str(folder / name)

    authorities = certificate = key = None
    if arguments.triton_ca:
        authorities = clean_copy("triton-ca.pem", certificates.read_authorities(arguments.triton_ca))
    if arguments.triton_cert:
        identity = certificates.read_identity(arguments.triton_cert, arguments.triton_key, folder)
        certificate, key = map(clean_copy, ("triton-cert.pem", "triton-key.pem"), identity)
    return WorkerSettings(
        triton=list(tritons),
        max_body_bytes=arguments.max_body_mb << 20,
        workers=arguments.workers,
        clients_verified=bool(arguments.tls_client_ca),
        triton_tls=arguments.triton_tls,
        triton_ca=authorities,
        triton_cert=certificate,
        triton_key=key,
        max_flight_bytes=arguments.max_flight_mb << 20,
        max_flight_requests=arguments.max_flight_requests,
        access_log=arguments.access_log,
        record=arguments.record,
        record_rate=arguments.record_rate,
        record_max_bytes=arguments.record_max_mb << 20,
    )
