"""A real transformer from Hugging Face."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from tests.support import commands, corpus, metrics, models


def test_minilm_is_batched_and_gives_onnx_runtime_s_own_answers(tmp_path):
    model = models.minilm(tmp_path)
    random, session = np.random.default_rng(0), onnxruntime.InferenceSession(model)
    cases = []
    for shape in [(1, 12), (3, 12), (2, 40), (40, 5)] * 4:
        ids = random.integers(1000, 30000, shape)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        cases.append((inputs, {"last_hidden_state": session.run(None, inputs)[0]}))
    (tmp_path / "padded.yaml").write_text("services: [{name: padded, source: minilm.onnx, pad_variable_length: true}]")
    with commands.serve(f"minilm={model}", tmp_path / "padded.yaml") as server, ThreadPoolExecutor(16) as pool:
        assert "batching  on" in server.output
        assert "pad_variable_length would merge more" in server.output and "are padded" in server.output
        answers = list(pool.map(lambda case: server.client().predict("minilm", case[0]), cases))
        answers += pool.map(lambda case: server.client().predict("padded", case[0]), cases * 2)
        assert metrics.has_merged(server.client(), "padded")
    for actual, (_, expected) in zip(answers, cases * 3, strict=True):
        corpus.assert_same(actual, expected)
