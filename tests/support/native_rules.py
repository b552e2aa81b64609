"""The rules that Triton's core and its native TensorFlow and ONNX Runtime backends hold a model to.

They come from reading those backends' source. The model is read here with the framework itself, not through
Tritongate, so that the check is independent of the build.
"""

import functools
import math
import struct

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from tests.support import environments

_SIZES = {"BOOL": 1, "INT8": 1, "UINT8": 1, "FP16": 2, "INT16": 2, "UINT16": 2, "FP32": 4, "INT32": 4, "UINT32": 4}
_ONNX_TYPES = {"float": "float32", "double": "float64"}


def read_config(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), triton.ModelConfig())


def check_core(folder):
    config = read_config(folder)
    assert config.name == folder.name
    assert (config.platform, config.backend) in {
        ("tensorflow_savedmodel", "tensorflow"),
        ("onnxruntime_onnx", "onnxruntime"),
    }
    assert (folder / "1" / config.default_model_filename).exists()
    assert config.HasField("dynamic_batching") == (config.max_batch_size > 0)
    assert [group.count > 0 for group in config.instance_group] == [True]
    for tensor in (*config.input, *config.output):
        assert tensor.dims
        assert all(size == -1 or size > 0 for size in tensor.dims)
        if tensor.HasField("reshape"):
            assert (config.max_batch_size > 0, list(tensor.dims), list(tensor.reshape.shape)) == (True, [1], [])
    assert not (config.max_batch_size and any(tensor.optional for tensor in config.input))
    for warmup in config.model_warmup:
        _check_warmup(folder, config, warmup)


def _check_warmup(folder, config, warmup):
    assert 1 <= warmup.batch_size <= max(config.max_batch_size, 1)
    assert {t.name for t in config.input if not t.optional} <= set(warmup.inputs) <= {t.name for t in config.input}
    for tensor in (tensor for tensor in config.input if tensor.name in warmup.inputs):
        given = warmup.inputs[tensor.name]
        assert given.data_type == tensor.data_type
        assert all(size > 0 and dim in (-1, size) for size, dim in zip(given.dims, tensor.dims, strict=True))
        data = (folder / "warmup" / given.input_data_file).read_bytes()
        end = 0
        if tensor.data_type == triton.TYPE_STRING:
            for _ in range(math.prod(given.dims)):
                end += 4 + struct.unpack_from("<I", data, end)[0]
        else:
            end = math.prod(given.dims) * _SIZES.get(triton.DataType.Name(tensor.data_type)[5:], 8)
        assert len(data) == end


def check_backends(folders):
    """ONNX models are loaded by the ONNX Runtime of our default release, all in one process."""
    configs = {folder: read_config(folder) for folder in folders}
    artifacts = {folder: folder / "1" / config.default_model_filename for folder, config in configs.items()}
    onnx = [folder for folder, config in configs.items() if config.backend == "onnxruntime"]
    loaded = dict(zip(onnx, load_onnx([artifacts[folder] for folder in onnx]), strict=True))
    for folder, config in configs.items():
        assert "error" not in loaded.get(folder, {}), (folder.name, loaded[folder])
        _check_tensors(config, *(_onnx(loaded[folder]) if folder in loaded else _tensorflow(artifacts[folder], config)))


def load_onnx(artifacts):
    """For each, its "inputs" and "outputs" as ONNX Runtime 1.22 sees them, or its "error"."""
    paths = [str(path / "model.onnx" if path.is_dir() else path) for path in artifacts]
    return environments.drive(_python(), "onnxruntime_driver.py", paths) if paths else []


@functools.cache
def _python():
    return environments.python_with("onnxruntime", "--no-deps onnxruntime==1.22.0 numpy<2")


def old_onnxruntime():
    """A folder that makes a build use ONNX Runtime 1.22, as in our image, when it is on PYTHONPATH."""
    return max(_python().parents[1].glob("lib/python3.*/site-packages"))


def _check_tensors(config, inputs, outputs):
    assert {tensor.name for tensor in config.input} == set(inputs)
    assert {tensor.name for tensor in config.output} == set(outputs)
    for tensors, declared in ((config.input, inputs), (config.output, outputs)):
        for tensor in tensors:
            dtype, shape = declared[tensor.name]
            assert triton.DataType.Name(tensor.data_type) == "TYPE_" + dtype.upper().replace("FLOAT", "FP")
            dims = list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)
            assert ([-1, *dims] if config.max_batch_size else dims) == (shape or [1]), (config.name, tensor.name)


def _tensorflow(artifact, config):
    import tensorflow as tf
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    graphs = SavedModel.FromString((artifact / "saved_model.pb").read_bytes()).meta_graphs
    (graph,) = [g for g in graphs if list(g.meta_info_def.tags) == [config.parameters["TF_GRAPH_TAG"].string_value]]
    name = config.parameters["TF_SIGNATURE_DEF"].string_value
    assert name in graph.signature_def  # Otherwise the backend silently takes another.

    def declared(infos):
        return {k: (tf.as_dtype(v.dtype).name, [dim.size for dim in v.tensor_shape.dim]) for k, v in infos.items()}

    return declared(graph.signature_def[name].inputs), declared(graph.signature_def[name].outputs)


def _onnx(loaded):
    def declared(arguments):
        assert all(kind.startswith("tensor(") for kind, _ in arguments.values())
        assert ["tensor(string)", []] not in arguments.values()  # The backend cannot carry a scalar string.
        return {
            name: (_ONNX_TYPES.get(kind[7:-1], kind[7:-1]), [n if isinstance(n, int) else -1 for n in shape])
            for name, (kind, shape) in arguments.items()
        }

    return declared(loaded["inputs"]), declared(loaded["outputs"])
