"""Run by an official client's own Python: calls a service that triples, until standard input closes.

Its arguments are the client, the port, the service and the token. It prints a line once it has an answer, and at the
end the number of calls and every call that went wrong.
"""

import json
import select
import sys

kind, port, service, token = sys.argv[1:]


def eas_caller():
    from eas_prediction import PredictClient, TFRequest

    client = PredictClient(f"http://127.0.0.1:{port}", service)
    client.set_token(token)
    client.set_retry_count(1)  # A retry would hide a lost request.
    client.init()

    def call(row):
        request = TFRequest("")
        request.add_feed("x", [1, 2], TFRequest.DT_FLOAT, row)
        return list(client.predict(request).get_values("y"))

    return call


def mindspore_caller():
    import numpy as np
    from mindspore_serving.client import Client

    client = Client(f"127.0.0.1:{port}", service, "predict")
    return lambda row: client.infer([{"x": np.array(row, np.float32)}])[0]["y"].tolist()


call, calls, wrong = {"eas": eas_caller, "mindspore": mindspore_caller}[kind](), 0, []
while not select.select([sys.stdin], [], [], 0.01)[0]:
    calls += 1
    try:
        answer = call([calls, -1])
    except Exception as error:
        answer = repr(error)
    if answer != [3 * calls, -3]:
        wrong.append(answer)
    if calls == 1:
        print("started", flush=True)
print(json.dumps([calls, wrong]))
