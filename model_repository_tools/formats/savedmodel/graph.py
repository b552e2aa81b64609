"""Static analysis of a GraphDef: the state that a signature uses or changes, and which signatures are aliases."""

import functools
import hashlib
import re
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from model_repository_tools.backends.tensorflow_graph import data_inputs, node_name, upstream
from model_repository_tools.formats.savedmodel.branches import Body
from model_repository_tools.row_check.savedmodel.tracer import must_compile
from model_repository_tools.row_check.trace import closure

# What ops do to the resource that is their first input.
_CHANGES = re.compile(
    r"Assign\w*|(Resource)?(Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)|(Sparse)?Apply\w+|CountUpTo"
    r"|StridedSliceAssign)|LookupTable(Insert|Remove|Import)\w*|Queue(Enqueue|Dequeue)\w*|IteratorGetNext\w*"
    r"|Rng\w*Skip|Stateful(Uniform|Standard|Truncated|Random)\w*"
)
_INITIALISES = re.compile(r"Assign(VariableOp)?|InitializeTable\w*|LookupTableImport\w*")
_READS = re.compile(r"ReadVariableOp|Resource(Gather|Scatter|(Sparse)?Apply)\w*|Assign(Add|Sub)\w*|LookupTableFind\w*")

_HOLDS_STATE = re.compile(r"VarHandleOp|Variable(V2)?|\w*HashTable\w*|\w*Queue(V2)?|Iterator(V2)?")
_PASSES_HANDLE = re.compile(r"(Ref)?(Identity|Enter|Exit|Switch|Merge|NextIteration)|Assign(Add|Sub)?")
# A TensorFlow 1 variable is read by whichever op takes it, except for these.
_LEAVES_UNREAD = re.compile(r"Assign|IsVariableInitialized|Ref\w+")
# The optimizer may answer these from a placeholder's declared shape, or drop it with a function's unused argument.
_MAY_IGNORE_VALUES = re.compile(r"ShapeN?|Size|Rank|(Zeros|Ones)Like|\w*(If|Case|Call|While)")
# Ignored as state: Keras advances this random seed even in inference, where dropout is off.
_KERAS_SEED = "seed_generator_state"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


class Dependencies:
    """The ops and state that some tensors depend on. State has the name of its node."""

    def __init__(self, graph: Body) -> None:
        self._graph, bodies = graph, list(graph.walk())
        self._nodes = [(body, node) for body in bodies for node in body.running.values()]
        self.ops = {node.op for _, node in self._nodes}
        self.types = {node.attr[key].type for _, node in self._nodes for key in ("T", "DstT") if key in node.attr}
        self.has_jit_compile = any(must_compile(body.function) for body in bodies[1:])
        self.used = frozenset(_state_name(node) for _, node in self._nodes if _HOLDS_STATE.fullmatch(node.op))
        self.changed = frozenset(name for name in self._affected(_CHANGES) if _KERAS_SEED not in name)
        self.initialised = self._affected(_INITIALISES)

    def consumed(self) -> set[str]:
        """The nodes outside functions whose outputs are taken, including those that are fed."""
        return {node_name(reference) for node in self._graph.running.values() for reference in data_inputs(node)}

    def state_read(self) -> set[str]:
        nodes = self._graph.running
        taken = (one for node in nodes.values() if not _LEAVES_UNREAD.fullmatch(node.op) for one in data_inputs(node))
        sources = filter(None, (nodes.get(node_name(reference)) for reference in taken))
        return self._affected(_READS) | {_state_name(node) for node in sources if node.op in ("Variable", "VariableV2")}

    def placeholders(self) -> set[str]:
        """Those that are not fed, although their values are needed."""
        nodes = self._graph.running
        taken = (one for node in nodes.values() if not _MAY_IGNORE_VALUES.fullmatch(node.op) for one in node.input)
        sources = map(node_name, (*self._graph.results, *taken))
        return {name for name in sources if name in nodes and nodes[name].op == "Placeholder"}

    def _affected(self, effect: re.Pattern[str]) -> set[str]:
        ops = set(filter(effect.fullmatch, self.ops))
        handles = ((body, handle) for body, node in self._nodes if node.op in ops for handle in data_inputs(node)[:1])
        return {state for body, handle in handles for state in _state_behind(body, handle)}


class Graph:
    def __init__(self, graph_def: Any) -> None:
        self.flags: Mapping[str, bool] = {}
        """The values of variables that never change, by node. They may put a branch out of reach."""
        self._nodes = {node.name: node for node in graph_def.node}
        self._functions = {function.signature.name: function for function in graph_def.library.function}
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

    def dependencies(self, fed: Collection[str], fetched: Collection[str], guess: bool | None = None) -> Dependencies:
        """All that some request may run. With a `guess`, what is needed if every unknown condition has that value."""
        values = {**self.flags, **dict.fromkeys(map(node_name, fed))}
        return Dependencies(Body(upstream(self._nodes, fetched, set(fed)), fetched, self._functions, values, guess))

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


def _state_behind(body: Body, handle: str) -> Iterator[str]:
    """The state that a resource handle refers to."""

    def passed_on(name: str) -> list[str]:
        if (node := body.running.get(name)) is None or not _PASSES_HANDLE.fullmatch(node.op):
            return []
        return [node_name(reference) for reference in (node.input if node.op.endswith("Merge") else node.input[:1])]

    for name in closure([node_name(handle)], passed_on):
        if name in body.arguments:
            yield from _state_behind(*body.arguments[name])
        elif name in body.running and _HOLDS_STATE.fullmatch(body.running[name].op):
            yield _state_name(body.running[name])
