"""The keys of a Triton config's `parameters` and of a request's, and the stamp that ties a request to a config."""

import base64
import contextlib
import zlib

# In a model's config. The two that start with TF_ are the native TensorFlow backend's own.
MANIFEST = "tritongate"
BINDING = "tritongate_servable"
PACKAGES = "tritongate_packages"
NEVER_EMPTY = "tritongate_never_empty"
"""A JSON list of the inputs that must hold at least one value, or the framework may crash."""
OPTIMIZE = "tritongate_optimize"
"""A JSON list of the signatures whose graphs our TensorFlow backend may rewrite as it loads them."""
GPU_MEMORY = "gpu_mem_limit"
"""The bytes that an instance may take. The native ONNX backend reads it too."""
TF32 = "tritongate_tf32"
DEFAULT_THREADS = "tritongate_default_threads"
"""Set if the config's thread count is only for the native backend, whose idle threads spin. Ours then ignores it."""
SIGNATURE = "TF_SIGNATURE_DEF"
TAGS = "TF_GRAPH_TAG"

OUR_RUNTIME = "model.py"
"""The `runtime` of a config that runs on one of our backends."""

_AMENDMENT = "tritongate_manifest_"

# In a request.
ENVELOPE = "tritongate_shapes"
STAMP = "tritongate_stamp"

STALE_STAMP_ERROR = "the model has been replaced; read its config again"
"""A backend's whole error text for a request with another config's stamp.

A Triton error has no field for a cause, so this exact text is the cause. It must never be reworded.
"""


def stamp(max_batch_size: int, manifest: str) -> str:
    """Tells one config from another under the same model name. `manifest` is the parameter's text.

    Triton does not report that a model was reloaded. A gateway with an outdated config could then merge requests for a
    graph that may no longer be batched. So it stamps each call with the config that it read, and our backends refuse a
    call with any other stamp.
    """
    return f"{zlib.crc32(f'{max_batch_size} {manifest}'.encode()):08x}"


def amendment(manifest: str) -> str:
    """A name for a running model's first instance group that carries a newer manifest, for the gateway to read instead.

    Triton starts a model's process again for any change to its config's parameters, and a graph then loses its state.
    It applies a change to the instance groups in place. The parameter, and so the stamp, stay as they were.
    """
    return _AMENDMENT + base64.urlsafe_b64encode(zlib.compress(manifest.encode())).decode()


def read_amendment(group_name: str) -> str:
    """The manifest in such a name, or "" for any other name."""
    if group_name.startswith(_AMENDMENT):
        with contextlib.suppress(ValueError, zlib.error):  # Triton names a group after its model, which may start so.
            return zlib.decompress(base64.urlsafe_b64decode(group_name.removeprefix(_AMENDMENT))).decode()
    return ""
