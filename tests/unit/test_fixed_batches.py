"""Which declared models with a fixed batch let different requests share a run."""

import pytest

from model_repository_tools.formats.export import open_export
from model_repository_tools.planning.analysis import analyse_signature
from model_repository_tools.servable_build import graphs
from model_repository_tools.sources.service import Mode, Scheduling, ServiceConfig
from tests.support.models import write_onnx
from tests.support.servables import loaded, write_servable

RARELY = "k = Constant<value_float = 777.0>() rare = Equal({0}, k) top = ReduceMax({0}) y = Where(rare, top, {0})"
RESHAPED = "to = Constant<value_ints = [4, -1]>() r = Reshape(x, to) "


@pytest.mark.parametrize(
    ("body", "mode", "coupled"),
    [
        (RARELY.format("x"), None, True),
        (RARELY.format("x"), Mode.ON, False),
        (RESHAPED + RARELY.format("r"), None, True),
        ("r = Mul(x, s) " + RARELY.format("r"), None, True),
        ("order = Constant<value_ints = [3, 2, 1, 0]>() y = Gather(x, order)", None, True),
        ("y = Softmax<axis = 0>(x)", None, True),
        ("y = Mul(x, s)", None, False),
        (RESHAPED + "y = Softmax<axis = 1>(r)", None, False),
        ("flat = Constant<value_ints = [8, -1]>() f = Reshape(x, flat) to = Shape(x) y = Reshape(f, to)", None, False),
        ("to = Constant<value_ints = [4, 2]>() wide = Expand(s, to) y = Add(x, wide)", None, False),
        ("noise = RandomUniformLike(x) y = Add(x, noise)", None, False),
    ],
)
def test_only_a_coupling_that_was_found_keeps_requests_apart(tmp_path, body, mode, coupled):
    source = """
        model = register.declare_model("a.onnx", "ONNX", without_batch_dim_inputs=[1])
        @register.register_method("y")
        def m(x, s):
            return register.add_stage(model, x, s, outputs_count=1)
    """
    write_servable(tmp_path / "s", source)
    with loaded(tmp_path, "s") as registry:
        (declared,) = registry.definition.models.values()
    write_onnx(tmp_path / "a.onnx", f"(float[4, 2] x, float[2] s) => (float[4, 2] y) {{ {body} }}")
    service = ServiceConfig("s", str(tmp_path / "s"), scheduling=Scheduling(mode))
    (tmp_path / "scratch").mkdir()
    opened = open_export("onnx", tmp_path / "a.onnx", service, tmp_path / "scratch")
    analysis = analyse_signature(opened.signatures[0], Scheduling(Mode.OFF))
    graph, reason = graphs.bind("m", declared, analysis, opened.format, service)
    assert (graph.batch_size, graph.padded, graph.coupled) == (4, True, coupled), reason
