"""What `tritongate doctor` says of a machine that is not in order. The driver is a stand-in."""

import ctypes
import re

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tritongate import cli
from tritongate.doctor import frameworks, machine, repository
from tritongate.doctor.triton import Triton
from tritongate_core.contract import parameters
from tritongate_core.errors import UserError
from tritongate_core.manifest import Manifest, SignatureSpec, TensorSpec
from tritongate_core.tensor import DTYPES


class Driver:
    """The calls of libcuda that `doctor` makes."""

    def __init__(self, version=12090, capability=(7, 5), status=0):
        self.cuInit = lambda _: status
        self.cuGetErrorName = self._writes(b"CUDA_ERROR_NO_DEVICE", place=1)
        self.cuDriverGetVersion = self._writes(version)
        self.cuDeviceGetCount = self._writes(1)
        self.cuDeviceGet = self._writes(0)
        self.cuDeviceTotalMem_v2 = self._writes(16 << 30)
        self.cuDeviceGetName = lambda name, *_: setattr(name, "value", b"Tesla")
        self.cuDeviceGetAttribute = lambda out, key, _: self._writes(capability[key - 75])(out)

    @staticmethod
    def _writes(value, place=0):
        return lambda *arguments: setattr(arguments[place]._obj, "value", value)


@pytest.fixture
def examine(monkeypatch, capsys):
    """Runs `doctor` on a machine with no framework, and returns what it prints."""
    monkeypatch.setattr(frameworks.Framework, "is_installed", lambda _: False)
    load = ctypes.CDLL

    def run(driver):
        def library(name, *more, **options):
            if name != "libcuda.so.1":
                return load(name, *more, **options)
            return driver or load("libabsent.so")

        monkeypatch.setattr(ctypes, "CDLL", library)
        assert cli.run(cli.parse(["doctor", "--device", "GPU"])) == 1
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("driver", "line"),
    [
        (Driver(), r"ok +Driver .*CUDA 12\.9\nok +GPU +0: Tesla, 16384 MB, compute capability 7\.5\n"),
        (Driver(), r"FAIL +Frameworks +none is installed; run: pip install"),
        (None, r"FAIL +Driver .*install NVIDIA's driver, or .*--gpus all"),
        (Driver(version=11040), r"FAIL +Driver +it supports only CUDA 11\.4.*install driver"),
        (Driver(status=100), r"FAIL +Driver +cuInit failed with CUDA_ERROR_NO_DEVICE .*CUDA_VISIBLE_DEVICES"),
        (Driver(capability=(7, 0)), r"FAIL +GPU .*compute capability 7\.0, and 7\.5 is needed; use a T4"),
    ],
)
def test_each_finding_is_one_line_with_its_remedy(examine, driver, line):
    assert re.search(line, examine(driver))


def test_numpy_2_is_traced_to_its_folder(monkeypatch):
    monkeypatch.setattr(np, "__version__", "2.1.0")
    with pytest.raises(UserError, match=r"NumPy 2\.1\.0, which is in /.*PYTHONPATH"):
        machine.check_python()


def test_nvidias_triton_without_our_backends_gets_the_command_that_installs_them(tmp_path):
    with pytest.raises(UserError, match=re.escape(f"backends.install {tmp_path}/backends")):
        Triton(tmp_path / "bin" / "tritonserver").check()


def test_only_the_cuda_libraries_that_are_missing_are_named(tmp_path, monkeypatch):
    (tmp_path / "nvidia/one/lib").mkdir(parents=True)
    (tmp_path / "nvidia/one/lib/libwheel.so.1").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"^libabsent\.so\.1 cannot be found; install it$"):
        frameworks._require_libraries(["libwheel.so.1", "libm.so.6", "libabsent.so.1"], "install it")


@pytest.mark.parametrize(
    "spoil", [lambda right: right.astype(np.float16), lambda right: right * np.nan, lambda right: right[:0]]
)
def test_an_answer_in_lower_precision_or_without_values_fails(spoil):
    right = frameworks._expected().astype(np.float32)
    assert "is the CPU's" in frameworks.compare_with_cpu(right)
    with pytest.raises(UserError, match="its answer"):
        frameworks.compare_with_cpu(spoil(right))


def gpu(index=0, megabytes=1024, capability=(9, 0)):
    return machine.Gpu(index, "Card", megabytes << 20, capability)


@pytest.mark.parametrize("capability", [(10, 0), (12, 0)])
def test_a_gpu_that_is_newer_than_tensorflow_s_compiler_fails(capability):
    gpus = [gpu(), gpu(1, capability=capability)]
    frameworks.require_compiler_for(gpus[:1], "12.5.1")
    frameworks.require_compiler_for(gpus, "12.10")
    with pytest.raises(UserError, match=r"CUDA 12\.5\.1, so it cannot compile kernels for GPU 1: .*H100 or older"):
        frameworks.require_compiler_for(gpus, "12.5.1")


def write_model(folder, *, weights_mb=0, cap_mb=0, **group):
    """A full batch of it takes 8 MB in, and as much out."""
    rows = (TensorSpec("x", DTYPES["float32"], (-1, 512, 512)),)
    signature = SignatureSpec({"s": "predict"}, rows, rows, max_batch_size=8)
    config = ModelConfig(backend="tensorflow", instance_group=[group])
    config.parameters[parameters.MANIFEST].string_value = Manifest("m", 1, (signature,), "s", (), packed=True).dumps()
    if cap_mb:
        config.parameters[parameters.GPU_MEMORY].string_value = str(cap_mb << 20)
    folder.mkdir()
    (folder / "config.pbtxt").write_text(text_format.MessageToString(config))
    with (folder / "weights").open("wb") as file:
        file.truncate(weights_mb << 20)


def test_shared_memory_must_hold_a_full_batch_of_each_instance_and_a_reload(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="holds no model"):
        repository.check_shared_memory(tmp_path)
    write_model(tmp_path / "m.1", count=3)
    monkeypatch.setattr(repository.preflight, "check_shared_memory", lambda: 80 << 20)
    assert "need about 80 MB" in repository.check_shared_memory(tmp_path)
    monkeypatch.setattr(repository.preflight, "check_shared_memory", lambda: 64 << 20)
    with pytest.raises(UserError, match=r"about 80 MB, and 64 MB are free; .*--shm-size"):
        repository.check_shared_memory(tmp_path)


def test_each_gpu_must_hold_the_instances_that_are_placed_on_it(tmp_path):
    write_model(tmp_path / "everywhere.1", kind="KIND_GPU", weights_mb=100)
    write_model(tmp_path / "capped.1", kind="KIND_GPU", weights_mb=9000, cap_mb=200, gpus=[1], count=2)
    write_model(tmp_path / "on_cpu.1", kind="KIND_CPU", weights_mb=9000)
    found = repository.check_gpu_memory(tmp_path, [gpu(), gpu(1, 2048)])
    assert found == "GPU 0 needs at least 356 of its 1024 MB; GPU 1 needs at least 1268 of its 2048 MB"
    with pytest.raises(UserError, match="GPU 1 needs at least 1268 of its 1024 MB; spread the services"):
        repository.check_gpu_memory(tmp_path, [gpu(), gpu(1)])
    with pytest.raises(UserError, match=r"capped\.1 is placed on GPU 1, which is absent"):
        repository.check_gpu_memory(tmp_path, [gpu()])
