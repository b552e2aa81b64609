"""A real transformer from Hugging Face."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from tests.support import commands, corpus


def test_minilm_is_batched_and_gives_onnx_runtime_s_own_answers(tmp_path):
    model = tmp_path / "minilm.onnx"
    try:
        model.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except LocalEntryNotFoundError as error:
        stop = pytest.fail if os.environ.get("REQUIRE_DOWNLOADS") else pytest.skip
        stop(f"the model cannot be downloaded: {error}")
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
