"""`make fuzz`: runs atheris on one target, or on each in turn. It ends at the first crash, hang or 500."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gateway", "model_repository_tools", "tritongate"]):
    from tests.fuzz import calls, files

parser = argparse.ArgumentParser(prog="make fuzz ARGS=")
parser.add_argument("--seconds", type=int, default=120, help="for each target")
parser.add_argument("--only", metavar="TARGET")
arguments = parser.parse_args()
work = Path("build/fuzz").absolute()  # It keeps the inputs found so far, and any that failed.
work.mkdir(parents=True, exist_ok=True)
folder = Path(tempfile.mkdtemp(dir=work))
with calls.targets(folder) as of_calls:
    targets = of_calls | files.targets(folder)
    if arguments.only is None:
        for name in targets:
            subprocess.run([sys.executable, "-m", "tests.fuzz", *sys.argv[1:], "--only", name], check=True)
    elif arguments.only not in targets:
        parser.error(f"choose among {', '.join(targets)}")
    else:
        run, seeds = targets[arguments.only]
        corpus = work / arguments.only
        corpus.mkdir(exist_ok=True)
        for index, seed in enumerate(seeds):
            (corpus / f"seed{index}").write_bytes(seed)
        flags = [f"-max_total_time={arguments.seconds}", "-timeout=10", "-verbosity=0", "-print_final_stats=1"]
        atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={work}/", *flags], lambda data: 0 * bool(run(data)))
        atheris.Fuzz()
