"""Clients that ask for large replies, through the real listener."""

import contextlib
import socket

import numpy as np

from tests.support import commands, eas, models, traffic

FILL = "(int64[1] size) => (float[m] y) { y = ConstantOfShape<value = float[1] {7}>(size) }"
SMALL, LARGE = ({"size": np.array([count])} for count in (1, 6_000_000))


def test_a_large_reply_arrives_whole_and_an_unread_one_counts_against_the_limit(tmp_path):
    with commands.serve(models.write_onnx(tmp_path / "fill.onnx", FILL), "--max-flight-mb", 16) as server:
        client = server.client()
        with commands.open_channel(server.port) as channel:
            for y in (traffic.over_grpc(channel, "fill", LARGE), client.predict("fill", LARGE)["y"]):
                assert (y.shape, bool((y == 7).all())) == ((6_000_000,), True)
        body = eas.encode(LARGE)
        with contextlib.closing(socket.create_connection(("127.0.0.1", server.port))) as idler:
            idler.sendall(
                b"POST /api/predict/fill HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
            commands.wait_for(lambda: client.post("fill", eas.encode(SMALL)).status == 450, 20)
        commands.wait_for(lambda: client.post("fill", eas.encode(SMALL)).status == 200, 20)
