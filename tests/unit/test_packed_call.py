"""The packed call, and the two layouts of strings."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritongate_core.contract import packed
from tritongate_core.strings import PROTO_FIELDS, join_strings, pack_strings, to_proto_strings, unpack_strings
from tritongate_core.tensor import DTYPES, STRING, Tensor, from_array, to_array
from tritongate_core.wire import varints

strings = st.lists(st.binary(max_size=200), max_size=5)
layouts = st.sampled_from([0, *PROTO_FIELDS])


def in_layout(items, field):
    return to_proto_strings(pack_strings(items), field) if field else pack_strings(items)


@given(st.lists(st.tuples(strings, layouts), min_size=1, max_size=4))
def test_strings_keep_their_order_when_any_layouts_are_joined(parts):
    joined = join_strings([in_layout(*part) for part in parts])
    expected = [item for items, _ in parts for item in items]
    assert unpack_strings(joined) == expected
    assert bytes(joined) == b"".join(len(item).to_bytes(4, "little") + item for item in expected)


@given(strings, layouts, st.text(max_size=5), st.binary(max_size=20))
def test_a_call_reads_back_with_its_values_aligned_whatever_follows_it(items, field, name, padding):
    numbers = np.arange(3, dtype=np.float64)
    inputs = {
        "s": Tensor(STRING, (len(items),), in_layout(items, field)),
        f"x{name}": from_array(numbers, DTYPES["float64"]),
    }
    call = packed.decode_call(b"".join(packed.encode_call(packed.PackedCall(name, inputs, ("y",), 3))) + padding)
    assert (call.signature, call.outputs, call.rows) == (name, ("y",), 3)
    text, values = map(to_array, call.inputs.values())
    assert (text.tolist(), values.tolist(), values.flags.aligned) == (items, [0, 1, 2], True)


def test_the_layout_is_as_documented():
    call = packed.PackedCall("s", {"x": Tensor(DTYPES["uint8"], (2,), b"ab")}, rows=7)
    header = b'{"signature":"s","outputs":[],"tensors":[["x","UINT8",1,0]]}'
    data = b"".join(packed.encode_call(call))
    assert data == (struct.pack("<I", len(header)) + header + struct.pack("<3Q", 7, 2, 2)).ljust(
        96, b"\0"
    ) + b"ab".ljust(16, b"\0")
    reply = packed.PackedReply({}, 0.5, 3, 9.5)
    written = struct.pack("<I", 14) + b'{"tensors":[]}' + struct.pack("<dQd", 0.5, 3, 9.5).ljust(30, b"\0")
    assert (b"".join(packed.encode_reply(reply)), packed.decode_reply(written)) == (written, reply)
    with pytest.raises(ValueError, match="cut short"):
        packed.decode_call(data[:97])


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=150), max_size=4))
def test_integer_runs_decoded_together_stay_apart(runs):
    decoded = varints.decode_each({str(n): varints.encode(np.array(run, np.int64)) for n, run in enumerate(runs)})
    assert [run.tolist() for _, run in decoded] == runs
