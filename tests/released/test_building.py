"""Today's build reads the release's YAML files, build records and recording."""

import json
import shutil

import numpy as np
from numpy.random import _sfc64
from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from tests.released import stored
from tests.support import commands

RELEASED = stored.DATA / "repository"
FREE_KEYS = (*stored.FREE_KEYS, "max_batch_size", "enabled")
"""A later build may also decide otherwise on batching."""


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(repository):
    return {folder.name for folder in repository.iterdir()}


def accelerators(config):
    found = config.optimization.execution_accelerators.gpu_execution_accelerator
    return {one.name: dict(one.parameters) for one in found}


def scheduling(config):
    """The batch size, the delay in microseconds, the instances and the queue."""
    delay, queue = config.dynamic_batching.max_queue_delay_microseconds, manifest(config)["policy"]["max_queue"]
    return config.max_batch_size, delay, config.instance_group[0].count, queue


def manifest(config):
    return stored.parameter(config, "tritongate")


def test_a_rebuild_over_the_released_repository_loses_nothing(copy):
    repository = copy / "repository"
    commands.run("build", "repository.yaml", "-o", repository, cwd=copy)
    assert names(repository) == names(RELEASED)
    for old in RELEASED.iterdir():
        new = repository / old.name
        if not (old / "tritongate.json").exists():
            assert files(new) == files(old)
            continue
        assert files(new / "1").items() >= files(old / "1").items()
        records = [json.loads((folder / "tritongate.json").read_text()) for folder in (new, old)]
        stored.assert_keeps(*records, FREE_KEYS, at=old.name)
        configs = [stored.config(folder) for folder in (new, old)]
        for key in {"tritongate", "tritongate_servable"}.intersection(configs[1].parameters):
            stored.assert_keeps(*(stored.parameter(config, key) for config in configs), at=f"{old.name}/{key}")


def test_a_build_replaces_and_removes_released_models_of_its_own_service_only(copy):
    repository = copy / "repository"
    commands.run("build", "linear=exports/linear/2", "--warmup", "recording.jsonl", "-o", repository, cwd=copy)
    assert names(repository) == names(RELEASED) - {"linear.1.serving_default"}
    for name in names(repository) - {"linear.2.serving_default"}:
        assert files(repository / name) == files(RELEASED / name)
    warmups = files(repository / "linear.2.serving_default" / "warmup").values()
    assert np.float32([1, 2]).tobytes() in warmups  # The recording's first row.


def test_inspect_prints_the_released_json(copy):
    printed = commands.run("inspect", "repository.yaml", "--json", cwd=copy)
    stored.assert_keeps(json.loads(printed), stored.load("inspect.json"), FREE_KEYS)


def test_every_key_of_a_service_has_its_effect(copy):
    shutil.copyfile(_sfc64.__file__, copy / "ops.so")  # Any shared library will do as one that has no ops.
    commands.run("build", "--config", "every_service_key.yaml", "-o", "built", cwd=copy)
    built = {folder.name: stored.config(folder) for folder in (copy / "built").iterdir()}
    assert built.keys() == {
        *("picked.1.serving_default", "picked.2.serving_default", "linear.2.serving_default"),
        *("shop.3.serving_default", "shop.3.rank_any-e1fa0e8c", "padded.1.servable", "unpadded.1.servable"),
    }

    picked = built["picked.2.serving_default"]
    policy = {"token_required": True, "deadline_ms": 2500, "rate_limit": 50, "decompressor": "zstd", "eas_body": "onnx"}
    stored.assert_keeps(manifest(picked), {"labels": ["canary"], "policy": policy})
    assert scheduling(picked) == (12, 2000, 3, 7)
    assert picked.instance_group[0].kind == ModelInstanceGroup.KIND_GPU
    assert accelerators(picked) == {"tensorrt": {"precision_mode": "FP16"}}
    assert np.float32([1, 2]).tobytes() in files(copy / "built" / picked.name / "warmup").values()

    shop = built["shop.3.serving_default"]
    stored.assert_keeps(manifest(shop), {"default_signature": "rank:any", "policy": {"token_required": True}})
    assert scheduling(shop) == (6, 500, 2, 9)
    assert shop.model_operations.op_library_filename == [str(copy / "ops.so")]
    assert [shop.parameters[key].string_value for key in ("TF_GRAPH_TAG", "tritongate_packages")] == ["serve", "numpy"]

    assert scheduling(built["linear.2.serving_default"]) == (24, 1500, 1, 48)
    for name, size in (("padded", 2), ("unpadded", 3)):
        subgraph = {"model": "own_model", "batch_size": size, "padded": name == "padded"}
        binding = stored.parameter(built[f"{name}.1.servable"], "tritongate_servable")
        stored.assert_keeps(binding, {"models": {"swap": [subgraph]}})


def test_the_options_in_a_yaml_shape_the_build(copy):
    commands.run("build", "every_option.yaml", "-o", "built", cwd=copy)
    assert names(copy / "built") == {"linear.1.serving_default", "linear.2.serving_default"}
    folder = copy / "built" / "linear.1.serving_default"
    config = stored.config(folder)
    assert scheduling(config) == (24, 1500, 1, 48)
    assert accelerators(config) == {"tensorrt": {"precision_mode": "FP16"}}
    assert np.float32([1, 2]).tobytes() in files(folder / "warmup").values()
