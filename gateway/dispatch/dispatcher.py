"""The one entry point through which every protocol runs its requests."""

import itertools
from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from pathlib import Path

from gateway.dispatch import retries
from gateway.dispatch.admission import RateLimiter
from gateway.dispatch.batcher import ModelBatcher
from gateway.dispatch.catalog import Catalog
from gateway.dispatch.checks import InputTolerance, check_inputs, check_outputs, mismatch, refuse_nul
from gateway.dispatch.context import LARGE_BYTES, RequestContext
from gateway.dispatch.inference import Tensors
from gateway.dispatch.offload import offload, work_on
from gateway.dispatch.quarantine import Quarantine
from gateway.dispatch.repeats import broadcast_rows
from gateway.dispatch.services import ServedSignature, Service, TritonModel
from gateway.dispatch.shared_times import SharedTimes
from gateway.dispatch.triton_pool import TritonPool
from gateway.metrics.counts import Counts
from tritongate_core.contract import rows
from tritongate_core.errors import (
    CallError,
    InvalidArgumentError,
    NotReadyError,
    QuarantinedError,
    ReplyTooLargeError,
    quote,
)
from tritongate_core.tensor import Tensor, least_weight, size_of
from tritongate_core.wire.mindspore import instances
from tritongate_core.wire.mindspore.instances import Instance

_TRIFLING_BYTES = 1024  # The request's own objects are larger, and its slot bounds those.
_VALUE_BYTES = 256  # What each value of an instance counts as, in judging whether to handle it off the event loop.


class Dispatcher:
    def __init__(self, pool: TritonPool, folder: Path, counts: Counts) -> None:
        self.catalog = Catalog(pool)
        self._batchers: dict[str, ModelBatcher] = {}
        self._pool = pool
        shared = SharedTimes(folder)
        self.limiter = RateLimiter(shared)
        self._quarantine = Quarantine(shared, folder)
        self._counts = counts

    async def predict(
        self,
        context: RequestContext,
        name: str,
        inputs: Mapping[str, Tensor],
        outputs: Sequence[str],
        tolerance: InputTolerance,
    ) -> Tensors:
        """Check an admitted request against the signature `name`, and run it. No `outputs` means all of them."""
        context.reserve(size := size_of(inputs))
        held, attempt = context.reserved, 0
        while True:
            service = context.service
            signature = service.signature(name)
            if service.policy.broadcast_rows:
                inputs = await broadcast_rows(signature, inputs, context, self._pool.max_reply_bytes)
                size, held = size_of(inputs), context.reserved
            if size > LARGE_BYTES:
                checked, misfit = await offload(size, 0, check_inputs, signature, inputs, tolerance)
            else:
                checked, misfit = check_inputs(signature, inputs, tolerance)
            if signature.model.cuts_strings_at_nul:
                await offload(*work_on(checked), refuse_nul, checked)
            try:
                wanted = check_outputs(signature, outputs)
                answer = await self._run(signature, checked, size, wanted, context, misfit is not None)
                break
            except QuarantinedError:
                raise
            except CallError as error:
                if misfit and isinstance(error, InvalidArgumentError):  # The undeclared shape is the likely cause.
                    raise InvalidArgumentError(f"{mismatch(misfit, inputs[misfit.name])}; {error}") from None
                await self._rebind_or_raise(context, signature.model, error, attempt)
                attempt += 1
        answered_by = service.version, signature.model.manifest.build
        if context.answered_by and context.answered_by != answered_by:
            raise NotReadyError(f"service {quote(service.name)} was replaced between this request's tasks; try again")
        context.answered_by = answered_by
        self._charge_reply(context, held, answer)
        return answer

    async def run_method(
        self, context: RequestContext, method: str, given: Sequence[Instance]
    ) -> list[Instance | rows.Failure]:
        """Run a servable's method. Each instance holds the method's inputs, in order."""
        work = len(given) * len(given[0]) * _VALUE_BYTES
        inputs = {rows.INPUT: await offload(context.reserved + work, 0, instances.pack, method, given)}
        context.reserve(size := size_of(inputs))
        signature = context.service.methods[method]
        declared, held = signature.model.manifest.methods[method], context.reserved
        for attempt in itertools.count():
            try:
                answer = await self._run(signature, inputs, size, (), context)
                break
            except CallError as error:
                await self._rebind_or_raise(context, signature.model, error, attempt)
            signature = context.service.methods.get(method, signature)
            if signature.model.manifest.methods[method] != declared:
                raise NotReadyError(f"method {quote(method)} has just changed; try again")
        self._charge_reply(context, held, answer)
        context.result_weight += len(given) * len(declared.outputs) * _VALUE_BYTES
        answers, weight = await offload(context.result_weight, 0, _unpack, answer[rows.OUTPUT], declared.outputs)
        context.result_weight = max(context.result_weight, weight)
        return answers

    def _charge_reply(self, context: RequestContext, held: int, answer: Tensors) -> None:
        size = weight = 0
        for _, shape, data in answer.values():
            size += len(data)
            weight += least_weight(shape)
        if size > self._pool.max_reply_bytes:
            raise ReplyTooLargeError
        context.result_weight += size if size > weight else weight
        if size > _TRIFLING_BYTES:
            context.resize(held + size)

    def _run(
        self,
        signature: ServedSignature,
        inputs: Tensors,
        size: int,
        outputs: tuple[str, ...],
        context: RequestContext,
        undeclared_shapes: bool = False,
    ) -> Awaitable[Tensors]:
        batcher = self._batchers.get(signature.key)
        if batcher is None or batcher.signature is not signature:
            batcher = self._update_batcher(signature)
        if self._quarantine.has_suspects(signature):
            send = partial(batcher.run, inputs, size, outputs, context, undeclared_shapes)
            return self._quarantine.run(signature, inputs, outputs, send)
        return batcher.run(inputs, size, outputs, context, undeclared_shapes)

    async def _rebind_or_raise(
        self, context: RequestContext, model: TritonModel, error: CallError, earlier_retries: int
    ) -> None:
        if not (retries.after_catalog_refresh(model, error, earlier_retries) and await self.catalog.refresh_now()):
            raise retries.error_for_client(model, error)
        if context.choose_again and context.ref.name not in self.catalog.services:
            context.choose_again(context)
        else:
            context.bind(context.ref, self.catalog.find(context.ref))

    def _update_batcher(self, signature: ServedSignature) -> ModelBatcher:
        batcher = self._batchers.get(signature.key)
        # A changed config gets a new batcher, because the old one has grouped its requests by the old rules.
        if batcher is None or batcher.signature.model.stamp != signature.model.stamp:
            batcher = ModelBatcher(signature, self._pool, self._counts, self._quarantine.suspect)
            self._batchers[signature.key] = batcher
        batcher.signature = signature
        return batcher

    def is_congested(self, service: Service) -> bool:
        """Whether one of the service's queues is a quarter full."""
        version = service.name, service.version
        return any(
            one.queued > one.signature.max_queue // 4 for one in self._batchers.values() if one.version == version
        )

    def drop_unused_batchers(self) -> None:
        """Forget the idle batchers of versions that are no longer served."""
        served = self.catalog.served_versions()
        self._batchers = {key: one for key, one in self._batchers.items() if one.version in served or not one.idle}

    def queued(self) -> Counter[tuple[str, int]]:
        """The number of waiting requests, by service and version."""
        counts = Counter(dict.fromkeys(self.catalog.served_versions(), 0))
        for batcher in self._batchers.values():
            counts[batcher.version] += batcher.queued
        return counts


def _unpack(results: Tensor, names: Sequence[str]) -> tuple[list[Instance | rows.Failure], int]:
    """A servable's answers, and the least weight of their values."""
    answers = instances.unpack(results, names)
    values = (value for answer in answers if isinstance(answer, dict) for value in answer.values())
    return answers, sum([least_weight(value.shape) for value in values])
