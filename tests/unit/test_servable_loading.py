"""Importing a servable_config.py, and finding what must travel with it."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

from model_repository_tools.backends.runner import LoadError
from model_repository_tools.servable_build.contents import find_files
from model_repository_tools.servable_build.declared import find_model
from model_repository_tools.sources.arguments import read_arguments
from model_repository_tools.sources.exports import find_exports
from model_repository_tools.sources.service import Distributed, ServiceConfig, Versions
from tests.support.servables import loaded, write_servable
from tritongate_core.errors import UserError

METHOD = "@register.register_method('y')\ndef m(x):\n    "
ECHO = METHOD + "return x\n"
LEGACY = "register.declare_servable('a', 'MindIR')\n" + METHOD


def define(tmp_path, source, files=None, name="s"):
    write_servable(tmp_path / name, source, files)
    with loaded(tmp_path, name) as registry:
        return registry.definition


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("x = (", 3, "SyntaxError"),
        ("from mindspore_serving import log", 3, "a servable can use only register"),
        (METHOD + "return x + 1", 5, "only connects stages"),
        (METHOD + "return x.shape", 5, "only connects stages"),
        ("import absent_package", 3, "install it in this environment"),
        ("import mindspore_serving.client", 3, "only register and distributed"),
        ("open('../labels.txt')", 3, "keep the file in the servable's folder"),
        ("register.PipelineServable(servable_name='s', method='m')", 3, "a stage function that calls model.call("),
        ("from mindspore_serving.server.register import register_pipeline as p\n@p('y')\ndef m(x): 0", 4, "only in"),
        (LEGACY + "y = register.call_servable(x, subgraph=1)", 6, "model.call(..., subgraph=N)"),
        ("raise SystemExit(2)", 3, "calls sys.exit(2)"),
        ("register.declare_model('a', 'TFLite')", 3, "model_format must be one of"),
        ("register.declare_model('a', 'OM', with_batch_dim=1)", 3, "with_batch_dim must be True or False"),
        ("register.declare_model('a', 'om')\nregister.declare_model(['b', 'a'], 'om')", 4, "declared already"),
        ("register.declare_model('a', 'om').call(1)", 3, "only be called inside a stage"),
        ("register.Context(threads=2)", 3, "an option of Context must be one of"),
        ("register.register_method(['y', 'y'])", 3, "free of repeats"),
        ("register.add_stage('argmax_cpp', outputs_count=1)", 3, "under @register_method"),
        (ECHO + ECHO, 6, "there is a method m already"),
        (ECHO.replace("(x)", "(*x)"), 3, "variadic positional parameter x"),
        (METHOD + "return x, x", 3, "returns 2 values, but output_names has 1"),
        (METHOD + "pass", 3, "what method m returns must be"),
        (METHOD + "return register.add_stage(lambda a, b: a, x, 5, outputs_count=1)", 5, "not 5"),
        (METHOD + "return register.add_stage(lambda a, b: a, x, outputs_count=1)", 5, "has 2 parameters"),
        (METHOD + "return register.add_stage(abs, x, outputs_count=1)", 5, "must be a plain function"),
        (METHOD + "return [register.add_stage(lambda a: a, x, outputs_count=n) for n in (1, 2)]", 5, "2 outputs here"),
        (METHOD + "y = register.call_servable(x)", 5, "exactly one model"),
        (LEGACY + "return register.call_servable(x)", 6, "write `x = call_servable(...)`"),
        (
            "import mindspore_serving.server as s\nregister.declare_model('a', 'om')\n"
            "s.distributed.declare_servable(8, 1)",
            5,
            "only model",
        ),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, source, line, message):
    with pytest.raises(LoadError) as raised:
        define(tmp_path, source)
    assert str(raised.value).startswith(f"s/servable_config.py, line {line}: ") and message in str(raised.value)


def test_a_mistake_in_another_module_is_placed_there(tmp_path):
    with pytest.raises(LoadError, match=r"^s/helper.py, line 2: ZeroDivisionError"):
        define(tmp_path, "from . import helper", {"helper.py": "\n1 / 0"})


def test_a_servable_needs_a_method(tmp_path):
    with pytest.raises(LoadError, match="has no method"):
        define(tmp_path, "")


def test_contexts_options_and_legacy_counts_are_read(tmp_path):
    definition = define(
        tmp_path,
        """
        context = register.Context(thread_num=3, thread_affinity_core_list=[0, 1], enable_parallel=True)
        context.append_device_info(register.GPUDeviceInfo(precision_mode="fp16"))
        context.append_device_info(register.AscendDeviceInfo(input_format="NCHW", input_shape="x:1,2"))
        register.declare_model("a", "mindir_LITE", False, register.AclOptions(), [1], context)
        @register.register_method(["p", "q"])
        def m(x):
            a, b, c = register.call_preprocess_pipeline(lambda instances: instances, x)
            p, q = register.call_servable(a, c)
            return q, p
        """,
    )
    assert (definition.models["a"].threads, definition.models["a"].shared_inputs) == (3, ())
    stages = [(stage.inputs, stage.outputs_count, stage.batch_size) for stage in definition.methods["m"].stages]
    assert (stages, definition.methods["m"].outputs) == ([((0,), 3, 0), ((1, 3), 2, None)], (5, 4))


@pytest.mark.parametrize("option", ["insert_op_cfg_path='aipp.cfg'", "output_type='FP16'"])
def test_an_option_that_changes_answers_on_ascend_gets_a_warning(tmp_path, option):
    definition = define(tmp_path, f"register.declare_model('a', 'om', options=register.AclOptions({option}))\n{ECHO}")
    assert "do that in a stage function" in definition.notes[0]


def test_a_servable_for_mindspore_serving_1_2_is_read(tmp_path):
    head = "from mindspore_serving.worker import distributed, register\nregister.GpuOptions(enable_trt_infer=True)\n"
    body = "distributed.declare_distributed_servable(8, 1)\n" + METHOD + "y = register.call_servable(x)\n    return y"
    assert [stage.kind for stage in define(tmp_path, head + body).methods["m"].stages] == ["model"]


@pytest.mark.parametrize(("given", "expected"), [("0", ()), ("(0,)", (0,)), ("1", (1,))])
def test_a_bare_0_marks_no_input_as_in_the_original(tmp_path, given, expected):
    source = f"register.declare_model('a', 'MindIR', without_batch_dim_inputs={given})\n{ECHO}"
    assert define(tmp_path, source).models["a"].shared_inputs == expected


def test_of_two_functions_with_one_name_the_later_runs_and_a_note_says_so(tmp_path):
    stage = "register.add_stage(lambda a: {}, x, outputs_count=1)"
    definition = define(tmp_path, f"{METHOD}{stage.format(1)}\n    return {stage.format(2)}")
    assert definition.functions["<lambda>"](0) == 2 and "line 6" in definition.notes[0]


def test_the_code_sees_the_original_server_s_names_and_leaves_no_bytecode(tmp_path):
    source = "import os, shop.words, common\nassert __name__ == 'shop.servable_config' and os.path.isdir('shop')\n"
    define(tmp_path, source + ECHO, {"words.py": "", "../common.py": ""}, "shop")
    assert not list(tmp_path.rglob("*.pyc"))


@pytest.mark.parametrize("name", ["json", "pytest", "bert-v1.5"])
def test_any_folder_name_will_do(tmp_path, name):
    assert define(tmp_path, "from . import words\n" + ECHO, {"words.py": ""}, name).name == name


def test_a_config_saved_on_windows_is_read(tmp_path):
    config = (
        write_servable(tmp_path / "s", LEGACY + "y = register.call_servable(x)\n    return y") / "servable_config.py"
    )
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    with loaded(tmp_path, "s") as registry:
        assert list(registry.definition.methods) == ["m"]


def exports(tmp_path, path, **settings):
    return find_exports(ServiceConfig("named", str(path), **settings), path, tmp_path / "unpacked", 1 << 20)[0]


def test_versions_are_the_positive_numbered_folders_or_else_1(tmp_path):
    folder = write_servable(tmp_path / "s", ECHO)
    assert [(export.version, export.format, export.name) for export in exports(tmp_path, folder)] == [
        (1, "servable", "s")
    ]
    assert [export.version for export in exports(tmp_path, folder, versions=Versions(0, (1, 3)))] == [1, 3]
    for name in ("0", "3", "10", "v11"):
        (folder / name).mkdir()
    assert [export.version for export in exports(tmp_path, folder, versions=Versions(None))] == [3, 10]
    for path, version in ((tmp_path, 10), (folder / "servable_config.py", 10), (folder / "3", 3)):
        assert [(export.version, export.name) for export in exports(tmp_path, path)] == [(version, "s")]
    assert [read_arguments([str(folder / part)])[0][0].name for part in ("3", "servable_config.py")] == ["s", "s"]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize(("root", "name"), [("source", "s"), ("source/s", "named")])
def test_an_archive_keeps_its_folder_s_name_and_its_empty_versions(tmp_path, kind, root, name):
    (write_servable(tmp_path / "source/s", ECHO) / "4").mkdir()
    (export,) = exports(tmp_path, tmp_path / shutil.make_archive(tmp_path / "packed", kind, tmp_path / root))
    assert (export.version, export.name) == (4, name)


def test_a_version_takes_along_its_files_and_the_modules_that_it_imports(tmp_path):
    wanted = {
        "labels.txt": "",
        "1/vocabulary.txt": "",
        "2/a.onnx": "",
        "../lazy.py": "import importlib; importlib.import_module('common.deep')",
        "../common/deep.py": "",
        "../common/table.csv": "",
    }
    unwanted = ["1/a.onnx", "1/b/saved_model.pb", "__pycache__/x.pyc", "../unused.py", "../json.py", "env/pyvenv.cfg"]
    folder = write_servable(tmp_path / "s", "import json\ndef f(): import lazy", wanted | dict.fromkeys(unwanted, ""))
    (folder / "loop").symlink_to(folder)
    (export,) = exports(tmp_path, folder)
    expected = {f"s/{name}".removeprefix("s/../") for name in (*wanted, "servable_config.py")}
    assert set(find_files(export, 1 << 20)) == expected
    with pytest.raises(UserError, match="--max-source-mb"):
        find_files(export, 10)


@pytest.mark.parametrize(
    ("declared", "present", "found"),
    [
        ("a.mindir", "a.mindir a.ONNX", ("a.ONNX", "onnx")),
        ("a.v2.om", "a.v2.onnx", ("a.v2.onnx", "onnx")),
        ("a.mindir", "a.mindir a/saved_model.pb", ("a", "savedmodel")),
        ("sub\\a", "sub/a/saved_model.pb sub/a.onnx", ("a", "savedmodel")),
        ("a.mindir", "b.onnx", "there is no s/1/a.mindir, nor a.onnx"),
        ("a.om", "a.om", "export its network as s/1/a.onnx"),
        ("../../a.onnx", "../../a.onnx", "outside the servable"),
        ("a.mindir", "a.mindir", r"convert_model\('s/1/a.mindir', 's/1/a.onnx', 'ONNX'\).*\[mindir\]"),
    ],
)
def test_a_declared_model_is_found_or_the_message_says_what_to_do(tmp_path, monkeypatch, declared, present, found):
    monkeypatch.setitem(sys.modules, "mindspore", None)
    folder = write_servable(tmp_path / "s", "", {f"1/{name}": "" for name in present.split()}) / "1"
    if isinstance(found, str):
        with pytest.raises(UserError, match=found):
            find_model(folder, declared)
    else:
        path, kind = find_model(folder, declared)
        assert (path.name, kind) == found


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("model: m, inputs: x, outputs: [y, z], Max-Batch-Size: '8'", Distributed("m", ("x",), ("y", "z"), 8)),
        ("inputs: x, outputs: y", "distributed.model: missing"),
        ("model: m, outputs: y", "distributed.inputs: list the names"),
        ("model: m, inputs: x, outputs: y, batch_size: 2, max_batch_size: 2", "either it or max_batch_size"),
        ("modle: m", "did you mean model"),
    ],
)
def test_the_yaml_binds_a_distributed_model(tmp_path, keys, expected):
    (tmp_path / "fleet.yaml").write_text(f"services: [{{source: s, distributed: {{{keys}}}}}]")
    services, faults = read_arguments([str(tmp_path / "fleet.yaml")])
    assert expected in str(faults[0]) if isinstance(expected, str) else services[0].distributed == expected


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_an_archive_keeps_a_servable_s_programs_and_empty_folders(tmp_path, kind):
    folder = write_servable(tmp_path / "s", ECHO, {"tool": ""})
    (folder / "tool").chmod(0o700)
    (folder / "logs").mkdir()
    (export,) = exports(tmp_path, Path(shutil.make_archive(tmp_path / "packed", kind, tmp_path, "s")))
    files = find_files(export, 1 << 20)
    assert [name for name, path in files.items() if os.access(path, os.X_OK)] == ["s/logs", "s/tool"]


@pytest.mark.parametrize("encoding", ["utf-16", "gbk"])
def test_a_config_that_python_cannot_decode_is_to_be_saved_as_utf_8(tmp_path, encoding):
    (write_servable(tmp_path / "s", "") / "servable_config.py").write_text("label = '中文'", encoding)
    with pytest.raises(LoadError, match="save the file as UTF-8"), loaded(tmp_path, "s"):
        pass


@pytest.mark.skipif(bool(importlib.util.find_spec("mindspore")), reason="MindSpore itself is installed")
def test_a_name_that_only_mindspore_has_points_to_the_extra(tmp_path):
    with pytest.raises(LoadError, match=r"'Tensor' from 'mindspore'; install Tritongate with its \[mindir\] extra"):
        define(tmp_path, "from mindspore import Tensor")
