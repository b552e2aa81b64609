"""Saves the files that somebody else put into one of our models' folders, before a build replaces or removes it."""

import itertools
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from tritongate_core.files import STAGING_SUFFIX

KEPT = "kept"
"""The folder, in a model, with the files that could not keep their place."""
_BUILT_FILES = re.compile(r"config\.pbtxt|warmup/sample\d+_input\d+|1/(model\.\w+|servables)(/.*)?", re.DOTALL)


def is_loaded(name: Path) -> bool:
    """Whether Triton may load this file, named from its model's folder: it is where ours are, or in another version."""
    return bool(_BUILT_FILES.fullmatch(str(name))) or (name.parts[0].isdecimal() and name.parts[0] != "1")


def presumed_files(folder: Path) -> list[str]:
    """What a build wrote, for the record of an earlier release, which does not list that."""
    return [name for file in folder.rglob("*") if _BUILT_FILES.fullmatch(name := str(file.relative_to(folder)))]


def save_foreign_files(old: Path, ours: Collection[str], heir: Path) -> None:
    """Link each file of `old` that is not among `ours` into the model `heir`.

    A file keeps its place if the heir has the same name, unless it could change what Triton loads. Any other goes
    into the heir's folder `kept`.
    """
    for file in sorted(old.rglob("*")):
        name = file.relative_to(old)
        if (
            str(name) in ours
            or (file.is_dir() and not file.is_symlink())
            or {"__pycache__", STAGING_SUFFIX} & {*name.parts}
        ):
            continue
        if name.parts[0] != KEPT and (old.name != heir.name or is_loaded(name)):
            name = Path(KEPT, old.name, name)
        _link(file, heir / name)


def _link(file: Path, target: Path) -> None:
    """A target that is taken by another file gets a number."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for free in itertools.chain([target], (target.with_name(f"{target.name}.{n}") for n in itertools.count(1))):
        if not os.path.lexists(free):
            break
        if os.path.samestat(free.lstat(), file.lstat()):
            return
    try:
        os.link(file, free, follow_symlinks=False)
    except OSError:
        shutil.copy2(file, free, follow_symlinks=False)
