"""mosec, to compare with: the model in its own worker with mosec's batching, no Triton, and our codec."""

import os
from pathlib import Path

from mosec import Server, Worker

from benchmarks.workloads import open_runner
from model_repository_tools.backends.batch import run_merged
from tritongate_core.tensor import DTYPES, Arrays, from_array, to_array
from tritongate_core.wire.eas import tf_body


class Inference(Worker):  # type: ignore[misc]  # mosec is an optional extra, so mypy does not read it.
    def __init__(self) -> None:
        super().__init__()
        self._runner = open_runner(Path(os.environ["BENCH_EXPORT"]))

    def deserialize(self, data: bytes) -> Arrays:
        request = tf_body.decode_request(bytes(data))  # mosec may give a bytearray.
        return {name: to_array(tensor) for name, tensor in request.inputs.items()}

    def forward(self, data: list[Arrays]) -> list[Arrays]:
        return run_merged(self._runner, data, ["y"])

    def serialize(self, data: Arrays) -> bytes:
        return tf_body.encode_response({"y": from_array(data["y"], DTYPES["float32"])})


if __name__ == "__main__":
    server = Server()
    server.append_worker(Inference, max_batch_size=32, max_wait_time=1)
    server.run()
