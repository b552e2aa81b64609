"""Formats the findings as JSON, and that JSON as text. docs/reference/compare.md specifies the format."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tritongate.compare.findings import ErrorGroup, Findings, OutputStats, SideStats, counted
from tritongate.compare.schedule import Schedule
from tritongate.tables import as_table
from tritongate_core.compare.differences import DEFAULT_ATOL
from tritongate_core.compare.verdict import Verdict, outcome
from tritongate_core.errors import shorten

FORMAT = 1
_MAX_ERROR_LENGTH = 300
_HEADLINES = {"equal": "Equal", "different": "Different", "inconclusive": "Could not compare"}


def conclusion(verdict: Verdict, reason: str) -> dict[str, Any]:
    return {"format": FORMAT, "verdict": verdict.name.lower(), "reason": reason}


def as_json(findings: Findings, schedule: Schedule, sides: Mapping[str, str]) -> dict[str, Any]:
    return {
        **conclusion(*findings.conclude()),
        "requests": len(schedule.requests),
        "differing_requests": len(findings.differing),
        "calls": findings.sides["new"].calls,
        "concurrency": schedule.concurrency,
        "rtol": findings.tolerance.rtol,
        "atol": DEFAULT_ATOL if findings.tolerance.atol is None else findings.tolerance.atol,
        "atol_is_scaled": findings.tolerance.atol is None,
        **{name: _side(side, findings.sides[name]) for name, side in sides.items()},
        "outputs": [_output(*key, findings.outputs[key]) for key in sorted(findings.outputs)],
        "errors": [_errors(findings.errors[key]) for key in sorted(findings.errors)],
    }


def _side(side: str, stats: SideStats) -> dict[str, Any]:
    latency = None
    if stats.seconds:
        figures = np.percentile(stats.seconds, (50, 95, 100)) * 1000
        latency = dict(zip(("median", "p95", "max"), figures.round(3).tolist(), strict=True))
    return {"side": side, "calls": stats.calls, "latency_ms": latency, "calls_alone": len(stats.load_errors)}


def _output(signature: str, name: str, output: OutputStats) -> dict[str, Any]:
    worst = output.worst
    return {
        "signature": signature,
        "name": name,
        "problem": worst.problem,
        "requests": len(output.requests),
        "differing_requests": len(output.differing),
        "largest_difference": worst.size if math.isfinite(worst.size) else None,
        "worst": {"request": output.worst_request, "index": worst.index, "old": worst.old, "new": worst.new}
        if worst.size
        else None,
    }


def _errors(errors: ErrorGroup) -> dict[str, Any]:
    sides = {"old": errors.old, "new": errors.new}
    return {
        "verdict": errors.verdict.name.lower(),
        "requests": len(errors.requests),
        "first_request": errors.first_request,
        **{name: {"kind": outcome(failure), "text": failure and failure.text} for name, failure in sides.items()},
    }


def as_text(report: Mapping[str, Any]) -> str:
    at_most = "at most " * report["atol_is_scaled"]
    settings = (
        f"{counted(report['requests'], 'request')} in {counted(report['calls'], 'call')} to NEW, "
        f"{report['concurrency']} at once, and {report['old']['calls']} to OLD.\n"
        f"Floats may differ by {at_most}{report['atol']:g} + {report['rtol']:g} x |old|."
    )
    sides = [(name, *_latency_cells(report[name]["latency_ms"]), report[name]["side"]) for name in ("old", "new")]
    blocks = [
        settings,
        as_table(("", "median", "p95", "max", "side"), sides),
        as_table(("output", "result", "largest difference", "worst request"), [*map(_output_cells, report["outputs"])]),
        *("\n".join(_error_lines(errors)) for errors in report["errors"]),
        f"{_HEADLINES[report['verdict']]}: {_one_line(report['reason'], 1000)}",
    ]
    return "\n\n".join(filter(None, blocks))


def _latency_cells(latency: Mapping[str, float] | None) -> list[str]:
    return [f"{figure:.2f} ms" for figure in latency.values()] if latency else ["-"] * 3


def _output_cells(output: Mapping[str, Any]) -> Sequence[str]:
    name = f"{output['signature']}: {output['name']}" if output["signature"] else output["name"]
    result = f"DIFFERS in {output['differing_requests']} of {output['requests']}" if output["problem"] else "equal"
    size, worst = output["largest_difference"], output["worst"]
    if not worst:
        return name, result, "0", ""
    shown = output["problem"] if size is None else str(size) if isinstance(size, int) else f"{size:.3g}"
    place = f" at {list(worst['index'])}" if worst["index"] else ""
    return name, result, shown, f"{worst['request']}{place}: old {worst['old']}, new {worst['new']}"


def _error_lines(errors: Mapping[str, Any]) -> Iterator[str]:
    result = {"equal": "The same error", "different": "DIFFERENT outcomes", "inconclusive": "Not compared"}
    first = "such as " * (errors["requests"] > 1) + errors["first_request"]
    yield f"{result[errors['verdict']]} for {counted(errors['requests'], 'request')}, {first}"
    for name in ("old", "new"):
        text = errors[name]["text"]
        yield f"  {name}  {errors[name]['kind']}{f': {_one_line(text, _MAX_ERROR_LENGTH)}' if text else ''}"


def _one_line(text: str, max_length: int) -> str:
    return shorten(" ".join(text.split()), max_length)
