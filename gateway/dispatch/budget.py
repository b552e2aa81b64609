"""One rule for memory: every request, and every byte that a worker holds, is charged to a service's share.

A service may hold three quarters of what the other services leave, so there is always room for one more. Two things
soften that. A single request may exceed its share while the worker is nearly idle, or it could never be served. And
each service is sure of a small share, whatever the others hold.

Whatever holds bytes has a `Claim`, and reserves them before it takes them. Only a reply from Triton cannot be reserved,
because its size is unknown until it arrives. It is charged then, and no call is sent for a service that is overdrawn.
"""

import time
from collections import defaultdict
from typing import Self

from tritongate_core.errors import QueueFullError, quote

UNNAMED = ""
"""A gRPC call names its service in its body. Until that has arrived, the call is charged to this share."""

_MAX_SHARE = 0.75
_STALLED_SECONDS = 1


class SharedLimit:
    """A number of bytes, or of requests, that the services share."""

    def __init__(self, limit: int, option: str) -> None:
        self.limit = limit
        self.used = 0
        self.by_service: defaultdict[str, int] = defaultdict(int)
        self.uncontended = limit
        """The most that one service may hold. While no more than this is used, no rule needs checking."""
        self._sure_share = 0
        self._option = option

    def share_among(self, services: int) -> None:
        self.uncontended = int(self.limit * _MAX_SHARE) if services > 1 else self.limit
        self.by_service = defaultdict(int, {name: held for name, held in self.by_service.items() if held})
        self._sure_share = int(self.limit * (1 - _MAX_SHARE) / services) if services > 1 else 0

    def has_room(self, service: str, held: int, wanted: int) -> bool:
        """Whether a claim that has `held` may have `wanted`."""
        rest = self.used - held
        if rest + wanted <= self.uncontended or rest <= self.limit * (1 - _MAX_SHARE):
            return True
        # What one service holds beyond the largest share must not shut out the others.
        others = sum([min(amount, self.uncontended) for name, amount in self.by_service.items() if name != service])
        share = max((self.limit - others) * self.uncontended // self.limit, self._sure_share)
        return self.by_service.get(service, 0) - held + wanted <= share

    def refusal(self, service: str) -> QueueFullError:
        if service:
            return QueueFullError(f"service {quote(service)} holds its share of {self._option}; try again later")
        return QueueFullError(f"the gateway holds as much as {self._option} allows; try again later")


class Budget:
    """What all of a worker's requests may hold at once."""

    def __init__(self, max_bytes: int, max_requests: int) -> None:
        self.bytes = SharedLimit(max_bytes, "--max-flight-mb")
        self.slots = SharedLimit(max_requests, "--max-flight-requests")
        self.unnamed: dict[Claim, float] = {}
        """The requests that have yet to name their service, with the time of each one's arrival, oldest first."""

    def share_among(self, services: int) -> None:
        self.bytes.share_among(services)
        self.slots.share_among(services)

    def require_room(self, limit: SharedLimit, claim: "Claim", held: int, wanted: int) -> None:
        while not limit.has_room(claim.charged_to, held, wanted):
            other = self._upload_to_end(limit, claim, wanted) if claim.charged_to == UNNAMED else None
            if other is None:
                raise limit.refusal(claim.charged_to)
            other.give_way()

    def _upload_to_end(self, limit: SharedLimit, claim: "Claim", wanted: int) -> "Claim | None":
        """Every gRPC call has to pass through the unnamed share, so a stalled or larger upload there gives way."""
        stalled_since = time.monotonic() - _STALLED_SECONDS
        for other, since in self.unnamed.items():
            held = other.reserved if limit is self.bytes else 1
            if other is not claim and held and (since <= stalled_since or held > wanted):
                return other
        return None


class Claim:
    """The bytes that one holder has of a service's share. Leaving its `with` block releases them.

    Every request passes through these methods, so each changes the limits' sums itself, without a further call.
    """

    def __init__(self, budget: Budget, service: str = UNNAMED) -> None:
        self.budget = budget
        self.charged_to = service
        self.reserved = 0
        self._has_slot = False

    def __enter__(self) -> Self:
        return self

    def take_slot(self, service: str) -> None:
        """Count the holder as one of the service's requests in flight, or raise if it has its share of those."""
        self.charged_to, slots = service, self.budget.slots
        if slots.used >= slots.uncontended:
            self.budget.require_room(slots, self, 0, 1)
        slots.used += 1
        slots.by_service[service] += 1
        self._has_slot = True
        if not service:
            self.budget.unnamed[self] = time.monotonic()

    def name_service(self, service: str) -> None:
        """Move the slot and the bytes from the unnamed share to the service's, and raise if they do not fit there."""
        budget, size = self.budget, self.reserved
        if budget.unnamed.pop(self, None) is None:  # It has just had to give way.
            raise budget.slots.refusal(UNNAMED)
        self.charged_to, slots, held = service, budget.slots, budget.bytes
        slots.by_service[UNNAMED] -= 1
        slots.by_service[service] += 1
        held.by_service[UNNAMED] -= size
        held.by_service[service] += size
        if slots.used > slots.uncontended or held.used > held.uncontended:
            budget.require_room(slots, self, 1, 1)
            self.require_room(size)

    def reserve(self, size: int) -> None:
        """Raise the claim to `size` bytes, or raise QueueFullError if there is no room."""
        if (more := size - self.reserved) > 0:
            limit = self.budget.bytes
            if limit.used + more > limit.uncontended:
                self.require_room(size)
            limit.used += more
            limit.by_service[self.charged_to] += more
            self.reserved = size

    def require_room(self, size: int) -> None:
        """Raise unless the claim could be `size` bytes. Nothing is reserved."""
        self.budget.require_room(self.budget.bytes, self, self.reserved, size)

    def resize(self, size: int) -> None:
        """Set the claim to what its holder already has in memory. This never fails, so it may overdraw the share."""
        limit, more = self.budget.bytes, size - self.reserved
        limit.used += more
        limit.by_service[self.charged_to] += more
        self.reserved = size

    def refuse_if_overdrawn(self) -> None:
        """Call this before work whose result can only be charged afterwards."""
        if self.budget.bytes.used > self.budget.bytes.limit:
            self.require_room(self.reserved)

    def release(self, *_: object) -> None:
        held = self.budget.bytes
        held.used -= self.reserved
        held.by_service[self.charged_to] -= self.reserved
        self.reserved = 0
        if self._has_slot:
            self._has_slot, slots = False, self.budget.slots
            slots.used -= 1
            slots.by_service[self.charged_to] -= 1
            if not self.charged_to:
                del self.budget.unnamed[self]

    __exit__ = release

    def give_way(self) -> None:
        """The budget needs this claim's room. A subclass also ends the request."""
        self.release()
