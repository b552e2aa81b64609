"""One side of a comparison: an export run directly by its framework, in a child process, one request at a time."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from model_repository_tools.backends.runner import InputRejectedError
from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.formats.export import Signature, export_files, open_export
from model_repository_tools.planning import plan
from model_repository_tools.repository.source_copy import VersionSource, copied
from model_repository_tools.sources import locations
from model_repository_tools.sources.exports import Export, fetch_source
from model_repository_tools.sources.service import ServiceConfig
from tritongate.client import Description, InputError, TensorInfo
from tritongate.client.inputs import to_tensors
from tritongate.compare.side import Side, TensorOrder
from tritongate_core.compare.answers import Answer, CallFailure, FailureKind, with_bytes
from tritongate_core.errors import UserError, quote, quote_all
from tritongate_core.request_files import Sample
from tritongate_core.tensor import Arrays, to_array
from tritongate_core.wire.eas.tf_body import STAND_INS

_MAX_SOURCE_BYTES = 16 << 30  # The same as a build's default.

_signatures: dict[str, Signature] = {}
"""Used in the child process: the signatures of the open export. The default one is also under the name ""."""


class ServableError(UserError):
    """The source is a servable, which cannot run as an export does."""


class LocalSide(Side):
    def __init__(self, child: FrameworkProcess, service: ServiceConfig) -> None:
        self._child = child
        self._location = locations.redacted(service.location)

    def tensor_order(self) -> TensorOrder | None:
        return self._child.call(_tensor_order)

    def call(self, sample: Sample) -> Answer:
        try:
            return self._child.call(_answer, sample)
        except UserError as error:
            raise UserError(f"{self._location}: {error}") from None


@contextlib.contextmanager
def open_local(service: ServiceConfig) -> Iterator[LocalSide]:
    """Opens the newest version that the service asks for, on the CPU and at full precision."""
    settings = dataclasses.replace(service, device="cpu", tensorrt=False, mixed_precision=False, tokens=())
    with tempfile.TemporaryDirectory(prefix="tritongate-") as name, FrameworkProcess() as child:
        folder = Path(name)
        (folder / "opened").mkdir()
        try:
            unlabelled = dataclasses.replace(settings, labels={}, warmup=None)  # A label may be past the pin.
            export = fetch_source(unlabelled, folder, _MAX_SOURCE_BYTES)[0][-1]
            if export.is_servable:
                raise ServableError(
                    "a servable runs only in a server; start `tritongate serve` on it, and give its URL"
                )
            files = export_files(child, export.format, export.path)
            with copied(VersionSource(export, files, None), lambda: files, folder) as copy:
                child.call(_open, settings, copy.export, folder / "opened")
        except (UserError, OSError) as error:
            kind = ServableError if isinstance(error, ServableError) else UserError
            raise kind(f"{locations.redacted(service.location)}: {error}") from None
        yield LocalSide(child, service)


def _open(service: ServiceConfig, export: Export, folder: Path) -> None:
    signatures = open_export(export.format, export.path, service, folder).signatures
    _signatures.clear()
    _signatures.update({signature.name: signature for signature in signatures})
    if default := plan.default_signature(service, signatures):
        _signatures[""] = _signatures[default]


def _tensor_order() -> TensorOrder | None:
    if signature := _signatures.get(""):
        return TensorOrder([spec.name for spec in signature.inputs], [spec.name for spec in signature.outputs])
    return None


def _answer(sample: Sample) -> Answer:
    signature = _signatures.get(sample.signature)
    if signature is None:
        wanted = f"signature {quote(sample.signature)}" if sample.signature else "default signature"
        choices = quote_all(filter(None, _signatures))
        return Answer([CallFailure(FailureKind.REFUSED, f"it has no {wanted}; name one of {choices}")])
    names = [spec.name for spec in signature.outputs]
    try:
        if unknown := set(sample.outputs).difference(names):
            raise ValueError(f"unknown output {quote_all(sorted(unknown))}: expected {quote_all(names)}")
        inputs = _inputs(signature, sample)
    except ValueError as error:
        kind = FailureKind.UNSENT if isinstance(error, InputError) else FailureKind.REFUSED
        return Answer([CallFailure(kind, str(error))])
    started = time.perf_counter()
    try:
        outputs = signature.run(inputs, list(dict.fromkeys(sample.outputs)))
    except Exception as error:
        kind = FailureKind.REFUSED if isinstance(error, InputRejectedError) else FailureKind.FAILED
        return Answer([CallFailure(kind, str(error))])
    return Answer([with_bytes(outputs)], time.perf_counter() - started)


def _inputs(signature: Signature, sample: Sample) -> Arrays:
    """Make the same tensors that a remote side is sent, and reject the types that a server would reject."""
    described = {spec.name: TensorInfo(spec.dtype.name, spec.shape) for spec in signature.inputs}
    tensors = to_tensors(sample.values, Description(signature.name, described, {}), convert=False)
    for spec in signature.inputs:
        if spec.name in tensors and (dtype := tensors[spec.name].dtype) not in (spec.dtype, STAND_INS.get(spec.dtype)):
            raise ValueError(f"input {quote(spec.name)}: expected {spec.dtype.name}, got {dtype.name}")
    return Sample("", {name: to_array(tensor) for name, tensor in tensors.items()}).arrays(signature.inputs)
