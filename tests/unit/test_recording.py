import pytest

from tritongate.commands.predict_inputs import has_private_source
from tritongate_core.errors import InvalidArgumentError, UserError
from tritongate_core.request_files import recording, writing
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


@pytest.mark.parametrize("before", [b"", FORMAT_1[0]])
def test_a_recording_that_others_could_read_is_closed_before_it_is_added_to(tmp_path, before):
    (path := tmp_path / "live.jsonl").write_bytes(before)
    path.chmod(0o644)
    with open(path, "ab", opener=recording.opener):
        assert (path.stat().st_mode & 0o777, path.read_bytes()) == (0o600, before)


def test_nothing_is_recorded_into_a_file_of_the_users_own(tmp_path):
    (path := tmp_path / "requests.jsonl").write_text('{"x": 1}')
    path.chmod(0o644)
    with pytest.raises(OSError, match="other than a recording"):
        recording.opener(str(path), 0)
    assert path.stat().st_mode & 0o777 == 0o644


def test_saved_requests_replace_only_an_empty_file_or_themselves(tmp_path):
    records = list(recording.decode(FORMAT_1[:1]))
    (path := tmp_path / "live.jsonl").touch()
    for _ in range(2):
        writing.write_file(path, records, "tensorflow", private=True)
    assert (path.stat().st_mode & 0o777, path.read_bytes()) == (0o600, FORMAT_1[0])
    path.write_bytes(b"".join(FORMAT_1))
    with pytest.raises(UserError, match="it exists"):
        writing.write_file(path, records, "tensorflow", private=False)
    assert path.read_bytes() == b"".join(FORMAT_1)


@pytest.mark.parametrize(("mode", "private"), [(0o600, True), (0o640, True), (0o644, False)])
def test_saved_requests_are_private_if_any_of_their_files_is(tmp_path, mode, private):
    (path := tmp_path / "cat.jpg").touch()
    path.chmod(mode)
    assert has_private_source(["n=1", f"image=@{path}"]) is private
