"""Sends held-out digits to the example service, in the request that an EAS SDK would send."""

import argparse
import urllib.error
import urllib.request

import digits
import numpy as np
from numpy.typing import NDArray

from tritongate_core.wire.generated.eas_pb2 import PredictRequest, PredictResponse

DT_FLOAT = 1


def predict(url: str, token: str, images: NDArray[np.float32]) -> NDArray[np.float32]:
    request = PredictRequest(signature_name="predict_images")
    request.inputs["images"].dtype = DT_FLOAT
    request.inputs["images"].array_shape.dim.extend(images.shape)
    request.inputs["images"].float_val.extend(images.ravel().tolist())
    call = urllib.request.Request(url, request.SerializeToString(), {"Authorization": token})
    try:
        with urllib.request.urlopen(call, timeout=30) as reply:
            scores = PredictResponse.FromString(reply.read()).outputs["scores"]
    except urllib.error.HTTPError as error:
        raise SystemExit(f"{error.code}: {error.read().decode().strip()}") from None
    except urllib.error.URLError as error:
        raise SystemExit(f"{url} does not answer ({error.reason}); start it with: make run") from None
    return np.array(scores.float_val, np.float32).reshape(scores.array_shape.dim)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--token", default="example-token")
    arguments = parser.parse_args()

    _, (images, labels) = digits.load()
    scores = predict(f"http://127.0.0.1:{arguments.port}/api/predict/mnist", arguments.token, images)
    for row in images[0].reshape(28, 28)[::2]:
        print("".join(" .+#"[int(pixel * 3.99)] for pixel in row))
    print(f"This is a {labels[0]}. The model says {scores[0].argmax()}, with a score of {scores[0].max():.2f}.")
    print(f"{(scores.argmax(axis=1) == labels).sum()} of {len(labels)} held-out digits are right.")


if __name__ == "__main__":
    main()
