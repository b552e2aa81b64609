"""Run by MindSpore Serving's own Python: calls `mlp` and `ledger` with its client, until standard input closes.

Its arguments are the port, and an .npz file of `images` and their `labels`. It prints a line once it has started, and
at the end the number of calls to `ledger` and every call that went wrong.
"""

import itertools
import json
import sys
import threading
import time

import numpy as np
from mindspore_serving.client import Client

address, samples = f"127.0.0.1:{sys.argv[1]}", dict(np.load(sys.argv[2]))
numbers, stop, wrong = itertools.count(1), threading.Event(), []


def classify():
    client = Client(address, "mlp", "classify")
    for image, label in itertools.cycle(zip(samples["images"], samples["labels"])):  # noqa: B905 - It is Python 3.9.
        reply = client.infer([{"x": image}])
        yield reply, isinstance(reply, list) and reply[0].get("label") == label


def enter():
    """Every third call also has an instance that fails."""
    client = Client(address, "ledger", "enter")
    while True:
        number = next(numbers)
        given = [number, -number] if number % 3 == 0 else [number]
        reply = client.infer([{"number": np.array(one)} for one in given])
        failed = ["error" in one for one in reply] if isinstance(reply, list) else None
        yield reply, failed == [one < 0 for one in given] and reply[0]["entered"] == number


def keep_calling(calls):
    try:
        for reply, is_right in calls():
            if not is_right:
                wrong.append(f"{calls.__name__}: {reply}")
            if stop.is_set():
                return
            time.sleep(0.01)
    except Exception as error:
        wrong.append(f"{calls.__name__}: {error!r}")


threads = [threading.Thread(target=keep_calling, args=(calls,)) for calls in (classify, enter) * 2]
for thread in threads:
    thread.start()
print("started", flush=True)
sys.stdin.read()
stop.set()
for thread in threads:
    thread.join()
print(json.dumps({"entries": next(numbers) - 1, "wrong": wrong}))
