"""ImageNet classes for a JPEG. Run ../export.py first: it writes the model and its labels."""

from pathlib import Path

import mindspore.dataset.vision.c_transforms as vision
import numpy as np
from mindspore.dataset.vision import Inter
from mindspore_serving.server import register

LABELS_FILE = Path(__file__).parent / "1" / "labels.txt"
if not LABELS_FILE.exists():
    raise RuntimeError("the model has not been fetched; run examples/resnet50/export.py")
LABELS = LABELS_FILE.read_text(encoding="utf-8").splitlines()
STEPS = (
    vision.Decode(),
    vision.Resize(256, Inter.AREA),
    vision.CenterCrop(224),
    vision.Rescale(1 / 255, 0),
    vision.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
    vision.HWC2CHW(),
)

# This file does not exist. Tritongate runs resnet50.onnx instead, which it prefers even if both are there.
model = register.declare_model(model_file="resnet50.mindir", model_format="MindIR")


def prepare(image):
    for step in STEPS:
        image = step(image)
    return image


def best(scores):
    return LABELS[np.argmax(scores)]


def best_five(scores):
    ranked = np.argsort(-scores)[:5]
    return ";".join(LABELS[index] for index in ranked), scores[ranked]


def score(image):
    pixels = register.add_stage(prepare, image, outputs_count=1)
    return register.add_stage(model, pixels, outputs_count=1)


@register.register_method(output_names=["label"])
def classify_top1(image):
    return register.add_stage(best, score(image), outputs_count=1)


@register.register_method(output_names=["label", "score"])
def classify_top5(image):
    return register.add_stage(best_five, score(image), outputs_count=2)
