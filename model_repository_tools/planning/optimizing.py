"""Decides which signatures our backend runs on a rewritten graph, and checks each rewrite against its original.

The rewrites hold for every input by construction (backends/optimizer). Comparing answers here is a second check.
"""

from collections.abc import Iterator

from model_repository_tools.backends.runner import NotOptimizedError, RewrittenRunner
from model_repository_tools.formats.child import time_limit
from model_repository_tools.planning.probe import find_difference
from model_repository_tools.planning.trial import Trial, take_rows
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import first_line
from tritongate_core.repeated_rows import MIN_REPEATED_ROWS
from tritongate_core.tensor import Arrays

_MAX_SAMPLES = 4


def decide_optimizing(trial: Trial, service: ServiceConfig, *, stateful: bool) -> tuple[bool, str]:
    """Return the decision, and a note on what was rewritten or why nothing was. It is empty where that is no question.

    `stateful` says that some signature which shares the weights changes them.
    """
    if trial.signature.optimize is None or service.device == "gpu":
        return False, ""
    try:
        if not service.optimize:
            raise NotOptimizedError("the settings say `optimize: off`")
        if stateful:
            raise NotOptimizedError("a signature changes the model's state")
        runner = trial.signature.optimize()
        _check(runner, trial)
    except NotOptimizedError as reason:
        return False, f"off, because {reason}"
    return True, runner.summary


def _check(runner: RewrittenRunner, trial: Trial) -> None:
    for inputs in filter(runner.fits, _requests(trial)):
        if (expected := trial.signature.try_run(inputs)) is None:
            continue
        try:
            with time_limit():
                actual = runner.run_rewritten(inputs, list(expected))
        except Exception as error:
            raise NotOptimizedError(f"the rewritten graph failed on a trial request ({first_line(error)})") from None
        if difference := find_difference(expected, actual, trial.signature.narrowest_float):
            raise NotOptimizedError(f"on a trial request, output {difference} when the graph is rewritten")


def _requests(trial: Trial) -> Iterator[Arrays]:
    """Each request as it is and, if it has several inputs, with every other one repeating its first row."""
    made = [trial.synthesiser.make(2)] if trial.synthesiser else []
    varying = [spec.name for spec in trial.signature.inputs if spec.shape and spec.shape[0] == -1]
    for request in (*trial.samples[:_MAX_SAMPLES], *made):
        yield request
        pool = {name: request[name] for name in varying if name in request and request[name].size}
        if len(pool) > 1:
            repeated = take_rows(dict(list(pool.items())[::2]), [0] * MIN_REPEATED_ROWS)
            yield {**request, **take_rows(pool, range(MIN_REPEATED_ROWS)), **repeated}
