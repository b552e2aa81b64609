"""Registers the ops that a graph needs beyond TensorFlow's own, and names the remedy for one that cannot run here."""

import importlib.util
import re
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

from .runner import LoadError, Runtime, import_packages
from .tensorflow_graph import error_text, used_ops

_RELEASE = ".".join(tf.__version__.split(".")[:2])
_NAME_IT = "name it under `packages` or `op_libraries` in the YAML"
_NO_KERNEL = re.compile(r"No OpKernel was registered to support Op '([\w>]+)'|No registered '([\w>]+)' OpKernel")


@dataclass(frozen=True)
class _LinkedPackage:
    """Ops that TensorFlow Serving has built in, so that its users have never had to name their package."""

    title: str
    name: str
    ops: str
    """A pattern for the start of their names."""


_LINKED_PACKAGES = (
    _LinkedPackage(
        "TensorFlow Text",
        "tensorflow-text",
        r"TFText>|(TF)?Sentencepiece|(Fast)?Wordpiece|FastBertNormalize|CaseFoldUTF8|NormalizeUTF8|FindSourceOffsets"
        r"|(Whitespace|UnicodeScript|SplitMerge)Tokenize|RegexSplitWithOffsets|SentenceFragments|TokenizerFromLogits"
        r"|ConstrainedSequence|MaxSpanningTree|RougeL",
    ),
    _LinkedPackage("the ops of YDF and Decision Forests", "ydf-tf", "SimpleML"),
)
# What to do about an op that cannot run here, by a pattern for the start of its name.
_REMEDIES = {
    r"BoostedTrees|IsBoostedTrees|TensorForest|(Decision|Gradient)Tree|TreePredictions": (
        "TensorFlow has dropped its tree Estimators. Train it again with YDF, or keep it on its present server"
    ),
    r"GatherTree|SparseFeatureCross|ImageProjectiveTransform|Resampler|WALS|SkipGramGenerate": (
        "TensorFlow 2 has dropped tf.contrib, where it came from. Export without it, or keep it on its present server"
    ),
    "TRTEngineOp": "its wheels have no TensorRT. Serve the export from which this one was converted",
    r"Kv(Var|Resource)|InitializeKv": (
        "only PAI-TensorFlow and DeepRec have embedding variables. Export it with ordinary variables"
    ),
    "Scann>": f"install a ScaNN that is built for TensorFlow {_RELEASE} and {_NAME_IT}, or export a brute-force search",
    "TFRA>": f"build TensorFlow Recommenders Addons for TensorFlow {_RELEASE} and {_NAME_IT}, or export plain tables",
    "Addons>": f"build TensorFlow Addons for TensorFlow {_RELEASE} and {_NAME_IT}, or export without the op",
}


def register_ops(graph_def: Any, runtime: Runtime) -> None:
    import_packages(runtime.packages, f"TensorFlow {_RELEASE}")
    for library in runtime.op_libraries:
        try:
            tf.load_op_library(library)
        except tf.errors.OpError as error:
            raise LoadError(
                f"the op library {library} cannot be loaded ({error.message}); build it for TensorFlow {tf.__version__}"
            ) from error
    used = used_ops(graph_def)
    for package in _LINKED_PACKAGES:
        needed = any(is_unknown(op) and re.match(package.ops, op) for op in used)
        if needed and importlib.util.find_spec(package.name.replace("-", "_")):
            import_packages([package.name], f"TensorFlow {_RELEASE}")
    if missing := list(filter(is_unknown, used)):
        otherwise = (
            f"if a library or package provides it, build that for TensorFlow {_RELEASE} and {_NAME_IT}. "
            "If it came from tf.contrib, which TensorFlow 2 dropped, export without it"
        )
        remedy = next(filter(None, map(_remedy, missing)), otherwise)
        raise LoadError(
            f"it uses the op {', '.join(missing)}, which TensorFlow {tf.__version__} does not have; {remedy}"
        )


def is_unknown(op: str) -> bool:
    return op_def_registry.get(op) is None


def linked_package(op: str) -> _LinkedPackage | None:
    return next((package for package in _LINKED_PACKAGES if re.match(package.ops, op)), None)


def raise_if_kernel_is_missing(error: Exception) -> None:
    """Raise a LoadError if TensorFlow's error says that it knows an op, but has no code to run it on this machine."""
    if not (found := _NO_KERNEL.search(str(error))):
        return
    op = found[1] or found[2]
    devices = {kernel.device_type for kernel in kernels.get_registered_kernels_for_op(op).kernel}
    if "CPU" in devices:
        remedy = f"export it with other types or attributes ({error_text(error).splitlines()[0]})"
    elif "GPU" in devices:
        remedy = "only a GPU has one. Build and serve it on a GPU host with --device gpu, or export layers for a CPU"
    else:
        remedy = _remedy(op) or "export it without the op, or keep it on its present server"
    cause = f"it uses the op {op}, for which TensorFlow {tf.__version__} has no kernel here"
    raise LoadError(f"{cause}; {remedy}") from error


def _remedy(op: str) -> str | None:
    if package := linked_package(op):
        return f"install {package.title} wherever it is built or served (pip install '{package.name}=={_RELEASE}.*')"
    return next((remedy for pattern, remedy in _REMEDIES.items() if re.match(pattern, op)), None)
