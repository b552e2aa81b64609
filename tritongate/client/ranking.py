"""Packs a query and its candidates for a model that takes them serialized."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tritongate.client.errors import writing
from tritongate_core.wire.tf_serving import ranking


def pack_list(
    examples: Mapping[str, Any] | Sequence[Mapping[str, Any]], context: Mapping[str, Any] | None = None
) -> bytes:
    """One serialized ExampleListWithContext.

    `examples` is a column per feature, with a row per example, or else a list of each example's features. Rows may
    differ in length. A feature holds floats if any of its values is a float, and else int64 or bytes.
    """
    with writing():
        return ranking.pack_list(examples, context or {})


def pack_examples(
    examples: Mapping[str, Any] | Sequence[Mapping[str, Any]], context: Mapping[str, Any] | None = None
) -> list[bytes]:
    """A serialized tf.Example for each example, with the context's features in each. Arguments as in `pack_list`."""
    with writing():
        return ranking.pack_examples(examples, context or {})
