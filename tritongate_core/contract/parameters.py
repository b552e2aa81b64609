"""The keys of a Triton config's `parameters` and of a request's, and the stamp that ties a request to a config."""

import zlib

# In a model's config. The two that start with TF_ are the native TensorFlow backend's own.
MANIFEST = "tritongate"
BINDING = "tritongate_servable"
PACKAGES = "tritongate_packages"
NEVER_EMPTY = "tritongate_never_empty"
"""A JSON list of the inputs that must hold at least one value, or the framework may crash."""
TF32 = "tritongate_tf32"
DEFAULT_THREADS = "tritongate_default_threads"
"""Set if the config's thread count is only for the native backend, whose idle threads spin. Ours then ignores it."""
SIGNATURE = "TF_SIGNATURE_DEF"
TAGS = "TF_GRAPH_TAG"

OUR_RUNTIME = "model.py"
"""The `runtime` of a config that runs on one of our backends."""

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
