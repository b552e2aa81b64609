"""Rewrites a SavedModel's signature into a graph that gives the same answers for less CPU.

Theory of operation

The rewritten graph is added beside the original, in the same session, and shares its tables. It is tried on calls whose
inputs have their declared shapes and at least one row. Any other call, and any call on which it fails, runs on the
original. So a refusal is always the original's own, and a rewrite has one duty:

    If the rewritten graph answers, the original would have given the same answer, within float rounding.

To keep it, a rule matches every op of its subgraph, with all attributes and constants (patterns.py), and relies only on
facts that hold for every call (facts.py). No rule may drop an op that it has not matched and that could fail; `rewrite`
checks that for all of them (rules.py).

Read in this order: graph.py, reader.py, sizes.py, facts.py, patterns.py, rules.py, columns.py, attention.py,
repeats.py, plan.py.
"""
