"""A call runs inline unless the framework's threads answer it sooner by more than a millisecond."""

import pytest

from model_repository_tools.backends.inline_choice import InlineChoice


class Model:
    """Its calls take the given milliseconds for each row, on a clock of its own."""

    def __init__(self, on_pools, inline):
        self.milliseconds = {"pools": on_pools, "inline": inline}
        self.now = 0.0
        self.choice = InlineChoice(lambda: self.now)

    def ways(self, calls, rows=100):
        def run(way):
            self.now += self.milliseconds[way] * rows / 1000
            return way

        return [self.choice.run(rows, lambda: run("pools"), lambda: run("inline")) for _ in range(calls)]


@pytest.mark.parametrize(
    ("on_pools", "inline", "winner"), [(0.03, 0.02, "inline"), (0.03, 0.038, "inline"), (0.03, 0.045, "pools")]
)
def test_after_a_few_trials_every_call_goes_the_better_way(on_pools, inline, winner):
    ways = Model(on_pools, inline).ways(1000)
    assert ways[:16] == ["pools", "inline"] * 8
    assert set(ways[16:]) == {winner}


def test_a_long_call_is_never_tried_inline():
    assert set(Model(0.3, 0.1).ways(100)) == {"pools"}


def test_small_and_large_calls_are_decided_apart():
    model = Model(0.01, 0.02)
    assert [model.ways(20, rows)[-1] for rows in (10, 500, 10)] == ["inline", "pools", "inline"]


def test_calls_beside_another_are_decided_apart_from_those_that_run_alone():
    model = Model(0.01, 0.05)
    assert model.ways(20)[-1] == "pools"
    model.milliseconds["pools"] = 0.06
    assert model.choice.run(1, lambda: model.ways(20)[-1], None) == "inline"
    assert model.ways(1) == ["pools"]


def test_the_decision_follows_a_change_of_the_host():
    model = Model(0.05, 0.05)
    assert model.ways(20)[-1] == "inline"
    model.milliseconds["pools"] = 0.01
    assert model.ways(4100)[-1] == "pools"


def test_a_call_that_fails_is_not_timed_and_does_not_count_as_running():
    model = Model(0.01, 0.05)
    with pytest.raises(ZeroDivisionError):
        model.choice.run(100, lambda: 1 / 0, None)
    assert model.ways(20) == ["pools", "inline"] * 8 + ["pools"] * 4
