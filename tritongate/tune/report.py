"""What `tune` found, as JSON, as text and as a plot. docs/guides/sizing.md specifies the JSON."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import yaml

from tritongate.tables import as_table
from tritongate.tune.search import Result, Run, Settings
from tritongate.tune.source import split_settings
from tritongate_core.errors import UserError, require_extra

FORMAT = 1
_PLANNED_SHARE = 0.9  # Of a host's capacity.
_PLOT_TITLE = "tritongate tune"
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def as_json(result: Result, service: str, p99_ms: float, cores: int, peak: float | None) -> dict[str, Any]:
    proof = result.proof
    return {
        "format": FORMAT,
        "service": service,
        "p99_ms": p99_ms,
        "cores": cores,
        "best": proof and {**_run(proof), "settings": dict(result.best.settings)},
        "peak_rps": peak,
        "hosts": math.ceil(peak / (proof.requests_per_second * _PLANNED_SHARE)) if peak and proof else None,
        "trials": [{"settings": dict(one.settings), "runs": [*map(_run, one.runs)]} for one in result.trials],
    }


def _run(run: Run) -> dict[str, Any]:
    return {key: round(one, 2) if isinstance(one, float) else one for key, one in dataclasses.asdict(run).items()}


def as_text(report: dict[str, Any]) -> str:
    if not (best := report["best"]):
        runs = [run for trial in report["trials"] for run in trial["runs"]]
        closest = min(runs, key=lambda run: run["p99_ms"])
        return (
            f"A p99 of {report['p99_ms']:g} ms cannot be met on this host. The closest run had {describe(closest)}.\n"
            "Allow a longer p99, send smaller requests, or use a faster or quieter host."
        )
    rows = [
        ("Capacity", f"{_rate(best)} requests a second"),
        ("Latency", f"p50 {best['p50_ms']:.1f} ms and p99 {best['p99_ms']:.1f} ms, over {best['requests']} requests"),
        ("CPU", f"{best['cpu_cores']:.1f} of {report['cores']} cores"),
        ("Memory", f"{best['memory_mb']:.0f} MB"),
    ]
    if report["hosts"]:
        load = f"for {report['peak_rps']:g} requests a second, each at up to {_PLANNED_SHARE:.0%} of its capacity"
        rows.append(("Hosts", f"{report['hosts']} {load}, and with no spare"))
    table = as_table(rows[0], rows[1:])
    if not best["settings"]:
        return f"{table}\n\nKeep the settings as they are: no change that was tried gained more than the noise."
    options, keys = split_settings(best["settings"])
    parts = {"options": options, "services": keys and [{"name": report["service"], **keys}]}
    pasted = yaml.safe_dump({key: part for key, part in parts.items() if part}, sort_keys=False, allow_unicode=True)
    return f"{table}\n\nAdd this to the YAML:\n\n{pasted.rstrip()}"


def describe(run: dict[str, Any]) -> str:
    failed = f", and {run['failed']} failed" if run["failed"] else ""
    return f"p99 {run['p99_ms']:.1f} ms at {_rate(run)} requests a second{failed}"


def _rate(run: dict[str, Any]) -> str:
    return f"{run['requests_per_second']:.{0 if run['requests_per_second'] >= 100 else 1}f}"


def name_of(settings: Settings) -> str:
    return ", ".join(f"{key}: {value}" for key, value in settings.items()) or "the defaults"


def check_plot(path: Path) -> None:
    """Raises UserError, before minutes are spent, unless the plot can be written."""
    require_extra("plot", "--plot", "matplotlib")
    if path.suffix.lower() not in _PLOT_SUFFIXES or not path.parent.is_dir():
        raise UserError(f"--plot {path}: expected a {', '.join(_PLOT_SUFFIXES)} file in a folder that exists")
    if path.exists() and not (
        path.is_file() and (not path.stat().st_size or _PLOT_TITLE.encode() in path.read_bytes())
    ):
        raise UserError(f"--plot {path}: it exists, and is not an earlier plot; choose another name")


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "requests a second", "ylabel": "p99 in ms", "yscale": "log"})
    for trial in report["trials"]:
        if points := sorted((run["requests_per_second"], run["p99_ms"]) for run in trial["runs"]):
            axes.plot(*zip(*points, strict=True), marker="o", label=name_of(trial["settings"]))
    axes.axhline(report["p99_ms"], color="grey", linestyle="--", label="target")
    if report["best"]:
        axes.axvline(report["best"]["requests_per_second"], color="grey", linestyle=":", label="capacity")
    axes.set_title(report["service"], parse_math=False)
    axes.legend()
    figure.savefig(path, metadata={"Title": _PLOT_TITLE})
