"""Writes the workers' settings and certificates to the private folder, and again when the user's files change."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gateway.metrics.counts import read_totals
from gateway.metrics.declared import SETTINGS_HELD
from gateway.server import listener
from gateway.server.settings import WorkerSettings
from model_repository_tools.sources.service import ServiceConfig
from tritongate.supervisor.gateway import certificates
from tritongate.supervisor.gateway.cutover_file import CutoverFile
from tritongate.supervisor.gateway.finishing import PlanInForce
from tritongate.supervisor.gateway.tokens import TokenSources
from tritongate.supervisor.process import children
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
        self.folder = folder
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
        self.settings = self._saved = self._with_services(settings)
        self.settings.save(folder)
        self._save_tls()

    @property
    def services(self) -> Mapping[str, ServiceConfig]:
        return self._tokens.services

    def is_protected(self, service: str) -> bool:
        """Whether the service refuses a caller who has neither a token nor a client certificate."""
        settings = self.settings
        return settings.token_checker().has_token(service) or bool(self._tokens.why_closed(settings, service))

    def has_token_for(self, service: str) -> bool:
        return self.settings.clients_verified or self._tokens.has_token_for(service)

    @contextlib.contextmanager
    def guarding(self, services: Sequence[ServiceConfig], given: Sequence[str]) -> Iterator[None]:
        """Wraps the builds of an edit. Tokens change before them, since one that is revoked must not wait for any.

        Only if they succeed is a service opened. On exit every worker holds the tokens, so the new models may answer.
        """
        known, edited = dict(self.services), {service.name: service for service in services}
        closing = {name: one for name, one in edited.items() if not (one.declared_open and name in known)}
        self.set_services((known | closing).values(), given)
        yield
        self.set_services((known | edited).values(), given)
        generation = self.publish()
        children.wait_until(lambda: self.workers_hold(generation))

    def keep_services(self, is_needed: Callable[[str], bool]) -> None:
        """A service that an edit has removed keeps its tokens for as long as Triton has it."""
        if not all(map(is_needed, self.services)):
            self.set_services([one for one in self.services.values() if is_needed(one.name)], self._tokens.given)

    def set_services(self, services: Iterable[ServiceConfig], given: Sequence[str]) -> None:
        """`given` are the values of the `token` option."""
        with self._lock:
            self._tokens.services, self._tokens.given = {service.name: service for service in services}, given
            self._change(self._with_services(self.settings))

    def _with_services(self, settings: WorkerSettings) -> WorkerSettings:
        starting = [name for name in settings.starting if name in self.services]
        checked = [name for name, one in self.services.items() if one.release_check and settings.token_names_checked]
        return dataclasses.replace(self._tokens.apply(settings), starting=starting, release_checked=checked)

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
        return read_totals(self.folder, [SETTINGS_HELD])[SETTINGS_HELD].get((), [-1]) >= [generation]

    def keep_reloading(self, stop: threading.Event) -> None:
        while not stop.wait(children.CHECK_SECONDS):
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
                cause = f"cannot write to {self.folder} ({error.strerror}); free some space there"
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
        if self.settings != self._saved and self._attempt(what, lambda: self.settings.save(self.folder)):
            self._saved = self.settings
            if retry:
                _log.info("Saved the %s", what)

    def _save_tls(self) -> None:
        if tls := self._tls:
            chain, key = certificates.read_identity(tls.certificate, tls.key, self.folder)
            client_ca = certificates.read_certificates(tls.client_ca) if tls.client_ca else ""
            listener.save_tls(self.folder, chain, key, client_ca)
