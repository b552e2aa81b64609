"""What the cut-over file says, in the form in which the supervisor hands it to the workers."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from tritongate_core.manifest import Policy


@dataclass(frozen=True)
class OldServer:
    url: str
    """A scheme, a host and perhaps a port."""
    grpc_url: str
    ca: str | None = None
    """The authorities to trust in place of the system's, as PEM text."""
    address: str | None = None
    """The IP address to connect to, if the URL's host name now leads to the gateway."""
    is_open: bool = False
    """Whether the user says that it refuses no caller, so that we need not find out."""
    certificate: str | None = None
    key: str | None = field(default=None, repr=False)
    """The client certificate that we show it, and its key, as PEM text."""


@dataclass(frozen=True)
class Split:
    """How one service's calls are shared between the two sides."""

    old: OldServer | None
    """None in a canary, whose old side is `old_version`."""
    new_percent: float
    compare_percent: float
    rtol: float
    atol: float | None
    """None stands for the default, which depends on each output."""
    fallback_after_ms: int | None = None
    """How long we wait for our side. None derives it from the service's recent answers."""
    take_over: bool = True
    """Whether we may answer the old side's share while the old server is unreachable."""
    old_version: int | None = None


@dataclass(frozen=True)
class CutoverPlan:
    old: OldServer | None
    """For the calls that no listed service claims. If there is none, we answer them."""
    services: Mapping[str, Split]

    @property
    def is_empty(self) -> bool:
        """Then the move is over, and the gateway answers as it does with no plan."""
        return not (self.old or self.services)

    def server_for(self, listed: str) -> OldServer | None:
        """The old server of the service with this name in the file, or of those that are not listed."""
        return self.services[listed].old if listed in self.services else self.old

    def entries_for(self, service: str, policy: Policy) -> set[str]:
        """The listed names by which calls reach a service of ours: its own, its container's, model's and group's."""
        names = {service, service.partition("/")[0], policy.model_name, policy.group, f"{policy.group}.{service}"}
        return {name for name in names if name and name in self.services}

    @property
    def digest(self) -> str:
        """It tells the supervisor which plan a worker's report is about."""
        return hashlib.sha256(repr(self).encode()).hexdigest()
