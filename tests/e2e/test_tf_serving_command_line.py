"""A `tensorflow_model_server` command line, with only the program's name changed and `--host` added."""

import contextlib
import http.client
import json

import numpy as np

from tests.support import commands, eas, models
from tritongate import Client

CONFIG = """model_config_list { config {
  name: "team/ranker" base_path: "ranker" model_platform: "tensorflow"
  model_version_policy { specific { versions: 1 versions: 9 } }
} }"""


def test_clients_and_scrapers_find_everything_where_it_was(tmp_path):
    models.times(tmp_path / "ranker/1/model.onnx", 3)
    (tmp_path / "models.pbtxt").write_text(CONFIG)
    (tmp_path / "batching.txt").write_text("max_batch_size { value: 16 } num_batch_threads { value: 2 }")
    (tmp_path / "monitoring.txt").write_text("prometheus_config { enable: true }")
    grpc_port, rest_port = commands.free_port(), commands.free_port()
    line = f"""--port={grpc_port} --rest_api_port={rest_port} --model_config_file=models.pbtxt
        --model_config_file_poll_wait_seconds=60 --enable_batching=true --batching_parameters_file=batching.txt
        --monitoring_config_file=monitoring.txt --rest_api_enable_cors_support --tensorflow_intra_op_parallelism=1
        --num_load_threads=4 --host=127.0.0.1"""
    with commands.start("serve", *line.split(), cwd=tmp_path) as running:
        running.wait_for_output("Ready on")
        rest = eas.Client(rest_port)
        commands.wait_for(lambda: rest.get("/readyz").status == 200)
        body, origin = b'{"instances": [[1, 2]]}', {"Origin": "http://127.0.0.1"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", rest_port)) as connection:
            connection.request("POST", "/v1/models/team%2Franker:predict", body, origin)
            reply = connection.getresponse()
            assert json.load(reply) == {"predictions": [[3, 6]]}
            assert reply.headers["access-control-allow-origin"] == "*"
        with Client(f"grpc://127.0.0.1:{grpc_port}/team%2Franker") as client:
            assert client.predict({"x": np.float32([[1, 2]])})["y"].tolist() == [[3, 6]]
        assert "team/ranker" in rest.get("/monitoring/prometheus/metrics").text
        for said in ("are ignored: --num_load_threads\n", "it has no version 9", "up to 16 rows"):
            assert said in running.output
