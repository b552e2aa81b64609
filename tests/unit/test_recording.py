import pytest

from tritongate_core.errors import InvalidArgumentError
from tritongate_core.request_files import recording
from tritongate_core.tensor import to_array
from tritongate_core.wire.mindspore.instances import Value

# As format 1 is stored in users' recordings. Never edit this: every later release must read it.
FORMAT_1 = [
    b'{"format":1,"service":"s","version":3,"signature":"score","inputs":{'
    b'"x":{"dtype":"int16","shape":[1,2],"b64":"AQACAA=="},"t":{"dtype":"string","shape":[],"b64":"AgAAAGhp"}},'
    b'"output_filter":["y"]}\n',
    b'{"format":1,"service":"m","version":1,"signature":"top1","instances":[{'
    b'"image":{"dtype":"bytes","shape":[1],"b64":"/9g="}}]}\n',
]


def test_format_1_opens_whole_and_is_written_back_the_same():
    tensors, servable = recording.decode(FORMAT_1)
    assert (tensors.service, tensors.version, tensors.signature, tensors.output_filter) == ("s", 3, "score", ("y",))
    assert {name: to_array(tensor).tolist() for name, tensor in tensors.inputs.items()} == {"x": [[1, 2]], "t": b"hi"}
    assert servable.instances == [{"image": Value("bytes", (1,), b"\xff\xd8")}]
    assert [recording.encode(tensors), recording.encode(servable)] == FORMAT_1


def test_a_last_line_that_is_still_being_written_is_left_out():
    assert len(list(recording.decode([b"\xef\xbb\xbf" + FORMAT_1[0], b"\r\n", FORMAT_1[1][:-9]]))) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(b'"format":1', b'"format":2', "line 2 has format 2.*upgrade"), (b"[1,2]", b"[1,3]", "line 2 is not a recorded")],
)
def test_a_line_that_cannot_be_read_is_named(old, new, message):
    with pytest.raises(InvalidArgumentError, match=message):
        list(recording.decode([FORMAT_1[0], FORMAT_1[0].replace(old, new)]))
