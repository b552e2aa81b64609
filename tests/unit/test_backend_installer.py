import subprocess
import sys

import pytest

OURS = ("tensorflow", "onnxruntime", "mindir", "servable", "tritongate_tensorflow", "tritongate_onnxruntime")


@pytest.fixture
def backends(tmp_path):
    (tmp_path / "python").mkdir()
    return tmp_path


def install(directory):
    command = [sys.executable, "-m", "model_repository_tools.backends.install", directory]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return dict(line.split(": ", 1) for line in printed.splitlines())


def test_a_second_run_changes_nothing(backends):
    assert install(backends) == dict.fromkeys(OURS, "installed")
    assert install(backends) == dict.fromkeys(OURS, "already up to date")
    assert sorted(path.name for path in backends.iterdir()) == sorted([*OURS, "python"])


def test_an_earlier_installation_is_replaced_whole_and_a_native_backend_is_kept(backends):
    (backends / "tensorflow/tritongate_backends").mkdir(parents=True)
    (backends / "tensorflow/tritongate_backends/stamps.py").write_text("old")
    (backends / "tensorflow/model.py").write_text("old")
    (backends / "onnxruntime").mkdir()
    (backends / "onnxruntime/libtriton_onnxruntime.so").write_text("native")
    outcomes = install(backends)
    assert outcomes["tensorflow"].startswith("upgraded") and outcomes["onnxruntime"].startswith("left alone")
    assert outcomes["tritongate_onnxruntime"] == "installed"
    assert not (backends / "tensorflow/tritongate_backends/stamps.py").exists()
    assert (backends / "tensorflow/model.py").read_text() == (backends / "servable/model.py").read_text()
    assert (backends / "onnxruntime/libtriton_onnxruntime.so").read_text() == "native"


def test_somebody_elses_python_backend_is_left_alone(backends):
    (backends / "tensorflow").mkdir()
    (backends / "tensorflow/model.py").write_text("theirs")
    assert install(backends)["tensorflow"].startswith("left alone")
    assert [path.read_text() for path in (backends / "tensorflow").iterdir()] == ["theirs"]


def test_an_installed_backend_carries_all_of_our_code_that_it_imports(backends):
    install(backends)
    script = (
        "import sys, types; sys.modules['triton_python_backend_utils'] = types.ModuleType('absent outside Triton')\n"
        "import runpy; runpy.run_path(sys.argv[1])\n"
        "import tritongate_backends.servable.servable_model\n"
        "print(*(m.__file__ for name, m in sys.modules.items() if name.startswith(('tritongate', 'model_repo'))))"
    )
    command = [sys.executable, "-c", script, backends / "servable/model.py"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.count(".py") == printed.count(str(backends / "servable")) > 10
