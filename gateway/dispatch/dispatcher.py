"""The one data plane behind every protocol."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from gateway.dispatch import layout
from gateway.dispatch.admission import Proof, RateLimiter, Tokens
from gateway.dispatch.catalog import Catalog, ServiceRef
from gateway.dispatch.checks import InputTolerance, check_inputs, check_outputs, mismatch
from gateway.dispatch.lane import Lane
from gateway.dispatch.link import Link, may_repeat
from gateway.dispatch.model import TritonModel
from gateway.dispatch.service import Service
from gateway.dispatch.waiting import Caller, Metadata, Tensors
from tritongate_core.contract import rows
from tritongate_core.contract.rows import Failure
from tritongate_core.errors import CallError, InternalError, InvalidArgumentError, NotReadyError, NotSentError, quote
from tritongate_core.request_files.recording import RecordedRequest
from tritongate_core.tensor import Tensor, size_of
from tritongate_core.wire import triton
from tritongate_core.wire.mindspore import instances
from tritongate_core.wire.mindspore.instances import Instance

_CATCH_UPS = 2


class Call(Caller, Protocol):
    """A caller, with the service that it has been bound to."""

    wanted: ServiceRef
    service: Service

    def bind(self, wanted: ServiceRef, service: Service) -> None: ...


class Recorder(Protocol):
    def offer(self, record: RecordedRequest) -> None: ...


class Dispatcher:
    def __init__(
        self,
        link: Link,
        tokens: Tokens,
        limiter: RateLimiter,
        on_call: Callable[[TritonModel, int], None],
        recorder: Recorder | None = None,
    ) -> None:
        """`on_call` hears of each call to Triton, with the number of requests merged into it."""
        self.catalog = Catalog(link)
        self.tokens = tokens
        self._lanes: dict[str, Lane] = {}
        self._link = link
        self._limiter = limiter
        self._on_call = on_call
        self._recorder = recorder

    def screen(self, authorization: bytes) -> None:
        """For a call that names its service in its body: a stranger's body must not take the room of others'."""
        self.tokens.screen(authorization, self.catalog.services)

    def admit(self, call: Call, wanted: ServiceRef, proof: Proof) -> Service:
        """Bind the call to its service, or raise if this caller may not use that now."""
        try:
            service = self.catalog.find(wanted)
        except CallError:
            for highest in self.catalog.services.get(wanted.name, ())[:1]:
                self.tokens.check(highest, proof)  # Which versions there are is for its callers to know.
            raise
        call.bind(wanted, service)
        self.tokens.check(service, proof)
        if service.policy.rate_limit:
            self._limiter.take(service)
        return service

    async def predict(
        self, call: Call, signature: str, inputs: Mapping[str, Tensor], outputs: Sequence[str], leeway: InputTolerance
    ) -> Tensors:
        """Check a call and run it. No `outputs` means all of them."""
        call.hold(size_of(inputs))
        attempt = 0
        while True:
            service = call.service
            model = service.model(signature)
            checked = check_inputs(model, inputs, leeway)
            try:
                answer = await self._lane(model).run(checked, check_outputs(model, outputs), call)
                break
            except NotReadyError as error:
                attempt = await self._follow(call, model, error, attempt)
            except InvalidArgumentError as error:
                odd = [spec for spec in model.inputs.values() if spec.name in inputs]
                odd = [spec for spec in odd if not spec.fits(inputs[spec.name].shape)]
                raise (
                    InvalidArgumentError(f"{mismatch(odd[0], inputs[odd[0].name])}; {error}") if odd else error
                ) from None
        if self._recorder:
            signature = signature or service.default_signature or ""
            self._recorder.offer(RecordedRequest(service.name, service.version, signature, inputs, outputs))
        return answer

    async def run_method(self, call: Call, method: str, given: Sequence[Instance]) -> list[Instance | Failure]:
        """Run a servable's method. Each instance holds the method's inputs, in order."""
        inputs = {rows.INPUT: instances.pack(method, given)}
        call.hold(size_of(inputs))
        model = call.service.methods[method]
        declared = model.manifest.methods[method]
        attempt = 0
        while True:
            try:
                answer = await self._lane(model).run(inputs, (), call)
                break
            except NotReadyError as error:
                attempt = await self._follow(call, model, error, attempt)
            model = call.service.methods.get(method, model)
            if model.manifest.methods[method] != declared:
                raise NotReadyError(f"method {quote(method)} has just changed; try again")
        if self._recorder:
            self._recorder.offer(RecordedRequest(call.service.name, call.service.version, method, instances=given))
        return instances.unpack(answer[rows.OUTPUT], declared.outputs)

    async def _follow(self, call: Call, model: TritonModel, error: NotReadyError, attempt: int) -> int:
        """The model may have just given way to another version. Bind the call to that, or raise."""
        if not may_repeat(model, error):  # Clients take "unavailable" as leave to send it again.
            raise InternalError("Triton was lost during the call, which may have changed the model's state")
        if attempt >= (_CATCH_UPS if isinstance(error, NotSentError) else 1) or not await self.catalog.catch_up():
            raise error
        call.bind(call.wanted, self.catalog.find(call.wanted))
        return attempt + 1

    def queued(self) -> Counter[tuple[str, int]]:
        """The requests that wait, by service and version."""
        served = {(service.name, service.version) for found in self.catalog.services.values() for service in found}
        counts = Counter(dict.fromkeys(served, 0))
        for name, lane in list(self._lanes.items()):
            key = (lane.model.manifest.service, lane.model.manifest.version)
            if key in served or not lane.idle:
                counts[key] += lane.waiting
            else:
                del self._lanes[name]
        return counts

    def _lane(self, model: TritonModel) -> Lane:
        lane = self._lanes.get(model.name)
        if lane is None or lane.model.stamp != model.stamp:  # What waits in the old one was grouped by other rules.
            lane = self._lanes[model.name] = Lane(model, self._infer, 1, self._on_call)
        lane.model, lane.replicas = model, self._link.replicas
        return lane

    async def _infer(
        self,
        model: TritonModel,
        inputs: Mapping[str, Tensor],
        outputs: tuple[str, ...],
        seconds: float,
        trace: Metadata,
    ) -> Tensors:
        sent, envelope = layout.to_triton(model, inputs)
        request = triton.encode_request(model.name, sent, outputs, envelope, model.stamp)
        response = await self._link.infer(model, request, seconds, trace)
        return layout.from_triton(model, triton.decode_response(response), outputs, envelope)
