import os
import signal
import sys

from hypothesis import HealthCheck, settings

# Seeded, so that a run is repeatable, and never timed.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Container images often turn the bytecode cache off. Each of the hundreds of processes that the tests start would then
# compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Under `nohup`, the servers that the tests start would ignore SIGHUP too. A handler, unlike that, is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

_SLOWEST_FILES = ("test_corpus.py", "test_installation.py")


def pytest_collection_modifyitems(items):
    """`make test` hands out whole files in this order. A slow one that began late would end long after the others."""
    items.sort(key=lambda item: item.path.name not in _SLOWEST_FILES)
