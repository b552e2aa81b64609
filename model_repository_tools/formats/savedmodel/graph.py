"""Static analysis of a GraphDef: the state that a signature uses or changes, and which signatures are aliases."""

import functools
import hashlib
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_HOLDS_STATE = re.compile(r"VarHandleOp|Variable(V2)?|\w*HashTable\w*|\w*Queue(V2)?|Iterator(V2)?")
# Each of these changes the resource that is its first input.
_CHANGES_STATE = re.compile(
    r"Assign\w*|(Resource)?(Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)|(Sparse)?Apply\w+|CountUpTo|StridedSliceAssign)"
    r"|LookupTable(Insert|Remove|Import)\w*|Queue(Enqueue|Dequeue)\w*|IteratorGetNext\w*|Rng\w*Skip"
    r"|Stateful(Uniform|Standard|Truncated|Random)\w*"
)
_PASSES_HANDLE = re.compile(r"(Ref)?(Identity|Enter|Exit|Switch|Merge|NextIteration)|Assign(Add|Sub)?")
# Ignored as state: Keras advances this random seed even in inference, where dropout is off.
_KERAS_SEED = "seed_generator_state"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


@dataclass(frozen=True)
class Dependencies:
    """The ops and state that some tensors depend on. State has the name of its node, or of a function's argument."""

    ops: frozenset[str] = frozenset()
    used: frozenset[str] = frozenset()
    changed: frozenset[str] = frozenset()


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


class Graph:
    def __init__(self, graph_def: Any) -> None:
        self._nodes = {node.name: node for node in graph_def.node}
        self._functions = {function.signature.name: function for function in graph_def.library.function}
        self._scanned: dict[str, Dependencies] = {}
        self._function_digest = functools.cache(self._digest_function)

    def has(self, tensor: str) -> bool:
        return node_name(tensor) in self._nodes

    def has_default(self, tensor: str) -> bool:
        return bool(self._nodes[node_name(tensor)].op == "PlaceholderWithDefault")

    def dependencies(self, fed: Iterable[str], fetched: Iterable[str]) -> Dependencies:
        fed = set(fed)
        needed: dict[str, Any] = {}
        pending = list(fetched)
        while pending:
            reference = pending.pop()
            name = node_name(reference)
            if name not in needed and (reference if ":" in reference else f"{reference}:0") not in fed:
                needed[name] = self._nodes[name]
                pending += needed[name].input
        found = self._scan(needed, frozenset())
        return Dependencies(found.ops, found.used, frozenset(name for name in found.changed if _KERAS_SEED not in name))

    def _scan(self, nodes: Mapping[str, Any], arguments: frozenset[str]) -> Dependencies:
        ops: set[str] = set()
        changed: set[str] = set()
        used = {_state_name(node) for node in nodes.values() if _HOLDS_STATE.fullmatch(node.op)}
        for node in nodes.values():
            ops.add(node.op)
            inputs = [reference for reference in node.input if not reference.startswith("^")]
            targets = inputs[:1] if _CHANGES_STATE.fullmatch(node.op) else []
            for name in self._called_by(node):
                inner = self._scan_function(name)
                # A function's arguments are the node's last inputs: an If or Case has its condition first.
                names = [argument.name for argument in self._functions[name].signature.input_arg]
                passed = dict(zip(names[::-1], inputs[::-1], strict=False))
                targets += [passed[state] for state in inner.changed if state in passed]
                changed |= inner.changed.difference(names)
                used |= inner.used
                ops |= inner.ops
            for target in targets:
                changed |= _state_behind(target, nodes, arguments)
        return Dependencies(frozenset(ops), frozenset(used), frozenset(changed))

    def _scan_function(self, name: str) -> Dependencies:
        if name not in self._scanned:
            self._scanned[name] = Dependencies()  # Ends the recursion if it calls itself.
            function = self._functions[name]
            arguments = frozenset(argument.name for argument in function.signature.input_arg)
            self._scanned[name] = self._scan({node.name: node for node in function.node_def}, arguments)
        return self._scanned[name]

    def _called_by(self, node: Any) -> Iterator[str]:
        names = [node.op]
        for attr in node.attr.values():
            names += [attr.func.name] if attr.HasField("func") else [func.name for func in attr.list.func]
        return (name for name in names if name in self._functions)

    def identity(self, fed: Mapping[str, str], fetched: Mapping[str, str]) -> Hashable:
        """A key that is equal for two signatures only if they compute the same thing."""
        keys = {node_name(tensor): key for key, tensor in fed.items()}
        calls = []
        for key, tensor in fetched.items():
            node = self._nodes[node_name(tensor)]
            sources = [node_name(reference) for reference in node.input]
            if node.op not in _CALLS or any(self._nodes[source].input for source in sources):
                return tuple(fed.items()), tuple(fetched.items())
            # TensorFlow 2 gives each signature its own placeholders and function, so compare function bodies.
            arguments = tuple(("input", keys[source]) if source in keys else source for source in sources)
            calls.append((key, tensor.partition(":")[2], self._function_digest(node.attr["f"].func.name), arguments))
        return tuple(calls)

    def _digest_function(self, name: str) -> bytes:
        """A hash of the body that ignores the names of its nodes, its arguments and the functions it calls."""
        function = self._functions[name]
        names = [argument.name for argument in function.signature.input_arg] + [n.name for n in function.node_def]
        numbers = {name: index for index, name in enumerate(names)}

        def numbered(reference: str) -> tuple[bool, int, str]:
            return reference.startswith("^"), numbers[node_name(reference)], reference.partition(":")[2]

        digest = hashlib.sha256()
        for node in function.node_def:
            digest.update(repr((node.op, [numbered(reference) for reference in node.input])).encode())
            for key in sorted(key for key in node.attr if not key.startswith("_")):
                attr = node.attr[key]
                called = attr.func.name if attr.HasField("func") and attr.func.name != name else None
                value = self._function_digest(called) if called else attr.SerializeToString(deterministic=True)
                digest.update(key.encode() + hashlib.sha256(value).digest())
        results = [numbered(function.ret[output.name]) for output in function.signature.output_arg]
        digest.update(repr((results, sorted(map(numbered, function.control_ret.values())))).encode())
        return digest.digest()


def _state_name(node: Any) -> str:
    shared = node.attr["shared_name"].s.decode(errors="replace") if "shared_name" in node.attr else ""
    return shared or str(node.name)


def _state_behind(reference: str, nodes: Mapping[str, Any], arguments: frozenset[str]) -> set[str]:
    """The state that a resource handle refers to."""
    found, seen, pending = set(), set(), [node_name(reference)]
    while pending:
        name = pending.pop()
        node = nodes.get(name)
        if name in arguments:
            found.add(name)
        elif node is not None and _HOLDS_STATE.fullmatch(node.op):
            found.add(_state_name(node))
        elif node is not None and name not in seen and _PASSES_HANDLE.fullmatch(node.op):
            seen.add(name)
            pending += map(node_name, node.input if node.op.endswith("Merge") else node.input[:1])
    return found
