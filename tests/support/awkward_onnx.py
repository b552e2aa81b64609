"""Small ONNX models that a native backend does not load as they are, or that a request can crash."""

import onnx

_ROWS = "(float[n, 2] x) => (float[n, 2] y)"
_HALVES = ", ".join(["0.5"] * 4)
GRAPHS = {
    "plain": (9, 18, f"{_ROWS} {{ y = Relu(x) }}"),
    "new_ir": (14, 18, f"{_ROWS} {{ y = Relu(x) }}"),
    "new_opset": (10, 23, f"{_ROWS} {{ y = Relu(x) }}"),
    "new_op": (10, 23, f"{_ROWS} <float[2] scale = {{1, 1}}> {{ y = RMSNormalization(x, scale) }}"),
    "new_kernel": (9, 18, "(double[n, 2] x) => (double[n, 2] y) { y = Cos(x) }"),
    "scalar_string": (9, 18, '(int64 x) => (string y) <string[2] words = {"a", "b"}> { y = Gather(words, x) }'),
    "text": (9, 18, "(string[n] x) => (string[n] y) { y = Identity(x) }"),
    "divide": (9, 18, "(int64[n] a, int64[n] b) => (int64[n] y) { y = Div(a, b) }"),
    "compare": (
        9,
        18,
        "(float[n, 2] x) => (bool[n, m] y) <float zero = {0}> { y = GreaterOrEqual(x, zero) }",
    ),
    "label_declared_one": (
        9,
        18,
        """(float[n, 2] x) => (int64[1] label, float[n, 2] p) {
            p = Softmax<axis = 1>(x)
            label = ArgMax<axis = 1, keepdims = 0>(x)
        }""",
    ),
    "lstm": (
        9,
        18,
        f"""(float[time, n, 1] x) => (float[1, n, 1] y) <float[1, 4, 1] w = {{{_HALVES}}}> {{
            every, y = LSTM<hidden_size = 1>(x, w, w)
        }}""",
    ),
    "einsum": (
        9,
        18,
        f'{_ROWS} <float[2, 2] w = {{{_HALVES}}}> {{ y = Einsum<equation = "ij,jk->ik">(x, w) }}',
    ),
}


def parse(graph, ir_version=9, opset=18):
    return onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}]> g {graph}')


def write(folder, *names):
    """Returns the files of the named models, or of all."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or GRAPHS:
        ir_version, opset, graph = GRAPHS[name]
        onnx.save(parse(graph, ir_version, opset), folder / f"{name}.onnx")
    return [folder / f"{name}.onnx" for name in names or GRAPHS]
