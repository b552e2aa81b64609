"""Finds out whether an old server lets a caller in without a token, for the services that have no token of ours.

We must never answer a caller whom the old server would refuse, and cannot check its tokens. So such a service's calls
stay with the old server until it has answered a call that carried no credential. That is learned for each route by
itself, since a proxy may guard predictions and leave status open, or guard REST and not gRPC. A refusal undoes it.

Where callers send no credentials, their own calls show it. Otherwise we probe: a copy of a call that the dial gives to
us is sent without its credentials. A call that must not run twice is replaced by an empty one, and the old server
shows that it is open by finding fault with that request, and not with its caller.
"""

import asyncio
import contextlib
import functools
import hashlib
import time

from gateway.cutover.old_server import Relay, is_anonymous
from gateway.cutover.plan import OldServer
from gateway.dispatch.context import LARGE_BYTES
from gateway.metrics.counts import Counts, Labels
from gateway.metrics.declared import OLD_ACCESS
from gateway.protocols.call import Call
from gateway.protocols.exchange import Reply
from tritongate_core.compare.answers import CallFailure, FailureKind
from tritongate_core.errors import CallError
from tritongate_core.manifest import Policy

_REFUSALS = (401, 403, 407)
_PROBE_WAIT_SECONDS = 1  # A caller waits this long for the probe, and then has the old server's answer.
_PAUSE_SECONDS, _PAUSE_IF_REFUSED_SECONDS = 1, 60
_MAX_ROUTES = 256  # For each service, since callers can make up paths.


class OldAccess:
    """OLD_ACCESS has a row for each route: when it was last seen, whether it is open, and whether it runs a model."""

    def __init__(self, relay: Relay, counts: Counts) -> None:
        self._relay = relay
        self._counts = counts
        self._seen = counts.rows[OLD_ACCESS]
        self._probes: dict[Labels, asyncio.Task[None]] = {}
        self.probed_in_vain: dict[str, float] = {}
        """By listed service: when a probe last failed to show an open route."""

    async def admits(self, call: Call, server: OldServer) -> bool:
        """Whether we know that the old server would not refuse this caller."""
        if call.has_token or server.is_open or self._is_open(route := _route(call, server)):
            return True
        if route not in self._probes and call.exchange.context.is_bound and self._may_probe(route):
            self._probes[route] = asyncio.create_task(self._probe(call, server, route))
        if probe := self._probes.get(route):
            await asyncio.wait([probe], timeout=min(_PROBE_WAIT_SECONDS, call.exchange.context.client_timeout / 4))
        return self._is_open(route)

    def note_reply(self, call: Call, server: OldServer, reply: Reply) -> None:
        if not (call.listed and call.ref and call.action) or call.has_token or server.is_open:
            return
        route = _route(call, server)
        if reply.outcome in _REFUSALS:
            self._note(route, call, is_open=False)
        elif not self._is_open(route) and is_anonymous(call.exchange) and _is_answer(call, reply):
            self._note(route, call, is_open=True)

    def of_service(self, listed: str, server: OldServer) -> bool | None:
        """False if any of its routes is guarded, True if a model was run without a token, and otherwise None."""
        seen = [cells[1:] for labels, cells in self._seen.items() if labels[:2] == (listed, _name_of(server))]
        return False if not all(is_open for is_open, _ in seen) else [True, True] in seen or None

    def _is_open(self, route: Labels) -> bool:
        return route in self._seen and self._seen[route][1]

    def _may_probe(self, route: Labels) -> bool:
        """After a probe that showed nothing, the service pauses, so that callers cannot make us double the old load."""
        refused_at = self._seen[route][0] if route in self._seen else 0
        now = time.time()
        is_due = (
            now - refused_at > _PAUSE_IF_REFUSED_SECONDS
            and now - self.probed_in_vain.get(str(route[0]), 0) > _PAUSE_SECONDS
        )
        return is_due and self._has_room(route)

    def _has_room(self, route: Labels) -> bool:
        return route in self._seen or sum(labels[0] == route[0] for labels in self._seen) < _MAX_ROUTES

    def _note(self, route: Labels, call: Call, *, is_open: bool) -> None:
        if self._has_room(route):
            self._counts.merge(OLD_ACCESS, route, [time.time(), is_open, call.runs_model])

    async def _probe(self, call: Call, server: OldServer, route: Labels) -> None:
        is_real = call.is_repeatable
        body = call.exchange.kept_body if is_real else call.protocol.empty_request(call)
        try:
            with contextlib.suppress(CallError):
                reply = await self._relay.ask(server, call, for_caller=False, anonymous=body)
                is_open = _is_answer(call, reply) if is_real else reply.outcome in (200, 400)
                if is_open or reply.outcome in _REFUSALS:
                    self._note(route, call, is_open=is_open)
        finally:
            del self._probes[route]
            if not self._is_open(route):
                self.probed_in_vain[call.listed] = time.time()


def _name_of(server: OldServer) -> str:
    return f"{server.url} {server.grpc_url} {server.address}"


def _route(call: Call, server: OldServer) -> Labels:
    scope = call.exchange.scope
    route = _digest(scope["method"], scope["raw_path"], call.protocol.name, call.action, call.runs_model)
    return call.listed, _name_of(server), route


@functools.lru_cache(maxsize=64)
def _digest(*parts: object) -> str:
    return hashlib.blake2s(ascii(parts).encode(), digest_size=16).hexdigest()


def _is_answer(call: Call, reply: Reply) -> bool:
    """Some proxies refuse a caller with the status 200, and an error in JSON or a page in HTML."""
    if reply.outcome != 200 or reply.rest or len(reply.body) > LARGE_BYTES:
        return reply.outcome == 200
    if not call.runs_model:
        return not reply.body.lstrip().startswith(b"<")
    context = call.exchange.context
    policy = context.service.policy if context.is_bound else Policy()
    parts = call.protocol.reply_reader(call, policy, 2 * LARGE_BYTES)(reply.as_raw()).parts
    failures = [part.kind for part in parts if isinstance(part, CallFailure)]
    is_unknown_format = failures == [FailureKind.NO_ANSWER] and not reply.body.lstrip().startswith((b"{", b"<"))
    return len(failures) < len(parts) or is_unknown_format
