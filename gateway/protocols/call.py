"""A call, and what a protocol does with one: it identifies it, decodes it, encodes the answer, and reads a reply."""

import abc
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gateway.dispatch.catalog import Catalog
from gateway.dispatch.checks import InputTolerance
from gateway.dispatch.context import RequestContext
from gateway.dispatch.offload import offload
from gateway.dispatch.services import Service, ServiceRef
from gateway.protocols.eas_auth import HASH_COST, EasCredential
from gateway.protocols.exchange import Exchange, Reply
from tritongate_core.compare.answers import Answer
from tritongate_core.compare.replies import RawReply
from tritongate_core.errors import CallError
from tritongate_core.manifest import Policy
from tritongate_core.tensor import Tensor
from tritongate_core.wire.mindspore.instances import Instance

DISCOVERY, PREFLIGHT = "discovery", "preflight"
"""The actions of two routes of our own that a cut-over must tell from the rest."""

ReplyReader = Callable[[RawReply], Answer]
Weights = Mapping[str, int]
"""The services behind a name, each with its share of the calls."""


@dataclass(slots=True, eq=False)
class Call:
    """One request on its way through the pipeline. Its protocol fills in what it is for."""

    protocol: "ProtocolHandler"
    exchange: Exchange
    ref: ServiceRef | None = None
    """The service, as the caller names it. None on a route that we do not serve, or that is the gateway's own."""
    names: Sequence[str] | None = None
    """The names under which a cut-over file may list its service, the most exact first. None if it may be any."""
    action: str = ""
    """What it asks of the service, in the protocol's own word. Empty if an old server may mean more by the route."""
    runs_model: bool = False
    signature: EasCredential | None = None
    """Set where EAS's signed requests are accepted."""
    parsed: Any = None
    """What the protocol had to parse to find the service's name."""
    echoed: Any = None
    """The part of the request that its protocol repeats in an error reply."""
    refusal: CallError | None = None
    """Why our models cannot answer. An old server still may."""
    sampled: bool = False
    """Whether it is to be recorded."""
    has_token: bool = False
    """Whether the caller has shown a token of ours for the service, or a client certificate."""
    listed: str = ""
    """Its service's name in the cut-over file."""
    has_old_server: bool = False
    is_compared: bool = False
    old_version: Service | None = None
    """In a canary, the version that may answer in place of the newest."""
    is_rate_counted: bool = False
    """A call counts against the rate limit once, however many of our versions it reaches."""

    def set_target(self, ref: ServiceRef, action: str, *, runs_model: bool) -> None:
        self.ref, self.names, self.action, self.runs_model = ref, (ref.name,), action, runs_model

    @property
    def is_stateful(self) -> bool:
        return any(service.stateful for service in self._versions)

    @property
    def is_repeatable(self) -> bool:
        """Whether we know that running it twice does no harm."""
        versions = self._versions
        return bool(versions) and (not self.runs_model or all(service.repeatable for service in versions))

    @property
    def _versions(self) -> list[Service]:
        context = self.exchange.context
        return [context.service, *filter(None, [self.old_version])] if context.is_bound else []

    @property
    def stays_here(self) -> bool:
        """Whether it is about the gateway itself, as a health check is, so that no old server gets it."""
        return self.ref is None and self.refusal is None and self.action != PREFLIGHT

    def body(self) -> Awaitable[bytes]:
        signature = self.signature
        return self._signed_body(signature) if signature and signature.signed else self.exchange.body()

    async def _signed_body(self, signature: EasCredential) -> bytes:
        body = await self.exchange.body()
        await offload(len(body) * HASH_COST, 0, signature.check_body, body)
        signature.signed = False
        return body

    def take_parsed(self) -> Any:
        """The call lets go of it, unless another side may need it, so that it is not held while the model runs."""
        parsed = self.parsed
        if not self.exchange.keeps_body:
            self.parsed = None
        return parsed


@dataclass(slots=True)
class Inference:
    """One run of a signature, or of a servable's method."""

    signature: str
    inputs: Mapping[str, Tensor]
    outputs: Sequence[str] = ()
    """Empty for all of them."""
    instances: Sequence[Instance] | None = None
    """What a servable's method takes instead of inputs."""


@dataclass(slots=True)
class Decoded:
    inferences: Sequence[Inference]
    encode: Callable[..., Reply]
    """It is given the service that answered, and the result of each inference. It must be picklable."""
    cost: int = 1
    """Encoding takes about this many times as long as copying the results' weight in bytes."""
    values_per_byte: float = 0
    """How many Python objects encoding makes for each byte of that weight, apart from their strings."""


class ProtocolHandler(abc.ABC):
    """One protocol on one transport. Its methods raise CallError."""

    name: str
    tolerance = InputTolerance()
    paths_named_in_body: Container[str] = ()
    """The routes on which the request's body names the service."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def identify(self, call: Call) -> None:
        """Fill in the service and the action from the request's head. By default it is a call to the gateway itself."""
        call.names = ()

    async def identify_by_body(self, call: Call) -> None:
        """The same for one of `paths_named_in_body`."""
        raise NotImplementedError

    def members(self, _call: Call, ref: ServiceRef) -> Weights:
        """The services in the catalog that may answer to this name."""
        if ref.name not in self._catalog.services:
            self._catalog.find(ref)
        return {ref.name: 1}

    @abc.abstractmethod
    async def decode(self, call: Call, context: RequestContext) -> Decoded | Reply:
        """`context` is bound to the service. A call that needs no model gets its reply at once."""

    @abc.abstractmethod
    def error_reply(self, call: Call, error: CallError) -> Reply: ...

    def empty_request(self, _call: Call) -> bytes:
        """A body for the call's route that names its service, and that no model can run."""
        return b""

    def reply_reader(self, call: Call, policy: Policy, limit: int) -> ReplyReader:
        """How to read any server's reply to a call that runs a model. The reply may unpack to `limit` bytes."""
        raise NotImplementedError
