"""Writes the workers' settings and certificates to the private folder, and again when the user's files change."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gateway.metrics.counts import read_values
from gateway.metrics.declared import SETTINGS_HELD
from gateway.server import listener
from gateway.server.settings import WorkerSettings
from model_repository_tools.sources.service import ServiceConfig
from tritongate.supervisor.gateway import certificates
from tritongate.supervisor.gateway.cutover_file import CutoverFile
from tritongate.supervisor.gateway.finishing import PlanInForce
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
    """Creating one validates the user's files, and writes the first config. Any thread may use it."""

    def __init__(
        self,
        settings: WorkerSettings,
        tokens: TokenSources,
        tls: TlsFiles | None,
        folder: Path,
        cutover: CutoverFile | None = None,
    ) -> None:
        self.tls_folder = folder if tls else None
        self._tokens = tokens
        self._tls = tls
        self._folder = folder
        self._lock = threading.Lock()
        pem_files = [Path(file) for file in dataclasses.astuple(tls) if file] if tls else []
        self._watched = {
            "tokens": (ChangeDetector(lambda: snapshot(*tokens.files), _QUIET_SECONDS), self._read_tokens),
            "certificates": (ChangeDetector(lambda: snapshot(*pem_files), _QUIET_SECONDS), self._save_tls),
        }
        self._errors: dict[str, str] = {}
        """What has failed, and is tried again until it succeeds."""
        if cutover:
            in_force = PlanInForce(cutover, folder)
            settings = dataclasses.replace(settings, cutover=in_force.plan)
            changes = ChangeDetector(lambda: snapshot(*cutover.files), _QUIET_SECONDS)
            self._watched["cut-over settings"] = changes, lambda: self._read_cutover(in_force)
            if in_force.is_behind:
                self._errors["cut-over settings"] = ""
        self.settings = self._saved = tokens.apply(_copy_triton_certificates(settings, folder))
        self.settings.save(folder)
        self._save_tls()

    def is_protected(self, service: str) -> bool:
        """Whether the service refuses a caller who has neither a token nor a client certificate."""
        settings = self.settings
        return settings.token_checker().has_token(service) or bool(self._tokens.why_closed(settings, service))

    def has_token_for(self, service: ServiceConfig) -> bool:
        return self.settings.clients_verified or self._tokens.has_token_for(service)

    def set_services(
        self, services: Sequence[ServiceConfig], given: Sequence[str] | None = None, release_checked: Sequence[str] = ()
    ) -> None:
        """`given` are the new values of the `token` option, if it was read again."""
        with self._lock:
            self._tokens.services = {service.name: service for service in services}
            self._tokens.given = self._tokens.given if given is None else given
            starting = [name for name in self.settings.starting if name in self._tokens.services]
            self._change(self._tokens.apply(self.settings), starting=starting, release_checked=list(release_checked))

    def mark_started(self, service: str) -> None:
        with self._lock:
            if service in self.settings.starting:
                self._change(self.settings, starting=[name for name in self.settings.starting if name != service])

    def publish(self) -> int:
        """Have every worker read these settings, and Triton's index. Returns the generation for `workers_hold`."""
        with self._lock:
            self._change(self.settings, generation=self.settings.generation + 1)
            return self.settings.generation

    def workers_hold(self, generation: int) -> bool:
        return read_values(self._folder, SETTINGS_HELD).get((), -1) >= generation

    def reload_if_changed(self) -> None:
        with self._lock:
            for what, (changes, read) in self._watched.items():
                if changes.poll():
                    self._errors[what] = ""
                # A file that is being written again must settle first.
                if what in self._errors and not changes.changed_again() and self._attempt(what, read):
                    _log.info("Read the %s again", what)
            self._save_settings()

    def _attempt(self, what: str, action: Callable[[], None]) -> bool:
        try:
            action()
        except (UserError, OSError) as error:
            cause = str(error)
            if isinstance(error, OSError):
                cause = f"cannot write to {self._folder} ({error.strerror}); free some space there"
            if cause != self._errors.get(what):
                _log.error("%s%s The earlier %s stay in use", cause, "" if cause.endswith("?") else ".", what)
            self._errors[what] = cause
            return False
        self._errors.pop(what, None)
        return True

    def _read_tokens(self) -> None:
        self._tokens.read_files()
        self.settings = self._tokens.apply(self.settings)

    def _read_cutover(self, in_force: PlanInForce) -> None:
        self.settings = dataclasses.replace(self.settings, cutover=in_force.update())

    def _change(self, settings: WorkerSettings, **changes: Any) -> None:
        self.settings = dataclasses.replace(settings, **changes)
        self._save_settings()

    def _save_settings(self) -> None:
        what = "tokens and settings"
        retry = what in self._errors
        if self.settings != self._saved and self._attempt(what, lambda: self.settings.save(self._folder)):
            self._saved = self.settings
            if retry:
                _log.info("Saved the %s", what)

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
