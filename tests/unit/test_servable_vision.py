"""The stand-ins for MindSpore's image operators, against what the originals made."""

import io

import numpy as np
import pytest

from model_repository_tools.backends.servable.mindspore_api import substitutes, vision
from tests.support.servables import SAMPLES, unloading_servables

RECORDED = dict(np.load(SAMPLES / "vision.npz"))
MEAN, STD = (255 * np.array(values) for values in ([0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]))


@pytest.mark.parametrize(
    ("operator", "source", "name", "tolerance"),
    [
        (vision.Decode(), "jpeg", "decode", 1),
        (vision.Resize([24, 24]), "decode", "resize_24x24", 1),
        (vision.Resize((80, 80)), "decode", "resize_80x80", 1),
        (vision.Resize(32), "decode", "resize_short_side_32", 1),
        (vision.CenterCrop(20), "decode", "center_crop_20", 0),
        (vision.Normalize(mean=MEAN, std=STD), "resize_24x24", "normalize", 1e-5),
        (vision.HWC2CHW(), "normalize", "hwc2chw", 0),
    ],
)
def test_an_operator_matches_the_original(operator, source, name, tolerance):
    made, expected = operator(RECORDED[source]), RECORDED[name]
    assert (made.dtype, made.shape) == (expected.dtype, expected.shape)
    assert np.abs(made.astype(float) - expected).max() <= tolerance


def test_rescale_gives_float32():
    made = vision.Rescale(0.5, -1)(np.uint8([[0, 255]]))
    assert (made.dtype, made.tolist()) == (np.float32, [[-1, 126.5]])


@pytest.mark.parametrize("data", [b"", b"not an image", RECORDED["jpeg"].tobytes()[:100]])
def test_what_is_not_an_image_is_refused(data):
    with pytest.raises(RuntimeError, match="not an image"):
        vision.Decode()(np.frombuffer(data, np.uint8))


def test_the_standard_resnet_servable_s_pipeline_runs():
    with unloading_servables():
        substitutes.install()
        import mindspore.dataset as ds
        import mindspore.dataset.transforms.c_transforms as transforms
        import mindspore.dataset.vision.c_transforms as operators

        rest = transforms.Compose([operators.Resize([24, 24]), operators.Normalize(MEAN, STD), operators.HWC2CHW()])
        images = ds.GeneratorDataset(lambda: iter([(RECORDED["jpeg"],)] * 2), ["image"], shuffle=False)
        images = images.map(operations=operators.Decode(), input_columns="image", num_parallel_workers=8)
        made = [one["image"].asnumpy() for one in images.map(rest, "image").create_dict_iterator()]
    np.testing.assert_allclose(made, [RECORDED["hwc2chw"]] * 2, atol=1 / 50)


def test_the_standard_lenet_servable_s_resize_runs():
    with unloading_servables():
        substitutes.install()
        from PIL import Image

        small = Image.open(io.BytesIO(RECORDED["jpeg"])).convert("L").resize((32, 32), Image.ANTIALIAS)
        assert np.array(small, np.float).shape == (32, 32)
