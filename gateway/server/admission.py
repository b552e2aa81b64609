"""Admits a call, once, whichever side will answer it: finds its service, checks its token, and charges it."""

import contextlib
import random
from collections.abc import Iterable
from functools import partial

from gateway.cutover.plan import CutoverPlan
from gateway.dispatch.admission import TokenChecker
from gateway.dispatch.budget import UNNAMED
from gateway.dispatch.catalog import Catalog
from gateway.dispatch.context import RequestContext
from gateway.dispatch.services import ServiceRef
from gateway.protocols import eas_routes, mindspore
from gateway.protocols.call import Call, Weights
from gateway.protocols.eas_auth import EasCredential
from tritongate_core.errors import CallError, UnauthenticatedError
from tritongate_core.manifest import Policy

# Callers can make up any number of names, so only the services that we know have shares of the budget to themselves.
_OTHER_ROUTES, _OWN_ROUTES = "other routes", "the gateway's routes"
_NOT_SERVED_HERE = (400, 404, 405, 501, 503)
"""The statuses which say that we lack the route, the service or the version. An old server may have it."""


class Admission:
    def __init__(self, catalog: Catalog, tokens: TokenChecker) -> None:
        self._catalog = catalog
        self.tokens = tokens

    async def admit(self, call: Call, plan: CutoverPlan | None) -> None:
        """Raise if no side may answer. If only our models cannot, the cause is left in `call.refusal`."""
        exchange, context = call.exchange, call.exchange.context
        if is_named_in_body := exchange.scope["path"] in call.protocol.paths_named_in_body:
            if plan is None:  # Refuse what we can before the body is buffered.
                self.tokens.precheck(exchange.headers.get(b"authorization", b""), self._catalog.services)
            context.take_slot(UNNAMED)
        try:
            if is_named_in_body:
                await call.protocol.identify_by_body(call)
            else:
                call.protocol.identify(call)
            if plan:
                _find_in_plan(call, plan)
            if call.ref:
                self._bind(call, call.ref, context)
        except CallError as error:
            if plan is None or error.status not in _NOT_SERVED_HERE:
                raise
            call.refusal = error.with_traceback(None)
            if call.names is None and not is_named_in_body:
                call.names = exchange.words
            _find_in_plan(call, plan)
            self._guard_unserved(call, plan)
        if plan and call.has_old_server and not call.stays_here:
            self._guard_old_server(call, plan)
        share = context.service.name if context.is_bound else _OWN_ROUTES if call.stays_here else _OTHER_ROUTES
        if is_named_in_body:
            context.name_service(call.listed or share)
        else:
            context.take_slot(call.listed or share)

    def _bind(self, call: Call, called: ServiceRef, context: RequestContext) -> None:
        members, ref = call.protocol.members(call, called), called
        if is_group := len(members) > 1:
            context.choose_again = partial(self._bind, call, called)
        if is_group or called.name not in members:
            ref = called._replace(name=self._choose(call, members))
        try:
            context.bind(ref, self._catalog.find(ref))
        finally:
            self._check_token(call, ref.name)  # Also if the version is missing, so that a 404 reveals no versions.

    def _choose(self, call: Call, members: Weights) -> str:
        """A call to a group goes to one of those members whose token the caller holds."""
        while len(members) > 1:
            (chosen,) = random.choices(list(members), list(members.values()))
            with contextlib.suppress(UnauthenticatedError):
                self._check_token(call, chosen)
                return chosen
            members = {name: weight for name, weight in members.items() if name != chosen}
        (name,) = members
        return name

    def _guard_unserved(self, call: Call, plan: CutoverPlan) -> None:
        """An old server may answer what we cannot, and our tokens must guard that way to a service too."""
        catalog, tokens = self._catalog, self.tokens
        ours = {*catalog.services, *catalog.starting, *plan.services}
        names = [name for name in (ours if call.names is None else call.names) if name in ours or tokens.has_own(name)]
        if call.ref is None:  # The service is in doubt, so the call needs the token of each one that it may reach.
            self._check_every_token(call, names)
        elif names and not call.has_token:
            name = next((one for one in names if one in catalog.services or tokens.has_own(one)), names[0])
            # An EAS name may be a group's, and a service that is still starting has not said which group it is in.
            members = [name, *catalog.starting] if call.signature and not tokens.has_own(name) else [name]
            self._check_token(call, self._choose(call, dict.fromkeys(members, 1)))

    def _guard_old_server(self, call: Call, plan: CutoverPlan) -> None:
        path, server = call.exchange.scope["path"], plan.server_for(call.listed)
        if eas_routes.PREDICT in path and mindspore.ROUTE in path:  # MindSpore Serving finds its route anywhere.
            self._check_every_token(call, filter(self.tokens.has_own, call.exchange.words))
        if server and server.certificate and not (server.is_open or call.has_token):
            call.signature = call.signature or EasCredential(call.exchange.scope, call.exchange.headers)
            self._check_token(call, "")  # The tokens for every service, if there are any.
            if not call.has_token:
                raise UnauthenticatedError(
                    "the old server trusts this gateway's certificate, so the gateway must check the caller; give it "
                    "a token for the service or --tls-client-ca, or set `open: true` in the cut-over file"
                )

    def _check_every_token(self, call: Call, names: Iterable[str]) -> None:
        """Passing shows nothing about the service that the old server will take the call to mean."""
        call.signature = call.signature or EasCredential(call.exchange.scope, call.exchange.headers)
        for name in names:
            self._check_token(call, name)
        call.has_token = False

    def _check_token(self, call: Call, name: str) -> None:
        """The service need not be served at the moment.

        If we have no token for it and it has an old server, that server decides: see cutover/old_access.py.
        """
        versions, known = self._catalog.services.get(name), self._catalog.known_names
        policy = versions[0].policy if versions else Policy()
        proof = call.signature.proves if call.signature else call.exchange.has_token
        call.has_token = self.tokens.check(name, proof, policy, known, old_server_is_open=call.has_old_server)


def _find_in_plan(call: Call, plan: CutoverPlan) -> None:
    call.listed = next((name for name in call.names or () if name in plan.services), "")
    call.has_old_server = plan.server_for(call.listed) is not None
