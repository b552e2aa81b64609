"""What Triton tells a model instance as it starts: the config, the model's folder and the device."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritongate_core.contract import parameters as keys
from tritongate_core.manifest import Manifest, ManifestError, Policy
from tritongate_core.model_formats import BY_BACKEND
from tritongate_core.tensor import CONFIG_DTYPES, Arrays, Tensor, to_array

from .runner import LoadedExport, Loader, LoadError, Runtime, gpu_memory_advice, import_framework_module


@dataclass(frozen=True)
class Deployment:
    config: Mapping[str, Any]
    """Triton's ModelConfig, as JSON."""
    parameters: Mapping[str, str]
    manifest: Manifest | None
    """None for a model that we did not build."""
    version_folder: Path
    gpu: int | None

    @staticmethod
    def from_triton(args: Mapping[str, str]) -> "Deployment":
        """`args` is what Triton passes to `initialize`."""
        config = json.loads(args["model_config"])
        parameters = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
        text = parameters.get(keys.MANIFEST)
        try:
            manifest = Manifest.loads(text, config["max_batch_size"]) if text else None
        except ManifestError as error:
            raise LoadError(str(error)) from None
        gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        return Deployment(config, parameters, manifest, Path(args["model_repository"], args["model_version"]), gpu)

    @property
    def stamp(self) -> str:
        return keys.stamp(self.config["max_batch_size"], self.parameters.get(keys.MANIFEST, ""))

    @property
    def deadline_ms(self) -> int | None:
        """A stateful graph gets at least the default, so that editing a shorter deadline need not reset its state."""
        if self.manifest and self.manifest.stateful:
            return max(self.manifest.policy.deadline_ms, Policy().deadline_ms)
        return self.manifest.policy.deadline_ms if self.manifest else None

    def warm_up_inputs(self, sample: Mapping[str, Any]) -> Arrays:
        """One row of a sample in the config's `model_warmup`, as Triton would hand it over."""
        reshapes = {entry["name"]: entry["reshape"]["shape"] for entry in self.config["input"] if "reshape" in entry}
        rows = (1,) if self.config["max_batch_size"] else ()
        inputs = {}
        for name, entry in sample["inputs"].items():
            data = (self.version_folder.parent / "warmup" / entry["input_data_file"]).read_bytes()
            shape = (*rows, *map(int, reshapes.get(name, entry["dims"])))
            inputs[name] = to_array(Tensor(CONFIG_DTYPES[entry["data_type"]], shape, data)).copy()
        return inputs

    def load(self) -> LoadedExport:
        """Load the export with its framework. Only that framework is imported."""
        model_format = BY_BACKEND[self.config["backend"]]
        load: Loader = import_framework_module(f"{__package__}.{model_format.backend}_runner").load
        path = self.version_folder / (self.config.get("default_model_filename") or model_format.filename)
        # The runner gets the accelerator's shape profiles and engine cache among the parameters.
        parameters = {**self._accelerators.get("tensorrt", {}), **self.parameters}
        try:
            return load(path, self._runtime(model_format.threads_parameter), parameters)
        except LoadError as error:
            if self.gpu is not None and (advice := gpu_memory_advice(error)):
                raise LoadError(advice) from error
            raise

    @property
    def _accelerators(self) -> dict[str, dict[str, str]]:
        listed = self.config.get("optimization", {}).get("execution_accelerators", {})
        return {one["name"]: one.get("parameters", {}) for one in listed.get("gpu_execution_accelerator", [])}

    def _runtime(self, threads_parameter: str) -> Runtime:
        accelerators = self._accelerators
        half = accelerators.get("tensorrt", {}).get("precision_mode") == "FP16"
        return Runtime(
            gpu=self.gpu,
            tensorrt="tensorrt" in accelerators,
            mixed_precision=half or "auto_mixed_precision" in accelerators,
            tf32=self.parameters.get(keys.TF32) == "1",
            gpu_bytes=int(self.parameters.get(keys.GPU_MEMORY, 0)),
            op_libraries=tuple(self.config.get("model_operations", {}).get("op_library_filename", [])),
            packages=tuple(filter(None, self.parameters.get(keys.PACKAGES, "").split(","))),
            threads=0 if keys.DEFAULT_THREADS in self.parameters else int(self.parameters.get(threads_parameter, 0)),
            never_empty=tuple(json.loads(self.parameters.get(keys.NEVER_EMPTY, "[]"))),
        )
