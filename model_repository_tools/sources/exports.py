"""Finds a service's exports, one per version, in a file, a folder or an archive."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.backends.servable.mindspore_api.definition import CONFIG_FILE
from model_repository_tools.sources import archives
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import UserError

MODEL_SUFFIXES = (".mindir", ".onnx", ".savedmodel", ".om", ".ms")
"""Of the files that a servable may declare."""
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_DEEPEST = 4  # wrapping folders
_ADVICE = {
    (".h5", ".hdf5", ".keras"): "a Keras file. Export it where it was trained: "
    "keras.models.load_model(FILE).export('exported')",
    (".ckpt", ".index", ".meta", "checkpoint"): "a TensorFlow checkpoint, which has weights but no signature. "
    "Restore it in the code that trained it, then export: tf.saved_model.save(model, 'exported')",
    (".pb", ".pbtxt", ".graphdef"): "a frozen graph, which has no signature. Import it with tf.import_graph_def, then "
    "export: tf.compat.v1.saved_model.simple_save(session, 'exported', inputs={...}, outputs={...})",
    (".mindir",): f"a MindIR file, which is served as part of a servable. Name the folder that holds {CONFIG_FILE}",
    (".pt", ".pth"): "a PyTorch file. Export it: torch.onnx.export(model, example_inputs, 'model.onnx')",
}


@dataclass(frozen=True)
class Export:
    version: int
    path: Path
    """A SavedModel's folder, an ONNX file, or a servable's config file."""
    name: str = ""
    """What a servable's code knows it as: its folder's name."""

    @property
    def format(self) -> str:
        return "savedmodel" if self.path.is_dir() else "servable" if self.path.name == CONFIG_FILE else "onnx"


def find_exports(service: ServiceConfig, path: Path, scratch: Path, limit: int) -> tuple[list[Export], list[str]]:
    """Return the versions that the service asks for, oldest first, and notes for the user."""
    if not path.exists():
        raise UserError("there is no such file or folder; check the path")
    if path.is_file() and not _advice(path) and archives.is_archive(path):
        archives.unpack(path, scratch, limit)
        path = scratch
    if service.entry and path.is_dir():
        path = _entry(path, service.entry)
    if path.name in (*_SAVED_MODEL_FILES, CONFIG_FILE):
        path = path.parent
    notes: list[str] = []
    if path.is_dir() and (config := path.parent / CONFIG_FILE).is_file() and _is_version(path):
        found = {int(path.name): config}  # The user named one version's folder.
    else:
        found = {1: _onnx_file(path)} if path.is_file() else _versions(path, notes, _DEEPEST)
        if path.name.isdecimal() and len(found) == 1 and path in (found.get(1), found.get(1, path).parent):
            found = {int(path.name): found[1]}  # Likewise.
    if not found:
        raise _nothing_in(path)
    if found.get(1, path).name == CONFIG_FILE and not servable_versions(found[1].parent):
        # As in MindSpore Serving, a servable without version folders runs as any version that is asked for.
        found = dict.fromkeys(filter(None, service.versions.named), found[1]) or found
    exports = []
    for version in _choose(service, sorted(found)):
        folder = found[version].parent
        name = service.name if folder == scratch else folder.name  # An archive may have no wrapping folder.
        exports.append(Export(version, found[version], name if found[version].name == CONFIG_FILE else ""))
    return exports, notes


def is_saved_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SAVED_MODEL_FILES)


def servable_versions(folder: Path) -> dict[int, Path]:
    """A servable's version folders, empty ones too."""
    found: dict[int, Path] = {}
    for path in filter(_is_version, _listing(folder)):
        if found.setdefault(int(path.name), path) != path:
            raise UserError(f"two of its folders are version {int(path.name)}; remove one")
    return found


def _is_version(path: Path) -> bool:
    return path.name.isascii() and path.name.isdecimal() and int(path.name) > 0 and path.is_dir()


def _choose(service: ServiceConfig, present: list[int]) -> list[int]:
    wanted = {*service.versions.named, *service.labels.values()}
    if missing := wanted.difference(present):
        raise UserError(f"it has no version {min(missing)}; choose among {', '.join(map(str, present))}")
    chosen = sorted(wanted.union(present[::-1][: service.versions.latest]))
    if not chosen:
        raise UserError("its version policy names no version; list one")
    return chosen


def _entry(folder: Path, entry: str) -> Path:
    for base in (folder, *filter(Path.is_dir, _listing(folder))):
        if (path := archives.inside(base, entry)).exists():
            return path
    raise UserError(f"it does not hold the entry {entry!r}; correct or remove that setting")


def _listing(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _versions(folder: Path, notes: list[str], depth: int) -> dict[int, Path]:
    if (folder / CONFIG_FILE).is_file():
        return dict.fromkeys(servable_versions(folder) or [1], folder / CONFIG_FILE)
    if is_saved_model(folder):
        return {1: folder}
    listing = _listing(folder)
    if (folder / "config.pbtxt").is_file():
        raise UserError("it is a Triton model already; run its repository with `tritongate triton REPOSITORY`")
    folders = [path for path in listing if path.is_dir()] if depth else []
    found: dict[int, Path] = {}
    for path in folders:
        if path.name.isascii() and path.name.isdecimal():
            inner = _versions(path, notes, depth - 1)
            if len(inner) != 1:
                notes.append(f"the folder {path.name} does not hold one model, and is passed over")
            elif int(path.name) in found:
                raise UserError(f"two of its folders are version {int(path.name)}; remove one")
            else:
                (found[int(path.name)],) = inner.values()
    if found:
        return found
    candidates = {path: {1: path} for path in listing if path.is_file() and path.suffix.lower() == ".onnx"}
    candidates = candidates or {path: inner for path in folders if (inner := _versions(path, notes, depth - 1))}
    if len(candidates) > 1:
        names = ", ".join(path.name for path in list(candidates)[:10])
        raise UserError(f"it holds several models ({names}); name one, in the path or with `entry`")
    return next(iter(candidates.values()), {})


def _onnx_file(path: Path) -> Path:
    with path.open("rb") as file:
        starts_like_onnx = file.read(1) == b"\x08"
    if path.suffix.lower() == ".onnx" or (starts_like_onnx and not _advice(path)):
        return path
    raise _nothing_in(path)


def _advice(path: Path) -> str | None:
    name = path.name.lower().partition(".data-0")[0]
    return next((advice for endings, advice in _ADVICE.items() if name.endswith(endings)), None)


def _nothing_in(path: Path) -> UserError:
    for file in [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("*/*")]):
        if advice := _advice(file):
            return UserError(f"{file.name} is {advice}")
    return UserError(
        "it holds no model; expected a SavedModel folder, a folder of numbered versions, an .onnx file, "
        f"a folder with a {CONFIG_FILE}, an archive of one of those, an EAS service .json, a models.config or a .yaml"
    )
