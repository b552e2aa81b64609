"""Which callables the TensorFlow backend prepares, on a real session."""

import numpy as np
import pytest

from tests.support import commands


@pytest.fixture
def graph():
    import tensorflow as tf

    from model_repository_tools.backends.tensorflow_callables import Callables

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.int32, [None], "x")
        tf.identity(x * 2, "a"), tf.identity(x + 1, "b"), tf.gather([10, 20], x, name="c")
        prepared, make = [], session._make_callable_from_options
        session._make_callable_from_options = lambda options: (make(options), prepared.append(tuple(options.fetch)))[0]

        def callables(**options):
            made = Callables(session, **options)
            made.prepare(("x:0",), ("a:0", "b:0", "c:0"))
            prepared.clear()
            return lambda value, fetch: made.run({"x:0": np.int32([value])}, (fetch,))[fetch].tolist()

        yield callables, prepared


def test_a_new_filter_waits_for_no_callable_and_gets_one_once_it_is_used_enough(graph):
    callables, prepared = graph
    run = callables(may_fetch_more=True)
    assert (run(1, "a:0"), run(1, "c:0"), prepared) == ([2], [20], [])
    commands.wait_for(lambda: all(run(1, "a:0") == [2] for _ in range(2000)) and prepared)
    assert prepared == [("a:0",)]


def test_a_filter_gets_its_own_callable_when_another_output_fails(graph):
    callables, prepared = graph
    assert (callables(may_fetch_more=True)(7, "b:0"), prepared) == ([8], [("b:0",)])


def test_a_stateful_graph_computes_only_what_is_asked_for(graph):
    callables, prepared = graph
    assert (callables(may_fetch_more=False)(1, "a:0"), prepared) == ([2], [("a:0",)])
