"""Reads and writes files of requests, for `build`, `predict` and `compare`. Works with the base install."""

from tritongate_core.request_files.reading import read_samples, read_warmup
from tritongate_core.request_files.sample import Sample
from tritongate_core.request_files.tf_records import TF_SERVING_FILE

__all__ = ["TF_SERVING_FILE", "Sample", "read_samples", "read_warmup"]
