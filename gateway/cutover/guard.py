"""Checks a listed service's token before either side is called, whether or not our side has the service loaded."""

import contextlib
from collections.abc import Collection, Sequence

from gateway.cutover.calls import Call
from gateway.dispatch.admission import TokenProof
from gateway.dispatch.dispatcher import Dispatcher
from gateway.protocols.eas_routes import EasRoutes
from tritongate_core.errors import CallError, UnauthenticatedError


class TokenGuard:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._eas_routes = EasRoutes(dispatcher)

    def check(self, call: Call, listed: Collection[str]) -> None:
        """Raises UnauthenticatedError. A call whose service is in doubt needs the token of each that it may reach."""
        reached = [name for name in (listed if call.names is None else call.names) if name in listed]
        if not call.is_served:
            for name in reached:
                self._dispatcher.check_token(name, call.proof)
        elif reached:
            self._check_any(self._members(call, reached[0]), call.proof)

    def _check_any(self, names: Sequence[str], proof: TokenProof) -> None:
        """The token of any one of these services will do."""
        for name in names[:-1]:
            with contextlib.suppress(UnauthenticatedError):
                self._dispatcher.check_token(name, proof)
                return
        self._dispatcher.check_token(names[-1], proof)

    def _members(self, call: Call, listed: str) -> list[str]:
        """The services whose tokens open the call. On EAS, a name may be a group's."""
        catalog, tokens = self._dispatcher.catalog, self._dispatcher.tokens
        name = next((one for one in call.names or () if one in catalog.services or tokens.has_own(one)), listed)
        if not call.is_on_eas:
            return [name]
        with contextlib.suppress(CallError):
            return list(self._eas_routes.find(name))
        # A service that is still starting has not said which group it is in.
        return [name] if tokens.has_own(name) else [name, *catalog.starting]
