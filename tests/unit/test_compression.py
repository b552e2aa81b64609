import base64
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import corpus
from tests.support.packing import PACKERS
from tritongate_core.errors import InvalidArgumentError, TooLargeError
from tritongate_core.manifest import DECOMPRESSORS
from tritongate_core.wire.compression import decompress

each_packer = pytest.mark.parametrize(("codec", "pack"), PACKERS.values(), ids=PACKERS)
BODY = b"\x12" + bytes(range(256)) * 40


@each_packer
def test_a_body_of_exactly_the_limit_is_unpacked(codec, pack):
    assert decompress(codec, pack(BODY), len(BODY)) == BODY


@each_packer
@pytest.mark.parametrize("size", [2**20 + 1, 16 << 20], ids=["one byte over", "bomb"])
def test_a_body_that_unpacks_past_the_limit_is_refused(codec, pack, size):
    with pytest.raises(TooLargeError, match="limit"):
        decompress(codec, pack(BODY.ljust(size)), 2**20)


@pytest.mark.parametrize("codec", DECOMPRESSORS)
def test_a_plain_body_passes_through(codec):
    for request in corpus.recorded_requests():
        if request["expect"]["format"] in ("tensorflow", "onnx"):
            body = base64.b64decode(request["body_base64"])
            assert decompress(codec, body, 1 << 20) == body


@pytest.mark.parametrize("name", ["gzip", "zlib", "zstd", "lz4 frame"])
def test_a_body_that_is_cut_short_is_refused(name):
    codec, pack = PACKERS[name]
    with pytest.raises(InvalidArgumentError, match=f"not valid {codec}"):
        decompress(codec, pack(BODY)[:-20], 1 << 20)


@each_packer
@given(st.data())
def test_a_damaged_body_is_never_our_fault(codec, pack, data):
    body = bytearray(pack(BODY))
    body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(InvalidArgumentError, TooLargeError):
        assert len(decompress(codec, bytes(body), 20_000)) <= 20_000
