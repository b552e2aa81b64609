"""Who may call a service, and how often: tokens and rate limits."""

import hmac
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gateway.dispatch.services import Service
from gateway.dispatch.shared_times import SharedTimes, make_key
from tritongate_core.errors import RateLimitError, UnauthenticatedError, nearest_name, quote
from tritongate_core.manifest import Policy

TokenProof = Callable[[bytes], bool]
"""Says, in constant time, whether the request proves that its caller holds the given token."""

_SECOND_NS = 10**9


def matches_token(authorization: bytes, token: bytes) -> bool:
    return hmac.compare_digest(authorization, token) or hmac.compare_digest(authorization, b"Bearer " + token)


@dataclass(frozen=True)
class TokenDoubts:
    """What the supervisor knows that may close a service without a token. Workers finish the judgement, because in
    front of a separate Triton only they know the services' names."""

    on_loopback: bool = True
    unmatched_names: list[str] = field(default_factory=list, repr=False)
    """The names before a colon, in NAME: TOKEN, that are no service of the settings. They are case-folded."""
    bare_lines: list[str] = field(default_factory=list, repr=False)
    """The tokens that stand alone on a line, where a service's name may have been written as a heading."""
    fleet: list[str] | None = None
    """Every service that is meant to be served, if the settings say so."""
    once_guarded: list[str] = field(default_factory=list, repr=False)
    """The names that have had a token, also before a restart, and have no source. They are case-folded."""
    declared_open: list[str] = field(default_factory=list)
    """The services with `token_required: false`."""


class TokenChecker:
    """In each method, `known` holds the case-folded names of Triton's services."""

    def __init__(
        self,
        common: Sequence[str],
        by_service: Mapping[str, Sequence[str]],
        doubts: TokenDoubts | None = None,
        *,
        waived: bool = False,
    ) -> None:
        """`waived` turns the checks off, because the listener has verified each caller's certificate instead."""
        self._waived = waived
        self._doubts = doubts or TokenDoubts()
        self._common = [os.fsencode(token) for token in common]
        self._by_service = {name: [*map(os.fsencode, own), *self._common] for name, own in by_service.items()}
        self._by_folded_name = {name.casefold(): tokens for name, tokens in self._by_service.items()}
        self._bare_lines = {os.fsencode(line): line.casefold() for line in self._doubts.bare_lines}
        tokens = [*self._common, *(token for own in self._by_service.values() for token in own)]
        self._valid_headers = {*tokens, *(b"Bearer " + token for token in tokens)}

    def has_own(self, name: str) -> bool:
        return name.casefold() in self._by_folded_name

    def has_token(self, name: str) -> bool:
        """Whether callers of the service must prove who they are, by a token or a certificate."""
        return self._waived or bool(self._common) or self.has_own(name)

    def precheck(self, authorization: bytes, services: Collection[str]) -> None:
        """Raise if this header gives access to none of the services."""
        # A set lookup uses a keyed hash, so its timing reveals nothing about a token.
        if self._waived or authorization in self._valid_headers or not self._valid_headers:
            return
        if self._common or (services and all(name in self._by_service for name in services)):
            raise UnauthenticatedError("the token is missing or wrong")

    def check(
        self, name: str, proof: TokenProof, policy: Policy, known: Collection[str], *, old_server_is_open: bool = False
    ) -> bool:
        """Raise unless the caller may use the service. Returns whether it has proved who it is.

        An open old server settles every doubt about a missing token.
        """
        if self._waived:
            return True
        tokens = self._by_service.get(name) or self._by_folded_name.get(name.casefold(), self._common)
        for token in tokens:
            if proof(token) and self._bare_lines.get(token) not in known:
                return True
        if tokens:
            raise UnauthenticatedError(f"the token for service {quote(name)} is missing or wrong")
        if (policy.token_required or not old_server_is_open) and (cause := self._doubt_about(name, policy, known)):
            raise UnauthenticatedError(cause)
        return False

    def why_closed(self, name: str, policy: Policy, known: Collection[str]) -> str | None:
        """If the service has no token and yet must not be open, the cause and the remedy."""
        return None if self.has_token(name) else self._doubt_about(name, policy, known)

    def _doubt_about(self, name: str, policy: Policy, known: Collection[str]) -> str | None:
        doubts = self._doubts
        if policy.token_required:
            cause = "it requires a token"
        elif name in doubts.declared_open:
            return None
        elif policy.token_presumed and not doubts.on_loopback:
            cause = "EAS generates a token for a service whose JSON has none"
        elif doubts.unmatched_names and any(other not in known for other in doubts.unmatched_names):
            cause = "a token whose name matches no service may be meant for it"
        elif self._by_service and doubts.fleet is not None and name not in doubts.fleet and not policy.hand_written:
            cause = "the gateway's YAML does not list it"
        elif name.casefold() in doubts.once_guarded:
            cause = "its token was removed"
        else:
            return None
        return (
            f"service {quote(name)} is closed, because {cause}; give the gateway its token, as with --token-file, "
            "or open it with `token_required: false` in the YAML"
        )

    def mistakes(self, services: Collection[str]) -> set[str]:
        """A warning for each line of the tokens that does not fit these services.

        None quotes the line, whose name is the secret if NAME: TOKEN was written the wrong way round.
        """
        folded = {name.casefold() for name in services}
        found = {
            f"the token line {quote(name)} is a service's name, so it opens nothing; write NAME: TOKEN"
            for name in folded.intersection(self._bare_lines.values())
        }
        for name in set(self._doubts.unmatched_names) - folded:
            match = nearest_name(name, services)
            found.add(
                "a name in the tokens (NAME: TOKEN) is no service of Triton's, so services without a token are closed; "
                + (f"did you mean {quote(match)}?" if match else "correct or remove that line")
            )
        return found


class RateLimiter:
    """A token bucket per service that holds one second's requests.

    A bucket is stored as the time at which it will be full again, in a table that all workers share. Giving each worker
    a share instead would refuse callers who are within the limit, because connections do not spread evenly.
    """

    def __init__(self, shared: SharedTimes) -> None:
        self._shared = shared
        self._keys: dict[str, bytes] = {}

    def take(self, service: Service) -> None:
        name, limit = service.name, service.policy.rate_limit
        key = self._keys.get(name) or self._keys.setdefault(name, make_key(b"rate", ascii(name).encode()))
        with self._shared:
            now = time.monotonic_ns()
            full_at = max(self._shared.get(key), now) + _SECOND_NS // limit
            if full_at > now + _SECOND_NS:
                raise RateLimitError(f"service {quote(name)} takes {limit} requests per second; slow down")
            self._shared.put(key, full_at)
