"""What the comparisons have shown about each listed service.

A result is evidence about the build of ours that gave the answer, and about no other. So every count has that build
as a label, and a worker drops its counts when the service's newest build changes.
"""

import logging
import math
import time
from collections import defaultdict
from typing import Any

from gateway.cutover.plan import CutoverPlan
from gateway.dispatch.catalog import Catalog
from gateway.dispatch.services import Service
from gateway.metrics import declared
from gateway.metrics.counts import Counts, Rows
from tritongate_core.compare.verdict import History, Judgement, Verdict
from tritongate_core.errors import quote, shorten

_log = logging.getLogger(__name__)

_BY_BUILD = (declared.COMPARED, declared.DROPPED, declared.DIFFERENCE, declared.DIFFERENCE_SIZES, declared.REASONS)
_MAX_REASONS = 20  # For each service, since a reason may quote a caller.
_MAX_TEXT = 200


class Evidence:
    def __init__(self, catalog: Catalog, counts: Counts) -> None:
        self._catalog = catalog
        self._counts = counts
        self._builds: dict[str, tuple[str, float]] = {}
        """By listed name: the build that answers the calls which name no version, and since when."""
        self.of_all_workers: Rows = {}
        """The rows of COMPARED, as they were last read."""
        self.histories: defaultdict[tuple[str, str, str], History] = defaultdict(dict)
        """What the outputs have held, by listed name, build and action. The default tolerance depends on it."""

    def follow(self, plan: CutoverPlan) -> None:
        """Start again for each service that has a new build."""
        counts = self._counts
        newest = defaultdict(list)
        for name, (service, *_) in sorted(self._catalog.services.items()):
            for listed in plan.entries_for(name, service.policy):
                newest[listed].append(service.build)
        for listed in plan.services:
            build = "+".join(newest[listed])
            # A service that is away for a while keeps what it has earned.
            if listed not in self._builds or build not in ("", self._builds[listed][0]):
                self._start_again(listed, build)
        counts.set(declared.COMPARED_BUILD, {(name, build): since for name, (build, since) in self._builds.items()})

    def _start_again(self, listed: str, build: str) -> None:
        self._builds[listed] = build, time.time()
        # A worker that replaces another takes over its counts before it has seen any build.
        tables: list[dict[Any, Any]] = [self.histories, *(self._counts.rows[metric] for metric in _BY_BUILD)]
        for rows in tables if build else ():
            for labels in [labels for labels in rows if labels[0] == listed and labels[1] != build]:
                del rows[labels]
        self._counts.start(declared.DROPPED, (listed, build))
        for result in declared.COMPARISON_RESULTS:
            self._counts.start(declared.COMPARED, (listed, build, result))

    def build_of(self, listed: str, service: Service | None) -> str:
        """The label for a result that this version of ours has earned."""
        newest = self._builds.get(listed, ("", 0))[0]
        return newest if service is None or service.build in newest.split("+") else service.build

    def count(self, listed: str, service: Service | None, judgement: Judgement) -> None:
        counts, result = self._counts, judgement.verdict.name.lower()
        labels = listed, self.build_of(listed, service)
        counts.increase(declared.COMPARED, (*labels, result))
        size = 0.0
        if difference := judgement.difference:
            size = math.inf if math.isnan(difference.size) else float(difference.size)
            counts.merge(declared.DIFFERENCE, labels, [bool(difference.problem), size, judgement.output[:_MAX_TEXT]])
        if size < math.inf and (difference or judgement.verdict is Verdict.EQUAL):
            counts.observe(declared.DIFFERENCE_SIZES, labels, size)
        if judgement.verdict is Verdict.EQUAL:
            return
        reasons, row = counts.rows[declared.REASONS], (*labels, result, shorten(judgement.reason, _MAX_TEXT))
        if row not in reasons:
            if sum(other[0] == listed for other in reasons) >= _MAX_REASONS:
                return
            _log.warning("A comparison for %s is %s: %s", quote(listed), result, row[-1])
        counts.increase(declared.REASONS, row)

    def has_only_agreed(self, listed: str, service: Service) -> bool:
        """Whether this build has had equal comparisons, and no different one, on any worker."""

        def has_had(result: str) -> bool:
            labels = listed, self.build_of(listed, service), result
            return any(rows.get(labels, [0])[0] for rows in (self._counts.rows[declared.COMPARED], self.of_all_workers))

        return has_had("equal") and not has_had("different")
