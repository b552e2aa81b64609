"""Stop signals, as the command line handles them."""

import subprocess
import sys

INTERRUPTED_WHILE_PARSING = """
import signal
from tritongate import cli

cli.parse = lambda argv: signal.raise_signal(signal.SIGINT)
raise SystemExit(cli.main(["predict"]))
"""


def test_ctrl_c_while_the_client_is_imported_shows_no_traceback():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_WHILE_PARSING], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (130, b"")
