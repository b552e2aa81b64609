"""Who may call a service, and how often: tokens and rate limits."""

import fcntl
import hmac
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from gateway.dispatch.services import Service
from tritongate_core.errors import RateLimitError, UnauthenticatedError, quote
from tritongate_core.manifest import model_prefix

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
        tokens = [*self._common, *(token for own in self._by_service.values() for token in own)]
        self._valid_headers = {*tokens, *(b"Bearer " + token for token in tokens)}

    def precheck(self, authorization: bytes, services: Collection[str]) -> None:
        """Raise if this header gives access to none of the services."""
        # A set lookup uses a keyed hash, so its timing reveals nothing about a token.
        if self._waived or authorization in self._valid_headers or not self._valid_headers:
            return
        if self._common or (services and all(name in self._by_service for name in services)):
            raise UnauthenticatedError("the token is missing or wrong")

    def check(self, service: Service, proof: TokenProof) -> None:
        """Raise unless the caller may use the service."""
        if self._waived:
            return
        tokens = self._by_service.get(service.name, self._common)
        for token in tokens:
            if proof(token):
                return
        if tokens:
            raise UnauthenticatedError(f"the token for service {quote(service.name)} is missing or wrong")
        if service.policy.token_required:
            raise UnauthenticatedError(
                f"service {quote(service.name)} requires a token, and this gateway has none for it; "
                "start the gateway with --token"
            )


class RateLimiter:
    """A token bucket per service that holds one second's requests.

    A bucket is stored as the time at which it will be full again, in a file that all workers share. Giving each worker
    a share instead would refuse callers who are within the limit, because connections do not spread evenly.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, int] = {}

    def take(self, service: Service) -> None:
        limit = service.policy.rate_limit
        if service.name not in self._files:
            path = self._folder / f"{model_prefix(service.name)}rate"
            self._files[service.name] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        file = self._files[service.name]
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            now = time.monotonic_ns()
            full_at = max(int.from_bytes(os.pread(file, 8, 0)), now) + _SECOND_NS // limit
            if full_at > now + _SECOND_NS:
                raise RateLimitError(f"service {quote(service.name)} takes {limit} requests per second; slow down")
            os.pwrite(file, full_at.to_bytes(8), 0)
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
