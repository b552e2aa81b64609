"""Runs `tritongate compare` in this process, which saves starting Python for each of many runs."""

import contextlib
import io
import json

from tests.support import corpus, eas
from tritongate import cli

_STATUSES = {"equal": 0, "different": 1, "inconclusive": 2}


def compare(*arguments):
    """The report, once it is seen to agree with the exit status."""
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as printed:
        status = cli.run(cli.parse(["compare", *map(str, arguments), "--json"]))
    report = json.loads(printed.buffer.getvalue())
    assert status == _STATUSES[report["verdict"]]
    return report


def differing(report):
    return [output["name"] for output in report["outputs"] if output["problem"]]


def save_cases(name, folder, signature=None):
    """A sample model's cases, as EAS bodies."""
    folder.mkdir(exist_ok=True)
    for number, case in enumerate(corpus.cases(name, signature)):
        (folder / f"{number}.bin").write_bytes(eas.encode(case.inputs, case.signature))
    return folder
