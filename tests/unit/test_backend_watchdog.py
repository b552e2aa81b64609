import signal
import subprocess
import sys

from model_repository_tools.backends.deployment import Deployment
from model_repository_tools.backends.watchdog import time_limits
from tests.support import offline
from tritongate_core.manifest import Policy


def test_the_watchdog_allows_more_to_the_first_calls_and_leaves_other_models_alone():
    assert time_limits(4500, [{"count": 2}, {"count": 0}]) == [15, 915, 915, 915]
    assert time_limits(4500, []) == [15, 60]
    assert time_limits(None, []) == [0]


def test_a_stateful_graph_is_timed_alike_for_every_deadline_up_to_the_default():
    (signature,) = offline.MANIFESTS[0].signatures
    tensors = signature.inputs, signature.outputs

    def timed_by(deadline_ms, stateful):
        manifest = offline.manifest("m", *tensors, stateful=stateful, policy=Policy(deadline_ms=deadline_ms))
        return Deployment({}, {}, manifest, None, None).deadline_ms

    assert [timed_by(5, False), timed_by(5, True), timed_by(90_000, True)] == [5, 60_000, 90_000]


def test_the_watchdog_ends_a_python_loop_that_swallows_every_exception_but_not_an_idle_process():
    script = """if True:
        import time
        from model_repository_tools.backends.watchdog import Watchdog

        def execute(spin):
            while spin:
                try: time.sleep(0.01)
                except BaseException: pass

        def batch(spin):
            watchdog.start_batch()
            watchdog.run(0, execute, spin)

        watchdog = Watchdog([1, 901])
        batch(False)
        batch(False)
        time.sleep(2.2)
        print("idle", flush=True)
        batch(True)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stdout) == (-signal.SIGVTALRM, "idle\n")
    assert "in execute" in done.stderr
