"""Every fuzz target, for a moment: damaged input is accepted or refused, and never a fault of ours."""

import random

import pytest

from tests.fuzz import calls, files

PIECES = [b"\0", b"\xff" * 9 + b"\1", b"\x80", b"-1", b"1e999", b"null", b"[]", b"{}", b'"\\ud800"', b"9" * 30, b"%"]
NAMES = ["eas", "tf-serving-grpc", "tf-serving-rest", "mindspore", "heads", *files.NAMES]


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    with calls.targets(folder) as found:
        yield found | files.targets(folder)


def damaged(seed, chance):
    data = bytearray(seed)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(1, max(len(data), 2))
        piece = chance.choice([chance.choice(PIECES), chance.randbytes(1), data[start : start + 9] * 2, b""])
        data[start : start + chance.choice([0, 1, 1, len(piece)])] = piece
    return bytes(data)


def test_no_target_is_left_out(targets):
    assert list(targets) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_whole_input_is_accepted_and_damaged_input_is_never_our_fault(targets, name):
    run, seeds = targets[name]
    assert [seed for seed in seeds if not run(seed)] == []
    chance = random.Random(0)
    assert {run(damaged(chance.choice(seeds), chance)) for _ in range(1500)} == {True, False}
