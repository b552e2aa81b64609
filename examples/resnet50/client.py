"""Classifies photographs through MindSpore Serving's REST API, with the standard library alone."""

import argparse
import base64
import json
import sys
import urllib.request
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=Path, default=[Path(__file__).with_name("coffee.jpg")])
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    arguments = parser.parse_args()
    try:
        instances = [{"image": {"b64": base64.b64encode(path.read_bytes()).decode()}} for path in arguments.images]
        body = json.dumps({"instances": instances}).encode()
        with urllib.request.urlopen(f"{arguments.url}/model/resnet50:classify_top5", body) as response:
            reply = json.load(response)
    except OSError as error:
        sys.exit(f"{error}; check the images' paths, and that the server runs at {arguments.url}")
    if "error_msg" in reply:
        sys.exit(reply["error_msg"])
    for path, result in zip(arguments.images, reply["instances"], strict=True):
        print(path.name)
        if "error_msg" in result:
            print(f"  {result['error_msg']}")
        else:
            for label, score in zip(result["label"].split(";"), result["score"], strict=True):
                print(f"  {score:.3f}  {label}")


if __name__ == "__main__":
    main()
