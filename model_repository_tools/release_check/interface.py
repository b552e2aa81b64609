"""Compares what two versions of a service take and give, from their manifests alone."""

from collections.abc import Collection, Iterator, Sequence

from tritongate_core.errors import quote
from tritongate_core.manifest import Manifest, SignatureSpec, TensorSpec, own_methods


def find_breaks(current: Sequence[Manifest], new: Sequence[Manifest], served: Collection[str]) -> Iterator[str]:
    """What would break a client of the current version. If `served` names signatures, the others may go."""
    before, after = _signatures(current), _signatures(new)
    for name, signature in before.items():
        title = f"signature {quote(name)}" if name else "default signature"
        if name in after:
            yield from (f"in its {title}, {one}" for one in _compare_signature(signature, after[name]))
        elif not served or name in served:
            yield f"its {title} is gone"
    methods = {name: method for manifest in new for name, method in manifest.methods.items()}
    for manifest in current:
        for name in own_methods(manifest.methods):
            if name not in methods:
                yield f"its method {quote(name)} is gone"
                continue
            old, title = manifest.methods[name], f"in its method {quote(name)}"
            for role, names, now in (
                ("input", old.inputs, methods[name].inputs),
                ("output", old.outputs, methods[name].outputs),
            ):
                yield from (f"{title}, the {role} {quote(one)} is gone" for one in names if one not in now)
            yield from (
                f"{title}, the input {quote(one)} is new" for one in methods[name].inputs if one not in old.inputs
            )


def _signatures(manifests: Sequence[Manifest]) -> dict[str, SignatureSpec]:
    """By each name that a call may give, which is empty for the default signature."""
    found = {name: signature for manifest in manifests for signature in manifest.signatures for name in signature.names}
    default = manifests[0].default_signature
    return found | ({"": found[default]} if default in found else {})


def _compare_signature(old: SignatureSpec, new: SignatureSpec) -> Iterator[str]:
    yield from _compare_tensors("input", old.inputs, new.inputs)
    yield from _compare_tensors("output", old.outputs, new.outputs)
    before = {spec.name: spec for spec in old.inputs}
    for spec in new.inputs:
        earlier = before.get(spec.name)
        if not spec.optional and (earlier is None or earlier.optional):
            yield f"the input {quote(spec.name)} is newly required"
        elif earlier and not _shapes_overlap(earlier.shape, spec.shape):
            yield f"the input {quote(spec.name)} is {spec}, and was {earlier}"


def _compare_tensors(role: str, old: Sequence[TensorSpec], new: Sequence[TensorSpec]) -> Iterator[str]:
    types = {spec.name: spec.dtype for spec in new}
    for spec in old:
        if spec.name not in types:
            yield f"the {role} {quote(spec.name)} is gone"
        elif types[spec.name] != spec.dtype:
            yield f"the {role} {quote(spec.name)} is {types[spec.name].name}, and was {spec.dtype.name}"


def _shapes_overlap(one: tuple[int, ...] | None, other: tuple[int, ...] | None) -> bool:
    """Whether some tensor fits both. If so, only the requests can show that clients send another."""
    if one is None or other is None:
        return True
    return len(one) == len(other) and all(-1 in sizes or len(set(sizes)) == 1 for sizes in zip(one, other, strict=True))
