"""The one data plane behind every protocol."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence

from gateway.dispatch import layout
from gateway.dispatch.admission import Proof, RateLimiter, Tokens
from gateway.dispatch.catalog import Catalog, Service
from gateway.dispatch.checks import check_inputs, check_outputs
from gateway.dispatch.lane import Lane
from gateway.dispatch.link import Link
from gateway.dispatch.model import Model
from gateway.dispatch.waiting import Caller, Tensors
from gateway.wire import triton
from gateway.wire.tensor import DType, Tensor


class Dispatcher:
    def __init__(self, link: Link, tokens: Tokens, limiter: RateLimiter, on_call: Callable[[Model, int], None]) -> None:
        """`on_call` hears of each call to Triton, with the number of requests merged into it."""
        self.catalog = Catalog(link)
        self._lanes: dict[str, Lane] = {}
        self._link = link
        self._tokens = tokens
        self._limiter = limiter
        self._on_call = on_call

    def admit(self, service: Service, proof: Proof) -> None:
        """Raise unless this caller may use the service now."""
        self._tokens.check(service, proof)
        if service.policy.rate_limit:
            self._limiter.take(service)

    def predict(
        self,
        model: Model,
        inputs: Mapping[str, Tensor],
        outputs: Sequence[str],
        caller: Caller,
        stand_ins: Mapping[DType, DType],
    ) -> Awaitable[Tensors]:
        """Check a call and run it. No `outputs` means all of them."""
        lane = self._lanes.get(model.name)
        if lane is None:
            lane = self._lanes[model.name] = Lane(model, self._infer, self._link.replicas, self._on_call)
        lane.model = model
        return lane.run(check_inputs(model, inputs, stand_ins), check_outputs(model, outputs), caller)

    async def _infer(
        self, model: Model, inputs: Mapping[str, Tensor], outputs: tuple[str, ...], seconds: float
    ) -> Tensors:
        sent, envelope = layout.to_triton(model, inputs)
        request = triton.encode_request(model.name, sent, outputs, envelope)
        response = await self._link.infer(request, seconds, native=model.native)
        return layout.from_triton(model, triton.decode_response(response), outputs, envelope)
