"""Static analysis of a GraphDef: the state that a signature uses or changes, and which signatures are aliases."""

import enum
import functools
import hashlib
import re
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from model_repository_tools.backends.tensorflow_graph import data_inputs, node_name, upstream
from model_repository_tools.formats.savedmodel.branches import Branches, Scalar
from model_repository_tools.row_check.savedmodel.tracer import must_compile


class _Effect(enum.Enum):
    """What an op does to the resource that is its first input. The value matches the ops."""

    CHANGES = re.compile(
        r"Assign\w*|(Resource)?(Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)|(Sparse)?Apply\w+|CountUpTo"
        r"|StridedSliceAssign)|LookupTable(Insert|Remove|Import)\w*|Queue(Enqueue|Dequeue)\w*|IteratorGetNext\w*"
        r"|Rng\w*Skip|Stateful(Uniform|Standard|Truncated|Random)\w*"
    )
    INITIALISES = re.compile(r"Assign(VariableOp)?|InitializeTable\w*|LookupTableImport\w*")
    READS = re.compile(
        r"ReadVariableOp|Resource(Gather|Scatter|(Sparse)?Apply)\w*|Assign(Add|Sub)\w*|LookupTableFind\w*"
    )


_HOLDS_STATE = re.compile(r"VarHandleOp|Variable(V2)?|\w*HashTable\w*|\w*Queue(V2)?|Iterator(V2)?")
_PASSES_HANDLE = re.compile(r"(Ref)?(Identity|Enter|Exit|Switch|Merge|NextIteration)|Assign(Add|Sub)?")
# A TensorFlow 1 variable is read by whichever op takes it, except for these.
_LEAVES_UNREAD = re.compile(r"Assign|IsVariableInitialized|Ref\w+")
# The optimizer may answer these from a placeholder's declared shape, or drop it with a function's unused argument.
_MAY_IGNORE_VALUES = re.compile(r"ShapeN?|Size|Rank|(Zeros|Ones)Like|\w*(If|Case|Call|While)")
_RUNS_ON_ITS_INPUTS = re.compile(r"(Stateless)?(If|Case)|(Stateful)?PartitionedCall")
# Ignored as state: Keras advances this random seed even in inference, where dropout is off.
_KERAS_SEED = "seed_generator_state"
XLA_LAUNCH = "XlaLaunch"
"""Stands among the ops for a function with `jit_compile`, which a session runs as this op."""
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


@dataclass(frozen=True)
class Dependencies:
    """The ops and state that some tensors depend on. State has the name of its node, or of a function's argument."""

    ops: frozenset[str] = frozenset()
    used: frozenset[str] = frozenset()
    effects: frozenset[tuple[_Effect, str]] = frozenset()
    consumed: frozenset[str] = frozenset()
    """The nodes and arguments whose outputs are taken, including those that are fed."""
    types: frozenset[int] = frozenset()
    """The element types that the ops compute with."""

    @property
    def changed(self) -> frozenset[str]:
        return frozenset(name for name in self._affected(_Effect.CHANGES) if _KERAS_SEED not in name)

    @property
    def initialised(self) -> frozenset[str]:
        return self._affected(_Effect.INITIALISES)

    def _affected(self, effect: _Effect) -> frozenset[str]:
        return frozenset(name for one, name in self.effects if one is effect)


@dataclass(frozen=True)
class Requirements:
    """What some tensors cannot be computed without, whatever the request."""

    state: frozenset[str]
    placeholders: frozenset[str]
    """Those that are not fed."""


class Graph:
    def __init__(self, graph_def: Any) -> None:
        self.flags: Mapping[str, bool] = {}
        """The values of variables that never change, by node. They may put a branch out of reach."""
        self._nodes = {node.name: node for node in graph_def.node}
        self._functions = {function.signature.name: function for function in graph_def.library.function}
        self._scanned: dict[Hashable, Dependencies] = {}
        self._function_digest = functools.cache(self._digest_function)

    def has(self, tensor: str) -> bool:
        return node_name(tensor) in self._nodes

    def default(self, tensor: str) -> Any:
        """The node that gives this input its value if it is not fed, or None."""
        node = self._nodes[node_name(tensor)]
        return self._nodes[node_name(node.input[0])] if node.op == "PlaceholderWithDefault" else None

    def state_holders(self) -> dict[str, Any]:
        """The nodes outside functions that hold state, by its name."""
        return {_state_name(node): node for node in self._nodes.values() if _HOLDS_STATE.fullmatch(node.op)}

    def dependencies(self, fed: Iterable[str], fetched: Iterable[str]) -> Dependencies:
        """All that some request may run."""
        fed = set(fed)
        needed = upstream(self._nodes, fetched, fed)
        branches = self._branches(fed, None)
        skipped = branches.skipped(needed)
        return self._scan({name: node for name, node in needed.items() if name not in skipped}, branches, (), None)

    def requirements(self, fed: Iterable[str], fetched: Iterable[str]) -> Requirements:
        """What is needed both if every unknown condition is true, and if every one is false."""
        fed, fetched = set(fed), list(fetched)
        found = []
        for guess in (True, False):
            branches = self._branches(fed, guess)
            nodes = upstream(self._nodes, fetched, fed, branches.skipped(upstream(self._nodes, fetched, fed)))
            read = {name for effect, name in self._scan(nodes, branches, (), guess).effects if effect is _Effect.READS}
            takers = (node for node in nodes.values() if not _MAY_IGNORE_VALUES.fullmatch(node.op))
            taken = map(node_name, (*fetched, *(reference for node in takers for reference in node.input)))
            found.append((read, {name for name in taken if name in nodes and nodes[name].op == "Placeholder"}))
        (state, placeholders), (other_state, other_placeholders) = found
        return Requirements(frozenset(state & other_state), frozenset(placeholders & other_placeholders))

    def _branches(self, fed: Iterable[str], guess: bool | None) -> Branches:
        return Branches(self._nodes, {**self.flags, **dict.fromkeys(map(node_name, fed))}, guess)

    def _scan(
        self, nodes: Mapping[str, Any], branches: Branches, arguments: Container[str], guess: bool | None
    ) -> Dependencies:
        ops: set[str] = set()
        consumed: set[str] = set()
        types: set[int] = set()
        effects: set[tuple[_Effect, str]] = set()
        used = {_state_name(node) for node in nodes.values() if _HOLDS_STATE.fullmatch(node.op)}
        variables = {name for name, node in nodes.items() if node.op in ("Variable", "VariableV2")}
        for node in nodes.values():
            ops.add(node.op)
            types.update(node.attr[key].type for key in ("T", "DstT") if key in node.attr)
            inputs = data_inputs(node)
            consumed.update(map(node_name, inputs))
            targets = [(effect, inputs[0]) for effect in _effects_of(node.op) if inputs]
            if variables and not _LEAVES_UNREAD.fullmatch(node.op):
                targets += [(_Effect.READS, reference) for reference in inputs if node_name(reference) in variables]
            for name in filter(self._functions.__contains__, branches.functions_run_by(node)):
                # A function's arguments are the node's last inputs: an If or Case has its condition first.
                names = [argument.name for argument in self._functions[name].signature.input_arg]
                passed = dict(zip(names[::-1], inputs[::-1], strict=False))
                constant = passed if name == node.op or _RUNS_ON_ITS_INPUTS.fullmatch(node.op) else {}
                inner = self._scan_function(name, {key: branches.value(one) for key, one in constant.items()}, guess)
                targets += [(effect, passed[state]) for effect, state in inner.effects if state in passed]
                local = set(names)
                effects.update((effect, state) for effect, state in inner.effects if state not in local)
                used |= inner.used
                ops |= inner.ops | ({XLA_LAUNCH} if must_compile(self._functions[name]) else set())
                types |= inner.types
            for effect, target in targets:
                effects.update((effect, state) for state in _state_behind(target, nodes, arguments))
        return Dependencies(frozenset(ops), frozenset(used), frozenset(effects), frozenset(consumed), frozenset(types))

    def _scan_function(self, name: str, known: Mapping[str, Scalar | None], guess: bool | None) -> Dependencies:
        key = (name, frozenset(entry for entry in known.items() if entry[1] is not None), guess)
        if key not in self._scanned:
            self._scanned[key] = Dependencies()  # Ends the recursion if it calls itself.
            function = self._functions[name]
            nodes = {node.name: node for node in function.node_def}
            branches = Branches(nodes, known, guess)
            skipped = branches.skipped(nodes)
            if guess is None:
                nodes = {name: node for name, node in nodes.items() if name not in skipped}
            else:
                nodes = upstream(nodes, (*function.ret.values(), *function.control_ret.values()), (), skipped)
            arguments = {argument.name for argument in function.signature.input_arg}
            self._scanned[key] = self._scan(nodes, branches, arguments, guess)
        return self._scanned[key]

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


@functools.cache
def _effects_of(op: str) -> list[_Effect]:
    return [effect for effect in _Effect if effect.value.fullmatch(op)]


def _state_name(node: Any) -> str:
    shared = node.attr["shared_name"].s.decode(errors="replace") if "shared_name" in node.attr else ""
    return shared or str(node.name)


def _state_behind(reference: str, nodes: Mapping[str, Any], arguments: Container[str]) -> set[str]:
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
