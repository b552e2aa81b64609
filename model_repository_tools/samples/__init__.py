"""Real requests, in the files that users keep them in: for `build`, `predict` and `compare`. Needs no extra."""

from model_repository_tools.samples.reading import read_samples, read_warmup
from model_repository_tools.samples.sample import Sample
from model_repository_tools.samples.tf_serving_logs import TF_SERVING_FILE

__all__ = ["TF_SERVING_FILE", "Sample", "read_samples", "read_warmup"]
