"""A real transformer from Hugging Face."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import requests

from tests.support import commands, corpus

URL = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx"


@pytest.fixture
def model(request):
    path = request.config.cache.mkdir("models") / "all-MiniLM-L6-v2.onnx"
    if not path.exists():
        try:
            response = requests.get(URL, timeout=float(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", "30")))
            response.raise_for_status()
        except requests.RequestException as error:
            pytest.skip(f"the model cannot be downloaded: {error}")
        path.with_suffix(".part").write_bytes(response.content)
        path.with_suffix(".part").rename(path)
    return path


def test_minilm_is_batched_and_gives_onnx_runtime_s_own_answers(model):
    random, session = np.random.default_rng(0), onnxruntime.InferenceSession(model)
    cases = []
    for shape in [(1, 12), (3, 12), (2, 40), (40, 5)] * 4:
        ids = random.integers(1000, 30000, shape)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        cases.append((inputs, {"last_hidden_state": session.run(None, inputs)[0]}))
    with commands.serve(f"minilm={model}") as server, ThreadPoolExecutor(16) as pool:
        assert "batching  on" in server.output
        answers = list(pool.map(lambda case: server.client().predict("minilm", case[0]), cases))
    for actual, (_, expected) in zip(answers, cases, strict=True):
        corpus.assert_same(actual, expected)
