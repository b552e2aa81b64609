"""Keeps an edit of the cut-over file from taking the old server away from a service whose move is not proven.

The workers say what stands in the way (gateway/cutover/review.py). A refused edit is tried again at every poll, so it
takes effect once nothing does. The file in force is kept as a copy, from which the next start goes on, or restarting
would apply the refused edit.
"""

import logging
from pathlib import Path

from gateway.cutover.plan import CutoverPlan, OldServer
from gateway.metrics import declared
from gateway.metrics.counts import Counts, read_totals
from tritongate.supervisor.gateway.cutover_file import CutoverFile
from tritongate.supervisor.gateway.kept_file import KeptFile
from tritongate_core.errors import UserError, quote

_log = logging.getLogger(__name__)
_MAX_NAMED = 5


class PlanInForce:
    def __init__(self, file: CutoverFile, folder: Path) -> None:
        """`folder` is the private one that the workers share. Raises UserError."""
        self._file = file
        self._path = path = file.path
        self._counts = Counts(folder, "cutover")
        self._refused: CutoverPlan | None = None
        self._copy = KeptFile(path, "in-force")
        self.plan = edited = file.read()
        copy = self._copy.find()
        if copy and not all(map(edited.server_for, ("", *edited.services))):
            try:
                self.plan = CutoverFile(path).read(copy)
            except UserError as error:
                raise UserError(
                    f"{error}. That is the cut-over file as it was last in force; mend or delete it"
                ) from None
        self.is_behind = _drops_an_old_server(self.plan, edited)
        """Whether the start went on from the copy, so that the file has yet to be put in force."""
        if self.is_behind:
            _log.warning("The move goes on as %s says, until it is shown that %s may end it", copy, path)
        else:
            self.plan = edited
            self._keep_copy()
        _show_destination(self.plan.old)

    def update(self) -> CutoverPlan:
        """Read the file again, and put it in force. Raises UserError."""
        edited = self._file.read()
        if _drops_an_old_server(self.plan, edited):
            self._require_proof(edited)
        if edited.old != self.plan.old:
            _show_destination(edited.old)
        self.plan, self._refused = edited, None
        self._counts.set(declared.CUTOVER_NOTES, {})
        self._keep_copy()
        return edited

    def _require_proof(self, edited: CutoverPlan) -> None:
        totals = read_totals(self._counts.folder, [declared.OBSTACLES, declared.REVIEWED])
        if list(totals[declared.REVIEWED]) != [(self.plan.digest,)]:
            raise UserError(f"{self._path} takes an old server away, which has to wait until our side is ready")
        obstacles = sorted(tuple(map(str, labels)) for labels in totals[declared.OBSTACLES])
        causes = {name: cause for name, listed, cause in obstacles if not edited.server_for(listed or name)}
        if not causes:
            return
        if edited != self._refused:
            self._refused = edited
            for name in causes:
                self._counts.count(declared.FAILED_UPDATES, name)
        texts = [f"the move of {quote(name)} cannot finish, because {cause}" for name, cause in causes.items()]
        self._counts.set(declared.CUTOVER_NOTES, {(text,): 1 for text in texts})
        more = f". The same goes for {len(texts) - _MAX_NAMED} more" if len(texts) > _MAX_NAMED else ""
        raise UserError(f"{self._path}: {'. Also, '.join(texts[:_MAX_NAMED])}{more}")

    def _keep_copy(self) -> None:
        uses_old_server = any(map(self.plan.server_for, ("", *self.plan.services)))
        self._copy.replace(self._file.content if uses_old_server else None)


def _show_destination(old: OldServer | None) -> None:
    where = f"go to {old.url}" if old else "are answered here, since the file has no `old` for them"
    grpc = f", or to {old.grpc_url} if they are gRPC" if old and old.grpc_url != old.url else ""
    _log.info("Calls that the cut-over file does not list %s%s", where, grpc)


def _drops_an_old_server(before: CutoverPlan, after: CutoverPlan) -> bool:
    return any(
        before.server_for(name) and not after.server_for(name) for name in ("", *before.services, *after.services)
    )
