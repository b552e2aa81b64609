"""A servable inside a project, whose code uses the project's modules and files."""

import pytest

from model_repository_tools.servable_build.contents import find_files, find_parent
from model_repository_tools.sources.exports import Export
from tests.support.servables import write_servable
from tritongate_core.errors import UserError

PROJECT = """offset.txt .env train.csv helpers.py src/text/__init__.py src/text/words.txt src/unused.py
data/a.txt data/b.txt data/c.bin tokenizer/vocab.txt tokenizer/more/merges.txt logs/old.log
deploy/beside.json deploy/other/servable_config.py"""
ROOTS = """
import os, sys
import os.path as osp
from pathlib import Path
ROOT = Path(__file__).resolve().parents[2]
HERE = os.path.dirname(os.path.abspath(__file__))
"""


def carried(tmp_path, source, files=None):
    project = tmp_path / "pro[j]ect"
    others = {f"../../{name}": "" for name in PROJECT.split()}
    folder = write_servable(project / "deploy/s", ROOTS + source, others | (files or {}))
    export = Export(1, folder / "servable_config.py", "servable", "s")
    found = find_files(export, 1 << 20)
    # The copy keeps each file's place relative to the servable.
    root = folder.parents[len(find_parent(export, found).parts)]
    assert all(root / name == path for name, path in found.items())
    return " ".join(str(path.relative_to(project)) for path in found.values() if not path.is_relative_to(folder))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def stage(): return (ROOT / 'offset.txt').read_text()", "offset.txt"),
        ("open(osp.join(HERE, os.pardir, '..', 'data', 'a.txt'))", "data/a.txt"),
        ("open(HERE + '/../beside.json'); open('%s/offset.txt' % ROOT)", "deploy/beside.json offset.txt"),
        ("def stage(): return open('beside.json')", "deploy/beside.json"),
        ("register.declare_model('beside.json', 'ONNX')", ""),
        ("DATA = ROOT / 'data'\ndef stage(name): return open(f'{DATA}/{name}.txt')", "data data/a.txt data/b.txt"),
        ("def read(name): return open(ROOT / name)\nread('offset.txt')", "offset.txt"),
        ("def read(folder): return open(folder / 'offset.txt')\nread(ROOT)", "offset.txt"),
        ("Tokenizer(str(ROOT.joinpath('tokenizer')))", "tokenizer/more/merges.txt tokenizer/vocab.txt"),
        ("sys.path.append(str(ROOT))\nimport helpers", "helpers.py"),
        ("sys.path.insert(0, os.path.abspath('..'))\nfrom helpers import x", "helpers.py"),
        ("sys.path += [f'{ROOT}/src']\nimport text.split", "src src/text/__init__.py src/text/words.txt"),
        ("LOG = ROOT / 'logs/old.log'\nopen(LOG, 'a')", "logs"),
        ("if (ROOT / 'optional.txt').exists(): open(ROOT / 'optional.txt')", ""),
        ("try: open(ROOT / 'optional.txt')\nexcept OSError: load_dotenv(ROOT / 'optional.env')", ""),
        ("def read(name): return open(os.path.abspath(name)), Path(name).resolve().read_text()", ""),
        ("if __name__ == '__main__': open(ROOT / 'train.csv')", ""),
        ("print(ROOT, 'other'); os.listdir(ROOT); open('/etc/hostname'); open(HERE + '/absent')", ""),
    ],
)
def test_only_what_the_code_uses_is_taken_along(tmp_path, source, expected):
    assert carried(tmp_path, source) == expected


def test_paths_are_followed_through_the_modules_that_serving_imports(tmp_path):
    files = {
        "settings.py": ROOTS + "sys.path.append(str(ROOT))\nDATA = ROOT / 'data'",
        "train.py": ROOTS + "open(ROOT / 'train.csv'); open(ROOT / 'absent.csv')",
        "../../helpers.py": "import os\nopen(os.path.join(os.path.dirname(__file__), 'offset.txt'))",
    }
    source = "from . import settings\nimport helpers\ndef stage(): open(settings.DATA / 'c.bin')"
    assert carried(tmp_path, source, files) == "data data/c.bin helpers.py offset.txt"


@pytest.mark.parametrize(("name", "shown"), [("'absent.txt'", "../../absent.txt"), ("name", r"../../\*")])
def test_a_file_that_cannot_be_taken_along_is_refused_with_the_remedy(tmp_path, name, shown):
    with pytest.raises(UserError, match=f"reads {shown}, outside .* move it into the servable's folder"):
        carried(tmp_path, f"def stage(name): return (ROOT / {name}).read_text()")
