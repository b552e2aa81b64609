"""Ranks one list twice, as raw tensors and as ELWC. Imports no TensorFlow."""

import argparse

import numpy as np

from tritongate import Client
from tritongate.client import ClientError, Sparse, pack_list

QUERY = ["red", "shoes"]
TITLES = [["blue", "suede", "shoes"], ["red", "running", "shoes"], ["hat"], ["red", "boots"]]
RATINGS = [[4.5], [3.9], [5.0], [3.0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="grpc://127.0.0.1:8080/ranking")
    try:
        with Client(parser.parse_args().url) as client:
            # The outer list is the batch: one query.
            tensors = {"query": Sparse.from_lists([QUERY]), "title": Sparse.from_lists([TITLES]), "rating": [RATINGS]}
            raw = client.predict(tensors, signature="custom_predict_method")["outputs"][0]

            packed = pack_list({"title": TITLES, "rating": RATINGS}, context={"query": QUERY})
            elwc = client.predict([packed], signature="serving_default")["outputs"][0]
    except (ClientError, ValueError) as error:
        raise SystemExit(f"{error}\nServe the model with: tritongate serve ranking=examples/ranking/model") from None

    print(f"Query: {' '.join(QUERY)}\n    raw    ELWC")
    for index in np.argsort(-raw):
        print(f"{raw[index]:7.3f} {elwc[index]:7.3f}  {' '.join(TITLES[index])}, {RATINGS[index][0]} stars")


if __name__ == "__main__":
    main()
