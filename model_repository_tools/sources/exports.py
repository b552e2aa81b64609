"""Fetches a service's source, and finds its exports, one per version, in a file, a folder or an archive."""

from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.backends.servable.mindspore_api.definition import CONFIG_FILE
from model_repository_tools.sources import archives, locations
from model_repository_tools.sources.download import Downloads, fetch_file, retrying, store_of
from model_repository_tools.sources.service import ServiceConfig
from model_repository_tools.sources.store import Store
from model_repository_tools.sources.stored_versions import StoredVersions
from tritongate_core.errors import NoVersionYetError, UserError
from tritongate_core.files import inside, visible_children
from tritongate_core.model_formats import FORMATS, STANDALONE, recognise

_SERVABLE = "servable"
_MAX_DEPTH = 4  # How many folders may wrap an export.
TORCH_EXPORT = (
    "torch.onnx.export(torch.jit.load(FILE).eval(), (example,), 'model.onnx', dynamo=False, "
    "input_names=['x'], output_names=['y'], dynamic_axes={'x': {0: 'batch'}, 'y': {0: 'batch'}})"
)
"""The default exporter takes no TorchScript, and an axis that is not listed is fixed at the example's size."""
_TORCH_ADVICE = (
    "Export it to ONNX, naming every input and output and each axis that varies; "
    f"if it is not TorchScript, put your model in place of torch.jit.load(FILE): {TORCH_EXPORT}"
)
_ADVICE = {
    (".h5", ".hdf5", ".keras"): "a Keras file. Export it where it was trained: "
    "keras.models.load_model(FILE).export('exported')",
    (".ckpt", ".index", ".meta", "checkpoint"): "a TensorFlow checkpoint, which has weights but no signature. "
    "Restore it in the code that trained it, then export: tf.saved_model.save(model, 'exported')",
    (".pb", ".pbtxt", ".graphdef"): "a frozen graph, which has no signature. Import it with tf.import_graph_def, then "
    "export: tf.compat.v1.saved_model.simple_save(session, 'exported', inputs={...}, outputs={...})",
    (".pt", ".pth", ".torchscript"): f"a PyTorch file. {_TORCH_ADVICE}",
    ("constants.pkl", "data.pkl"): f"part of a PyTorch file. {_TORCH_ADVICE}",  # Such a file is a zip archive.
} | {
    (one.suffix,): f"{one.title}, which is served as part of a servable. Name the folder that holds {CONFIG_FILE}"
    for one in FORMATS
    if not one.standalone
}


@dataclass(frozen=True)
class Export:
    version: int
    path: Path
    """The model's folder or file, or a servable's config file."""
    format: str
    """The name of its model format, or `servable`."""
    name: str = ""
    """For a servable, the name of its folder, by which its own code imports it."""

    @property
    def is_servable(self) -> bool:
        return self.format == _SERVABLE


def fetch_source(
    service: ServiceConfig, folder: Path, limit: int, cache: Path | None = None
) -> tuple[list[Export], Path | None, list[str]]:
    """Return what a build of the service needs: its exports, its warm-up file if usable, and warnings for the user.

    `folder` is for this call. With a `cache` that lasts, and is the service's own, nothing is downloaded twice.
    """
    if not service.location:
        raise UserError("it has no source; set one")
    if service.device != "gpu" and (service.tensorrt or service.mixed_precision):
        raise UserError("TensorRT and mixed precision need a GPU; add --device gpu")
    downloads = Downloads(cache or folder / "downloads", limit)
    exports, notes = _fetch_exports(service, downloads, folder / "unpacked")
    servable, warmup = any(export.is_servable for export in exports), None
    if service.distributed and not servable:
        raise UserError("only a servable can have `distributed`; remove it")
    if service.warmup and servable and not service.policy.idempotent:  # If it is, the release check replays them.
        notes.append("the warm-up file is not used: a servable's models are warmed with synthesised inputs")
    elif service.warmup:
        try:
            if not (file := fetch_file(service.warmup, downloads, service.oss_endpoint)).is_file():
                raise UserError("there is no such file")
            warmup = file
        except UserError as error:
            notes.append(f"the warm-up file {locations.redacted(service.warmup)} is not used: {error}")
    downloads.drop_unused()
    return exports, warmup, notes


def _fetch_exports(service: ServiceConfig, downloads: Downloads, scratch: Path) -> tuple[list[Export], list[str]]:
    store = store_of(service.location, service.oss_endpoint)
    if store and (found := retrying(lambda: _fetch_stored_versions(service, store, downloads, scratch))):
        return found
    path = fetch_file(service.location, downloads, service.oss_endpoint)
    return find_exports(service, path, scratch, downloads.limit)


def _fetch_stored_versions(
    service: ServiceConfig, store: Store, downloads: Downloads, scratch: Path
) -> tuple[list[Export], list[str]] | None:
    """None if the URL names one object rather than a folder."""
    listing = store.list()
    if store.name in listing.objects:
        return None
    notes: list[str] = []
    stored = StoredVersions(store, listing, lambda folder: _locate_versions(service, folder, notes))
    # A partial version counts as absent, unless that would mean serving nothing, or another than was asked or served.
    named = {*service.versions.named, *service.labels.values()}
    partial = [
        one for one in stored.versions if stored.is_partial(one) and not (one in named or downloads.earlier(one))
    ]
    present = [version for version in stored.versions if version not in partial] or stored.versions
    chosen = _choose_versions(service, present, notes)
    notes += [
        f"version {version} is still being uploaded, and is left out" for version in partial if version > chosen[0]
    ]
    return [_export(service, version, stored.download(version, downloads), scratch) for version in chosen], notes


def find_exports(service: ServiceConfig, path: Path, scratch: Path, limit: int) -> tuple[list[Export], list[str]]:
    """Return the versions that the service asks for, oldest first, and notes for the user."""
    if not path.exists():
        raise UserError("there is no such file or folder; check the path")
    if path.is_file() and not _advice(path) and archives.is_archive(path):
        archives.unpack(path, scratch, limit)
        path = scratch
    notes: list[str] = []
    found = _locate_versions(service, path, notes)
    chosen = _choose_versions(service, sorted(found), notes)
    return [_export(service, version, found[version], scratch) for version in chosen], notes


def _locate_versions(service: ServiceConfig, path: Path, notes: list[str]) -> dict[int, Path]:
    """Each version's export. This goes by the names of files and folders, and reads none."""
    if service.entry and path.is_dir():
        path = _find_entry(path, service.entry)
    if path.name in locations.MARKER_FILES:
        path = path.parent
    if (config := path.parent / CONFIG_FILE).is_file() and _is_version(path):
        found = {int(path.name): config}  # The user named one version folder of a servable.
    else:
        found = {1: path} if path.is_file() else _find_versions(path, notes, _MAX_DEPTH)
        if path.name.isdecimal() and len(found) == 1 and path in (found.get(1), found.get(1, path).parent):
            found = {int(path.name): found[1]}  # The user named one version folder of a model.
    if not found:
        raise _no_model_error(path)
    if found.get(1, path).name == CONFIG_FILE and not servable_versions(found[1].parent):
        # As in MindSpore Serving, a servable without version folders runs as any version that is asked for.
        found = dict.fromkeys(filter(None, service.versions.named), found[1]) or found
    return found


def _export(service: ServiceConfig, version: int, path: Path, scratch: Path) -> Export:
    if path.name != CONFIG_FILE:
        return Export(version, path, _format_name(path))
    has_no_folder = path.parent == scratch  # An archive need not have a top folder.
    return Export(version, path, _SERVABLE, service.name.rpartition("/")[2] if has_no_folder else path.parent.name)


def servable_versions(folder: Path) -> dict[int, Path]:
    """A servable's version folders, including empty ones."""
    found: dict[int, Path] = {}
    for path in filter(_is_version, visible_children(folder)):
        if found.setdefault(int(path.name), path) != path:
            raise UserError(f"two of its folders are version {int(path.name)}; remove one")
    return found


def _is_version(path: Path) -> bool:
    return path.name.isascii() and path.name.isdecimal() and int(path.name) > 0 and path.is_dir()


def _choose_versions(service: ServiceConfig, present: list[int], notes: list[str]) -> list[int]:
    versions = service.versions
    if versions.latest == 0 and not versions.named:
        raise UserError("its version policy names no version; list one")
    wanted = {*versions.named, *service.labels.values()} - versions.skipped
    missing = wanted.difference(present)
    newest = [version for version in reversed(present) if version not in versions.skipped][: versions.latest]
    retained = [version for version in present if version == versions.retained and version not in versions.skipped]
    chosen = sorted((wanted - missing).union(newest, retained))
    has_default = not all(map(service.is_only_by_name, chosen))
    if required := missing.difference(versions.optional) if has_default else missing:
        raise UserError(f"it has no version {min(required)}; choose among {', '.join(map(str, present))}")
    if not has_default:
        raise NoVersionYetError("it has no other version to serve")
    notes += [
        f"it has no version {version}, which its settings name; the others are served" for version in sorted(missing)
    ]
    return chosen


def _find_entry(folder: Path, entry: str) -> Path:
    for base in (folder, *filter(Path.is_dir, visible_children(folder))):
        if (path := inside(base, entry)).exists():
            return path
    raise UserError(f"it does not hold the entry {entry!r}; correct or remove that setting")


def _find_versions(folder: Path, notes: list[str], depth: int) -> dict[int, Path]:
    if (folder / CONFIG_FILE).is_file():
        return dict.fromkeys(servable_versions(folder) or [1], folder / CONFIG_FILE)
    if recognise(folder):
        return {1: folder}
    listing = visible_children(folder)
    if (folder / "config.pbtxt").is_file():
        raise UserError("it is a Triton model already; run its repository with `tritongate triton REPOSITORY`")
    folders = [path for path in listing if path.is_dir()] if depth else []
    found: dict[int, Path] = {}
    for path in folders:
        if path.name.isascii() and path.name.isdecimal():
            inner = _find_versions(path, notes, depth - 1)
            if len(inner) != 1:
                notes.append(f"the folder {path.name} does not hold one model, and is ignored")
            elif int(path.name) in found:
                raise UserError(f"two of its folders are version {int(path.name)}; remove one")
            else:
                (found[int(path.name)],) = inner.values()
    if found:
        return found
    candidates = {path: {1: path} for path in listing if path.is_file() and recognise(path)}
    candidates = candidates or {path: inner for path in folders if (inner := _find_versions(path, notes, depth - 1))}
    if len(candidates) > 1:
        names = ", ".join(path.name for path in list(candidates)[:10])
        raise UserError(f"it holds several models ({names}); name one, in the path or with `entry`")
    return next(iter(candidates.values()), {})


def _format_name(path: Path) -> str:
    """Go by the export's file names, or else by its first bytes."""
    if recognised := recognise(path):
        return recognised.name
    with path.open("rb") as file:
        head = file.read(16)
    for model_format in STANDALONE:
        if model_format.magic and head.startswith(model_format.magic) and not _advice(path):
            return model_format.name
    raise _no_model_error(path)


def _advice(path: Path) -> str | None:
    """For a model file that cannot be served as it is: what it is, and what to do."""
    name = path.name.lower().partition(".data-0")[0]
    return next((advice for endings, advice in _ADVICE.items() if name.endswith(endings)), None)


def _no_model_error(path: Path) -> UserError:
    for file in [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("*/*")]):
        if advice := _advice(file):
            return UserError(f"{file.name} is {advice}")
    # TensorFlow Serving waits for the first version of a folder that is empty, or whose versions are still arriving.
    awaited = path.is_dir() and all(
        child.name.isdecimal() or child.name.startswith("temp") for child in visible_children(path)
    )
    return (NoVersionYetError if awaited else UserError)(
        "it holds no model; expected a SavedModel folder, a folder of numbered versions, an .onnx file, "
        f"a folder with a {CONFIG_FILE}, an archive of one of those, an EAS service .json, a models.config or a .yaml"
    )
