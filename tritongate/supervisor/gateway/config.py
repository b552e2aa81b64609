"""Writes the workers' settings and certificates to the private folder, and again when the user's files change."""

import dataclasses
import logging
from pathlib import Path

from gateway.server import listener
from gateway.server.settings import WorkerSettings
from tritongate.supervisor.gateway import certificates
from tritongate.supervisor.gateway.tokens import TokenSources
from tritongate.supervisor.process.file_changes import ChangeDetector, snapshot
from tritongate_core.errors import UserError

_log = logging.getLogger(__name__)
_QUIET_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class TlsFiles:
    certificate: str
    key: str
    client_ca: str | None


class WorkerConfig:
    """Creating one validates the user's files, and writes the first config."""

    def __init__(self, settings: WorkerSettings, tokens: TokenSources, tls: TlsFiles | None, folder: Path) -> None:
        self.settings = _copy_triton_certificates(settings, folder)
        self.tls_folder = folder if tls else None
        self._tokens = tokens
        self._tls = tls
        self._folder = folder
        pem_files = [Path(file) for file in dataclasses.astuple(tls) if file] if tls else []
        self._watched = {
            "tokens": (ChangeDetector(lambda: snapshot(*tokens.files), _QUIET_SECONDS), self._save_tokens),
            "certificates": (ChangeDetector(lambda: snapshot(*pem_files), _QUIET_SECONDS), self._save_tls),
        }
        self._save_tokens()
        self._save_tls()

    def is_protected(self, service: str) -> bool:
        """Whether the service has a token, or its callers must present a client certificate."""
        return bool(self.settings.clients_verified or self.settings.tokens or service in self.settings.service_tokens)

    def reload_if_changed(self) -> None:
        for what, (changes, save) in self._watched.items():
            if changes.poll():
                try:
                    save()
                except (UserError, OSError) as error:
                    _log.error("%s. The earlier %s stay in use", error, what)
                else:
                    _log.info("Read the %s again", what)

    def _save_tokens(self) -> None:
        settings = self._tokens.apply(self.settings)
        settings.save(self._folder)
        self.settings = settings

    def _save_tls(self) -> None:
        if tls := self._tls:
            chain, key = certificates.read_identity(tls.certificate, tls.key, self._folder)
            client_ca = certificates.read_certificates(tls.client_ca) if tls.client_ca else ""
            listener.save_tls(self._folder, chain, key, client_ca)


def _copy_triton_certificates(settings: WorkerSettings, folder: Path) -> WorkerSettings:
    """Point the settings to validated, normalised copies of the PEM files for calling Triton."""

    def save(name: str, text: str) -> str:
        (folder / name).write_text(text)
        return str(folder / name)

    ca = certificate = key = None
    if settings.triton_ca:
        ca = save("triton-ca.pem", certificates.read_certificates(settings.triton_ca))
    if settings.triton_cert and settings.triton_key:
        identity = certificates.read_identity(settings.triton_cert, settings.triton_key, folder)
        certificate, key = map(save, ("triton-cert.pem", "triton-key.pem"), identity)
    return dataclasses.replace(settings, triton_ca=ca, triton_cert=certificate, triton_key=key)
