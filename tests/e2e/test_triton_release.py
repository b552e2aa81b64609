"""A repository built for a release of NVIDIA's image: which backend each model gets, and that it loads there."""

import json

import pytest

from model_repository_tools.backends.deployment import Deployment
from model_repository_tools.build import build
from model_repository_tools.planning.backend_choice import choose_backend
from model_repository_tools.sources.service import Scheduling, ServiceConfig, Target
from tests.support import awkward_onnx, commands, native_rules, servables
from tritongate_core.contract import parameters
from tritongate_core.errors import UserError
from tritongate_core.model_formats import SAVEDMODEL

IMAGE = {"target": Target.TRITONGATE, "triton_release": "25.07"}
GPU = {**IMAGE, "device": "gpu"}
NEED_OURS = ("new_op", "new_kernel", "scalar_string")
SERVICES = {
    **{name: (name, IMAGE) for name in awkward_onnx.GRAPHS},
    **{f"portable_{name}": (name, {"triton_release": "25.07"}) for name in (*NEED_OURS, "divide")},
    **{f"default_{name}": (name, {}) for name in (*NEED_OURS, "new_ir", "new_opset", "plain")},
    "embedded": ("new_op", {"target": Target.TRITONGATE}),
    "chosen": ("divide", {**IMAGE, "backend": "tritongate", "threads": 3}),
    "insisted": ("divide", {**IMAGE, "backend": "native", "concurrency": 3, "threads": 2}),
    "impossible": ("scalar_string", {**IMAGE, "backend": "native"}),
    "gpu": ("plain", GPU),
    "tf32": ("plain", {**GPU, "tf32": True}),
    "tensorrt": ("plain", {**GPU, "tensorrt": True, "scheduling": Scheduling(max_batch_size=64)}),
    "our_tensorrt": ("plain", {**GPU, "tensorrt": True, "backend": "tritongate"}),
    "unbounded": ("lstm", {**GPU, "tensorrt": True}),
}
SERVABLE = """
    plain = register.declare_model(model_file="plain.onnx", model_format="MindIR")
    einsum = register.declare_model(model_file="einsum.onnx", model_format="MindIR")

    @register.register_method(output_names=["y"])
    def predict(x):
        return register.add_stage(einsum, register.add_stage(plain, x, outputs_count=1), outputs_count=1)
"""


class Built:
    def __init__(self, folder):
        awkward_onnx.write(folder)
        awkward_onnx.write(servables.write_servable(folder / "staged", SERVABLE) / "1", "plain", "einsum")
        services = [ServiceConfig(name, f"{folder}/{file}.onnx", **more) for name, (file, more) in SERVICES.items()]
        services.append(ServiceConfig("staged", str(folder / "staged"), **IMAGE))
        self.repository = folder / "repository"
        outcomes = build(services, self.repository, 1 << 20)
        self.outcomes = {service.name: outcome for service, outcome in zip(services, outcomes, strict=True)}

    def report(self, service):
        (report,) = self.outcomes[service].reports
        return report

    def folder(self, service):
        return self.repository / self.report(service).name

    def config(self, service):
        return native_rules.read_config(self.folder(service))

    def parameters(self, service):
        return {key: value.string_value for key, value in self.config(service).parameters.items()}

    def accelerators(self, service):
        listed = self.config(service).optimization.execution_accelerators.gpu_execution_accelerator
        return {entry.name: dict(entry.parameters) for entry in listed}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Built(tmp_path_factory.mktemp("release"))


def test_a_model_stays_on_the_native_backend_unless_it_needs_ours(built):
    ours = {name for name in awkward_onnx.GRAPHS if built.config(name).runtime == parameters.OUR_RUNTIME}
    assert ours == {*NEED_OURS, "divide"}
    assert ours == {name for name in awkward_onnx.GRAPHS if built.report(name).manifest.packed}
    assert ours == {name for name in awkward_onnx.GRAPHS if built.config(name).backend != "onnxruntime"}
    assert "string scalar" in " ".join(built.report("scalar_string").notes)


def test_what_stays_native_loads_with_the_release_s_onnx_runtime(built):
    names = [name for name in awkward_onnx.GRAPHS if not built.config(name).runtime]
    folders = [built.folder(name) for name in (*names, "default_new_ir", "default_new_opset")]
    for folder in folders:
        native_rules.check_core(folder)
    native_rules.check_backends(folders)


def test_that_onnx_runtime_refuses_the_exports_as_they_were(built):
    exports = [built.repository.parent / f"{name}.onnx" for name in ("new_ir", "new_opset", *NEED_OURS[:2])]
    assert [list(result) for result in native_rules.load_onnx(exports)] == [["error"]] * 4


def test_a_model_that_the_release_cannot_load_is_refused_with_the_remedy(built):
    for text in ("RMSNormalization", "export it with opset 22", "--target tritongate"):
        assert text in str(built.outcomes["portable_new_op"])
    assert "1.22 has no Cos for double" in str(built.outcomes["portable_new_kernel"])
    assert "'y' is a string scalar" in str(built.outcomes["portable_scalar_string"])
    assert "remove backend: native" in str(built.outcomes["impossible"])


def test_without_a_release_the_build_warns_of_what_the_default_one_cannot_load(built):
    for name in NEED_OURS:
        assert "Triton 25.07 cannot serve it" in " ".join(built.report(f"default_{name}").warnings)
    for name in ("default_new_ir", "default_new_opset", "default_plain", "embedded"):
        assert built.report(name).warnings == ()


def test_integer_division_by_an_input_is_a_warning_until_our_backend_is_chosen(built):
    for name in ("divide", "portable_divide", "insisted"):
        assert "divides integers by input 'b'" in " ".join(built.report(name).warnings)
    assert (built.config("chosen").runtime, built.report("chosen").warnings) == (parameters.OUR_RUNTIME, ())


def test_the_config_names_the_inputs_that_must_not_be_empty(built):
    named = {name: built.parameters(name).get(parameters.NEVER_EMPTY) for name in awkward_onnx.GRAPHS}
    assert {name: json.loads(text) for name, text in named.items() if text} == {"lstm": ["x"], "einsum": ["x"]}


def test_a_declared_model_that_a_stage_could_crash_gets_our_backend(built):
    reports = built.outcomes["staged"].reports[1:]
    runtimes = [native_rules.read_config(built.repository / report.name).runtime for report in reports]
    assert runtimes == ["", parameters.OUR_RUNTIME]


def test_a_label_declared_with_one_row_is_batched(built):
    report = built.report("label_declared_one")
    assert (report.manifest.signatures[0].outputs[0].shape, report.max_batch_size > 0) == ((-1,), True)


def test_the_native_backend_gets_one_thread_unless_the_settings_give_more(built):
    threads = [
        built.parameters(name).get("intra_op_thread_count") for name in ("plain", "insisted", "chosen", "divide")
    ]
    assert threads == ["1", "2", "3", None]
    assert (built.config("insisted").runtime, built.config("insisted").instance_group[0].count) == ("", 3)


@pytest.mark.parametrize(("name", "threads"), [("default_plain", 0), ("chosen", 3)])
def test_our_backend_takes_only_a_thread_count_that_the_user_set(built, name, threads):
    deployment = Deployment({"backend": "onnxruntime"}, built.parameters(name), None, built.folder(name) / "1", None)
    assert deployment.load().session.get_session_options().intra_op_num_threads == threads


def test_a_gpu_computes_in_float32_and_does_not_search_exhaustively(built):
    assert [built.accelerators(name) for name in ("gpu", "tf32")] == [{"cuda": {"use_tf32": flag}} for flag in "01"]
    assert [built.parameters(name).get(parameters.TF32) for name in ("gpu", "tf32")] == [None, "1"]
    assert built.parameters("gpu")["cudnn_conv_algo_search"] == "1"


def test_tensorrt_gets_shape_profiles_and_a_cache_for_each_model(built):
    options = [built.accelerators(name)["tensorrt"] for name in ("tensorrt", "our_tensorrt", "unbounded")]
    assert [options[0][f"trt_profile_{bound}_shapes"] for bound in ("min", "opt", "max")] == [
        "x:1x2",
        "x:8x2",
        "x:64x2",
    ]
    assert ["trt_profile_max_shapes" in one for one in options] == [True, True, False]
    assert len({one["trt_engine_cache_prefix"] for one in options}) == 3
    assert "no known bounds" in " ".join(built.report("unbounded").notes)


def test_tensorrt_on_a_saved_model_needs_a_release_with_the_native_backend():
    def choose(**settings):
        return choose_backend(ServiceConfig("s", "", device="gpu", tensorrt=True, **settings), SAVEDMODEL, (), ())

    for settings in ({"target": Target.TRITONGATE}, {"triton_release": "25.07"}, {"backend": "tritongate"}):
        with pytest.raises(UserError, match="build without --tensorrt"):
            choose(**settings)
    assert not choose(target=Target.TRITONGATE, triton_release="25.02").ours
    assert "only up to 25.02" in " ".join(choose().warnings)


def test_the_build_works_with_the_release_s_own_onnx_runtime_as_in_our_image(tmp_path):
    sources = awkward_onnx.write(tmp_path, "new_ir", "new_opset", "divide", "new_op")
    arguments = ("--target", "tritongate", "--triton-release", "25.07", "-o", tmp_path / "repository")
    output = commands.run(
        "build", *sources, *arguments, status=1, env={"PYTHONPATH": str(native_rules.old_onnxruntime())}
    )
    assert "ONNX Runtime 1.22.0 cannot load it" in output
    assert "export it with opset 22" in output
    assert "to be certain" not in output
    assert sorted(path.name.partition(".")[0] for path in (tmp_path / "repository").iterdir()) == [
        "divide",
        "new_ir",
        "new_opset",
    ]
