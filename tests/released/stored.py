"""Reads what a release left, and holds today's results against it."""

import json
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

FOLDER = Path(__file__).parent
DATA = FOLDER / "3ac0032"
TOKEN = "released-token"
"""Of the service `guarded`."""
FREE_KEYS = ("fingerprint", "contents", "reason", "warmup", "notes", "native_limits", "text", "side", "latency_ms")
"""They hold sentences, hashes, addresses and times, so only their types are promised."""


def load(name):
    return json.loads((DATA / name).read_text())


def lines(path):
    """The complete lines of a JSON Lines file that may still be growing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def config(model_folder):
    return text_format.Parse((model_folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def parameter(model_config, key):
    return json.loads(model_config.parameters[key].string_value)


def assert_keeps(today, released, free=(), at="the top"):
    """The same values, but an object may have gained keys, and under a key in `free` any value of that type will do."""
    if isinstance(released, dict):
        assert isinstance(today, dict) and released.keys() <= today.keys(), f"at {at}"
        for key, value in released.items():
            if key not in free:
                assert_keeps(today[key], value, free, f"{at}/{key}")
            else:
                assert type(today[key]) is type(value), f"at {at}/{key}"
                assert not isinstance(value, dict) or value.keys() <= today[key].keys(), f"at {at}/{key}"
    elif isinstance(released, list):
        assert isinstance(today, list) and len(today) == len(released), f"at {at}"
        for index, value in enumerate(released):
            assert_keeps(today[index], value, free, f"{at}/{index}")
    else:
        assert today == released, f"at {at}"
