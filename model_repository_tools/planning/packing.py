"""Joins the signatures of a version into one Triton model, which holds the weights once and takes packed calls."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from model_repository_tools.planning.probe import take_rows
from model_repository_tools.planning.report import ModelPlan, ModelReport, Warmup
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.contract import packed, parameters
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import DTYPES, from_array

_PER_SIGNATURE = 'see "signatures"'


def pack_signatures(plans: Sequence[ModelPlan], service: ServiceConfig) -> ModelPlan:
    """`plans` would each serve one signature of the same export with named tensors."""
    reports = tuple(plan.report for plan in plans)
    stateful = any(report.manifest.stateful for report in reports)
    manifest = dataclasses.replace(
        reports[0].manifest,
        signatures={name: method for report in reports for name, method in report.manifest.signatures.items()},
        inputs=(),
        outputs=(),
        stateful=stateful,
        policy=service.policy_with(service.scheduling),
        padded_outputs=None,
        packed=tuple(report.manifest.only_signature(report.max_batch_size) for report in reports),
        concurrency=1 if stateful else service.concurrency or 0,
    )
    only = reports[0] if len(reports) == 1 else None
    report = ModelReport(
        name=reports[0].name,
        manifest=manifest,
        max_batch_size=max(report.max_batch_size for report in reports),
        batching=only.batching if only else _PER_SIGNATURE,
        warmup=only.warmup if only else _PER_SIGNATURE,
        native_limits=("it takes packed calls",),
        notes=tuple(note for report in reports for note in report.notes),
        warnings=tuple(warning for report in reports for warning in report.warnings),
        signatures=tuple(dataclasses.replace(report, native_limits=()) for report in reports),
    )
    return dataclasses.replace(
        plans[0],
        report=report,
        inputs=(TensorSpec(packed.INPUT, DTYPES["uint8"], (-1, -1)),),
        outputs=(TensorSpec(packed.OUTPUT, DTYPES["uint8"], (-1, -1)),),
        parameters={key: value for key, value in plans[0].parameters.items() if key != parameters.SIGNATURE},
        warmups=[warmup for plan in plans for warmup in _packed_warmups(plan)],
        instances=1 if stateful else max(plan.instances for plan in plans),
        batch_delay_us=max((plan.batch_delay_us for plan in plans if plan.report.max_batch_size), default=0),
    )


def _packed_warmups(plan: ModelPlan) -> Iterator[Warmup]:
    """Each batch size becomes one request, whose packed call has that many rows."""
    signature = next(iter(plan.report.manifest.signatures))
    for warmup in plan.warmups:
        for rows in warmup.batch_sizes:
            arrays = take_rows(warmup.inputs, [0] * rows) if rows > 1 else warmup.inputs
            inputs = {
                spec.name: from_array(arrays[spec.name], spec.dtype) for spec in plan.inputs if spec.name in arrays
            }
            call = b"".join(packed.encode_call(packed.PackedCall(signature, inputs, warmup.outputs)))
            yield Warmup({packed.INPUT: np.frombuffer(call, np.uint8)[None]}, (1,))
