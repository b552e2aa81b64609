"""Real requests, in the files that users keep them in: for `build`, `predict` and `compare`. Needs no extra."""

from tritongate_core.request_files.reading import read_samples, read_warmup
from tritongate_core.request_files.sample import Sample
from tritongate_core.request_files.tf_serving_logs import TF_SERVING_FILE

__all__ = ["TF_SERVING_FILE", "Sample", "read_samples", "read_warmup"]
