"""Small graphs of feature columns, requests full of rare values for them, and a comparison with their rewrites."""

import functools
import random

import numpy as np
import tensorflow as tf

from model_repository_tools.backends.optimizer.plan import rewrite_signature
from model_repository_tools.backends.runner import InputRejectedError, NotOptimizedError
from model_repository_tools.backends.tensorflow_graph import Endpoint
from model_repository_tools.backends.tensorflow_optimized import OptimizedRunner
from model_repository_tools.backends.tensorflow_signature import SignatureRunner
from tritongate_core.strings import to_proto_strings
from tritongate_core.tensor import STRING, Tensor, from_array

v1, fc = tf.compat.v1, tf.feature_column

INPUTS = {"word": tf.string, "tags": tf.string, "history": tf.string, "number": tf.int64, "price": tf.float32}
_WORDS = [b"a", b"b", b"c", b"red", b"", b" ", b"|", b"\xff\xfe", b"\0", b"B2\x01a"]
_LISTS = [b"a", b"a|b", b"c|c|a", b"a,b", b"a||b", b"|a", b"", b"|", b"||", b"\xff|b", b"a|b|c|red|a|b|c"]
_VALUES = {
    "word": _WORDS,
    "tags": _LISTS,
    "history": _LISTS,
    "number": [0, 1, 2, 6, -1],
    "price": [0.0, -0.0, 0.25, 0.5, 3.0, -2.0],
}
_EXTREMES = {"number": [7, -2, 2**31, 2**32 + 1, -(2**63)], "price": [np.nan, np.inf, 1e-30]}


def table(rows=7, width=3, **options):
    name = v1.get_default_graph().unique_name("table")
    return v1.get_variable(name, [rows, width], initializer=v1.random_normal_initializer(), **options)


def embed(inputs, column, **options):
    embedded = fc.embedding_column(column, 3, initializer=v1.random_normal_initializer(), **options)
    return v1.feature_column.input_layer(inputs, [embedded])


def hashed_tags(text, delimiter="|", buckets=7, **options):
    words = v1.string_split(text, delimiter, **options)
    return words.with_values(tf.strings.to_hash_bucket_fast(words.values, buckets))


def graph_def(function):
    """`function` makes the output from the placeholders of INPUTS."""
    with tf.Graph().as_default() as graph:
        v1.set_random_seed(0)
        tf.identity(function({name: v1.placeholder(dtype, [None], name) for name, dtype in INPUTS.items()}), "output")
        tf.group(v1.global_variables_initializer(), v1.tables_initializer(), name="start")
    return graph.as_graph_def()


def runners(definition, tensors=None):
    """The original graph's runner, and the optimized one. `tensors` has the outputs' tensors by name."""
    with tf.Graph().as_default():
        tf.import_graph_def(definition, name="")
        session = v1.Session()
    session.run("start")
    inputs = {name: Endpoint(f"{name}:0", dtype, (-1,)) for name, dtype in INPUTS.items()}
    outputs = {name: Endpoint(tensor, tf.float32, None) for name, tensor in (tensors or {"y": "output:0"}).items()}
    original = SignatureRunner(session, inputs, outputs, {}, stateless=True, on_gpu=False)
    optimized = OptimizedRunner(original, rewrite_signature(session, definition, inputs, outputs))
    optimized.decode_strings()
    return original, optimized


@functools.cache
def requests(count=40):
    """In most, some inputs repeat on every row, or on every row but one."""
    chance, made = np.random.default_rng(0), []
    for number in range(count):
        rows, request = chance.choice([1, 2, 5, 16, 17, 50, 66]), {}
        for name, dtype in INPUTS.items():
            choices = [*_VALUES[name], *(_EXTREMES.get(name, ()) if number % 4 == 0 else ())]
            values = np.array(choices, dtype.as_numpy_dtype)[chance.integers(0, len(choices), rows)]
            if (style := chance.integers(4)) > 0:
                odd = values[-1]
                values[:] = values[0]
                values[chance.integers(rows)] = odd if style == 1 else values[0]
            request[name] = values
        made.append(request)
    nothing = {name: np.full(16, value, object) for name, value in (("word", b""), ("tags", b"|"), ("history", b""))}
    first = {name: values[:1].repeat(16) for name, values in made[1].items()}
    return [
        *made,
        {**first, **nothing},
        {name: values[:0] for name, values in first.items()},
        {**first, "word": first["word"][:1]},
        {**first, "word": first["word"].reshape(8, 2), "number": first["number"].reshape(16, 1)},
    ]


def as_sent(request):
    """Strings as a packed call holds them."""
    return {
        name: Tensor(STRING, values.shape, to_proto_strings(from_array(values, STRING).data, 8))
        if values.dtype == object
        else values
        for name, values in request.items()
    }


def compare(original, optimized, tried=None):
    """Require the same answer or refusal for each request. Return how many the rewritten graph left to the original."""
    passed_on = 0
    for request in tried or requests():
        expected, answer = _outcome(original.run, request), _outcome(optimized.run, as_sent(request))
        if isinstance(expected, Exception):
            assert type(answer) is type(expected), (request, expected, answer)
            continue
        assert not isinstance(answer, Exception), (request, answer)
        # The first calls take turns, so this one runs inline where the one before ran on TensorFlow's threads.
        again = _outcome(optimized.run_rewritten, as_sent(request)) if optimized.fits(request) else answer
        passed_on += isinstance(again, Exception)
        for one in [answer] if isinstance(again, Exception) else [answer, again]:
            assert (one.shape, one.dtype) == (expected.shape, expected.dtype), request
            np.testing.assert_allclose(one, expected, rtol=1e-5, atol=1e-5, err_msg=str(request))
    return passed_on


def compare_mutations(source, seeds=range(12)):
    """`compare`, for each near miss of the graph. Return how many of them could be built."""
    compared = 0
    for seed in seeds:
        definition = type(source).FromString(source.SerializeToString())
        _mutate(definition, seed)
        try:
            pair = runners(definition)
        except (ValueError, NotOptimizedError):  # The change has put the shapes at odds.
            continue
        compare(*pair, requests()[-14:])
        compared += 1
    return compared


def _mutate(definition, seed):
    """Change one constant, attribute, input or op on the way to the output, as a near miss would."""
    chance = random.Random(seed)
    served = {node.name for node in v1.graph_util.extract_sub_graph(definition, ["output"]).node}
    nodes = [node for node in definition.node if node.name in served]
    swaps = {"GreaterEqual": "Greater", "ZerosLike": "OnesLike", "NotEqual": "Equal", "Select": "SelectV2"}
    swaps |= {"AddV2": "Sub", "Maximum": "Minimum", "SegmentMax": "SegmentMin", "LogicalAnd": "LogicalOr"}
    for node in chance.sample(nodes, len(nodes)):
        masks = [key for key in node.attr if key.endswith("_mask")]
        if (
            node.op == "Const"
            and (value := tf.make_ndarray(node.attr["value"].tensor)).size
            and value.dtype.kind in "if"
        ):
            value.flat[chance.randrange(value.size)] += chance.choice([-1, 1])
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
            return
        if node.op in swaps and chance.random() < 0.7:
            node.op = swaps[node.op]
            return
        if masks:
            node.attr[chance.choice(sorted(masks))].i ^= chance.choice([1, 2])
            return
        if node.op in ("Select", "Pack", "Sub", "FloorDiv", "DivNoNan") and len(node.input) > 1:
            node.input[-2:] = node.input[-2:][::-1]
            return


def _outcome(run, request):
    try:
        return run(request, ["y"])["y"]
    except (InputRejectedError, RuntimeError) as error:
        return error
