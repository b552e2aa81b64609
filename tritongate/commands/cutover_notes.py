"""What `serve --cutover` says about the plan in force, at the start and after each edit."""

from collections.abc import Callable, Collection, Iterator

from gateway.cutover.plan import CutoverPlan, OldServer
from gateway.server.settings import WorkerSettings
from tritongate.commands import console
from tritongate_core.errors import nearest_name, quote


class CutoverNotes:
    """Says each thing once, for as long as it stays true."""

    def __init__(self, read_names: Callable[[], Collection[str] | None]) -> None:
        """`read_names` gives the names that we answer to, or None while those are not known."""
        self._read_names = read_names
        self._checked: WorkerSettings | None = None
        self._destination = ""
        self._warnings: list[str] = []

    def show(self, settings: WorkerSettings) -> None:
        if not (plan := settings.cutover) or settings is self._checked:
            return
        if (ours := self._read_names()) is not None:
            self._checked = settings
        destination = _destination(plan.old)
        if destination != self._destination:
            console.say(f"Calls that the cut-over file does not list {destination}")
        warnings = [] if ours is None else list(_unknown_names(plan, ours))
        if plan.old and settings.tokens:
            warnings.append(
                f"calls to services that are neither ours nor listed go to {plan.old.url}, which alone checks their "
                "tokens; list a service to have its token checked here"
            )
        for warning in warnings:
            if warning not in self._warnings:
                console.warn(warning)
        self._destination, self._warnings = destination, warnings


def _destination(old: OldServer | None) -> str:
    if old is None:
        return "are answered here, since the file has no `old` for them"
    return f"go to {old.url}" if old.grpc_url == old.url else f"go to {old.url}, or to {old.grpc_url} if they are gRPC"


def _unknown_names(plan: CutoverPlan, ours: Collection[str]) -> Iterator[str]:
    for name in plan.services:
        if name not in ours and name.rpartition(".")[2] not in ours:  # On EAS, `<group>.<service>` calls the service.
            match = nearest_name(name, ours)
            remedy = f"did you mean {quote(match)}?" if match else "check the name, or add the service"
            yield f"the cut-over file lists {quote(name)}, which is no service of ours; {remedy}"
