"""A worker's regular look at the move: it takes in what the other workers have seen, and reports where things stand.

The notes are for the user, in `status` and the log. The obstacles are for the supervisor, which lets no service lose
its old server while it has one.
"""

import logging
from collections.abc import Iterator, Mapping

from gateway.cutover.plan import CutoverPlan, Split
from gateway.cutover.traffic import Cutover
from gateway.dispatch.admission import TokenChecker
from gateway.dispatch.catalog import Catalog
from gateway.metrics import declared
from gateway.metrics.counts import Counts, Labels, read_totals
from tritongate_core.errors import nearest_name, quote
from tritongate_core.manifest import Policy

_log = logging.getLogger(__name__)

_Entries = Mapping[str, set[str]]
"""Each service of ours, with the names under which the file lists it."""

_SHARED = (
    declared.CUTOVER_NOTES,
    declared.OLD_ACCESS,
    declared.LAST_ANSWER,
    declared.COMPARED,
    declared.SERVICE_READY,
    declared.CONFIGURED,
)
_ACCESS_REMEDY = "give the gateway its token, or set `open: true` in the cut-over file if anyone may call it"
_GUARDED = f"its old server wants a token, and the gateway has none for it; {_ACCESS_REMEDY}"
_UNKNOWN = f"its old server has not yet answered a call that had no token; {_ACCESS_REMEDY}"
_DIRECT = (
    "EAS clients with a direct connection call this gateway, which passes the old side's share on to `old`. "
    "EAS's shared gateway allows 1,000 calls a second for each service; for more, give a dedicated gateway as `old`"
)


class Review:
    def __init__(self, cutover: Cutover, catalog: Catalog, counts: Counts) -> None:
        self._cutover = cutover
        self._catalog = catalog
        self._counts = counts
        self._logged: set[Labels] = set()

    def report(self, tokens: TokenChecker) -> None:
        counts, plan = self._counts, self._cutover.plan or CutoverPlan(None, {})
        totals = read_totals(counts.folder, _SHARED)
        for metric in (declared.OLD_ACCESS, declared.LAST_ANSWER):
            for labels, cells in totals[metric].items():
                counts.merge(metric, labels, cells)
        self._cutover.comparisons.evidence.of_all_workers = totals[declared.COMPARED]
        served = self._catalog.services
        ours = {
            name: plan.entries_for(name, served[name][0].policy if name in served else Policy())
            for name in {*served, *(str(name) for (name,) in totals[declared.SERVICE_READY])}
        }
        notes = {(text,): 1 for text in self._notes(plan, ours, tokens)}
        self._logged.update(totals[declared.CUTOVER_NOTES])  # Another worker may have been first.
        for (text,) in notes.keys() - self._logged:
            _log.warning("%s", text)
        counts.set(declared.CUTOVER_NOTES, notes)
        counts.set(declared.OBSTACLES, dict.fromkeys(self._obstacles(plan, ours, tokens), 1))
        counts.set(declared.REVIEWED, {(plan.digest if self._catalog.ready else "",): 1})

    def _notes(self, plan: CutoverPlan, ours: _Entries, tokens: TokenChecker) -> Iterator[str]:
        cutover, servers = self._cutover, filter(None, map(plan.server_for, ("", *plan.services)))
        if any(cutover.has_direct_clients or ".pai-eas." in server.url for server in servers):
            yield _DIRECT
        for name in plan.services.keys() - set().union(*ours.values()) if self._catalog.ready else ():
            match = nearest_name(name, ours)
            remedy = f"did you mean {quote(match)}?" if match else "check the name, or add the service"
            yield f"the cut-over file lists {quote(name)}, which is no service of ours; {remedy}"
        for name, split in plan.services.items():
            versions = self._catalog.services.get(name, [])
            earlier = [one for one in versions if one.version == split.old_version]
            if 0 < split.new_percent < 100 and any(one.stateful for one in (*versions[:1], *earlier)):
                yield f"{quote(name)} stays with the old side, because its graph is stateful; move it from 0 to 100"
            if split.old is None:
                if versions and not earlier and name not in self._catalog.starting:
                    yield f"{quote(name)} has no canary while its old_version, {split.old_version}, is not served"
            elif not (split.old.is_open or tokens.has_token(name)):
                is_open = cutover.access.of_service(name, split.old)
                if is_open is False or (is_open is None and name in cutover.access.probed_in_vain):
                    yield f"{quote(name)} stays with the old side, because {_UNKNOWN if is_open is None else _GUARDED}"

    def _obstacles(self, plan: CutoverPlan, ours: _Entries, tokens: TokenChecker) -> Iterator[tuple[str, str, str]]:
        """Each is a service of ours, its name in the file, and the cause."""
        for name, entries in ours.items():
            if plan.old and not entries:
                yield name, "", "it is not listed; list it, and turn its dial to 100"
            elif plan.old and name in self._cutover.passed_on:
                yield (
                    name,
                    "",
                    "it is also called by a name that is not listed, such as its group's; list that name too",
                )
            for listed in entries:
                if cause := self._obstacle(name, listed, plan.services[listed], tokens):
                    yield name, listed, cause

    def _obstacle(self, name: str, listed: str, split: Split, tokens: TokenChecker) -> str | None:
        versions = self._catalog.services.get(name)
        if split.old is None:
            return None
        if split.new_percent < 100:
            return f"it is at {split.new_percent:g}%; turn its dial to 100 first"
        if not versions:
            return "we do not serve it at the moment; the log has the cause"
        is_open = split.old.is_open or tokens.has_token(name) or self._cutover.access.of_service(listed, split.old)
        if is_open is False:
            return _GUARDED
        if closed := tokens.why_closed(name, versions[0].policy, self._catalog.known_names):
            return f"it would then refuse every caller: {closed}"
        if not is_open:
            return _UNKNOWN
        if self._counts.rows[declared.LAST_ANSWER].get((listed,), [0, ""])[1] == "old":
            return "its latest call was answered by the old server; the access log gives each fallback's cause"
        return None
