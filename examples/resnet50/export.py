"""Fetches microsoft/resnet-50 from Hugging Face, and writes it into the servable as version 1.

Needs `pip install huggingface_hub safetensors`. The graph is put together here, so PyTorch is not needed.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import onnx
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

SOURCE = "microsoft/resnet-50"


class Network:
    """Collects ONNX nodes, and the weights that they use."""

    def __init__(self, weights: dict[str, NDArray[Any]]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def convolve(self, x: str, layer: str, stride: int = 1) -> str:
        kernel = f"{layer}.convolution.weight"
        x = self.add("Conv", x, kernel, strides=[stride] * 2, pads=[self.weights[kernel].shape[-1] // 2] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return self.add("BatchNormalization", x, *(f"{layer}.normalization.{part}" for part in parts))

    def bottleneck(self, x: str, block: str, stride: int) -> str:
        y = self.add("Relu", self.convolve(x, f"{block}.layer.0"))
        y = self.add("Relu", self.convolve(y, f"{block}.layer.1", stride))
        y = self.convolve(y, f"{block}.layer.2")
        if f"{block}.shortcut.convolution.weight" in self.weights:
            x = self.convolve(x, f"{block}.shortcut", stride)
        return self.add("Relu", self.add("Add", x, y))


def resnet(config: dict[str, Any], weights: dict[str, NDArray[Any]]) -> onnx.ModelProto:
    network = Network(weights)
    x = network.add("Relu", network.convolve("image", "resnet.embedder.embedder", stride=2))
    x = network.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(config["depths"]):
        for index in range(depth):
            x = network.bottleneck(x, f"resnet.encoder.stages.{stage}.layers.{index}", 2 if stage and not index else 1)
    x = network.add("Flatten", network.add("GlobalAveragePool", x))
    x = network.add("Gemm", x, "classifier.1.weight", "classifier.1.bias", transB=1)
    network.add("Softmax", x, output="scores")
    graph = helper.make_graph(
        network.nodes,
        "resnet50",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", len(config["id2label"])])],
        [
            numpy_helper.from_array(weights[name], name)
            for node in network.nodes
            for name in node.input
            if name in weights
        ],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servable", nargs="?", type=Path, default=Path(__file__).parent / "resnet50")
    folder = parser.parse_args().servable / "1"
    config = json.loads(Path(hf_hub_download(SOURCE, "config.json")).read_bytes())
    weights = load_file(hf_hub_download(SOURCE, "model.safetensors"))
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(resnet(config, weights), folder / "resnet50.onnx")
    labels = [config["id2label"][str(index)] for index in range(len(config["id2label"]))]
    (folder / "labels.txt").write_text("\n".join(labels), encoding="utf-8")
    print(f"Wrote {folder}. Next: tritongate serve {folder.parent}")


if __name__ == "__main__":
    main()
