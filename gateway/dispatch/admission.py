"""Who may call a service, and how often: tokens and rate limits."""

import hmac
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from gateway.dispatch.services import Service
from gateway.dispatch.shared_times import SharedTimes, make_key
from tritongate_core.errors import RateLimitError, UnauthenticatedError, nearest_name, quote

TokenProof = Callable[[bytes], bool]
"""Says, in constant time, whether the request proves that its caller holds the given token."""

_SECOND_NS = 10**9


def matches_token(authorization: bytes, token: bytes) -> bool:
    return hmac.compare_digest(authorization, token) or hmac.compare_digest(authorization, b"Bearer " + token)


class TokenChecker:
    def __init__(self, common: Sequence[str], by_service: Mapping[str, Sequence[str]], *, waived: bool = False) -> None:
        """`waived` turns the checks off, because the listener has verified each caller's certificate instead."""
        self._waived = waived
        self._common = [os.fsencode(token) for token in common]
        self._by_service = {name: [*map(os.fsencode, own), *self._common] for name, own in by_service.items()}
        self._folded_names = {name.casefold() for name in by_service}
        tokens = [*self._common, *(token for own in self._by_service.values() for token in own)]
        self._valid_headers = {*tokens, *(b"Bearer " + token for token in tokens)}

    def has_own(self, name: str) -> bool:
        return name in self._by_service

    def precheck(self, authorization: bytes, services: Collection[str]) -> None:
        """Raise if this header gives access to none of the services."""
        # A set lookup uses a keyed hash, so its timing reveals nothing about a token.
        if self._waived or authorization in self._valid_headers or not self._valid_headers:
            return
        if self._common or (services and all(name in self._by_service for name in services)):
            raise UnauthenticatedError("the token is missing or wrong")

    def check(self, name: str, proof: TokenProof, *, token_required: bool = False) -> None:
        """Raise unless the caller may use the service of this name."""
        if self._waived:
            return
        tokens = self._by_service.get(name, self._common)
        for token in tokens:
            if proof(token):
                return
        if tokens:
            raise UnauthenticatedError(f"the token for service {quote(name)} is missing or wrong")
        if self._folded_names and name.casefold() in self._folded_names:
            raise UnauthenticatedError(
                f"service {quote(name)} is closed, because its name has another letter case in the gateway's "
                "tokens; correct it there"
            )
        if token_required:
            raise UnauthenticatedError(
                f"service {quote(name)} requires a token, and this gateway has none for it; "
                "start the gateway with --token"
            )

    def mistakes(self, services: Collection[str]) -> set[str]:
        """A warning for each token that names none of these services.

        None quotes the name, which is the secret if NAME: TOKEN was written the wrong way round.
        """
        found = set()
        for number, name in enumerate(self._by_service, 1):
            if name not in services:
                match = nearest_name(name, services)
                if match and match.casefold() == name.casefold():
                    cause = f"differs from {quote(match)} in letter case, so its tokens do not open that service"
                else:
                    cause = "is no service of Triton's" + (f"; did you mean {quote(match)}?" if match else "")
                found.add(f"name {number} of {len(self._by_service)} in the tokens (NAME: TOKEN) {cause}")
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
