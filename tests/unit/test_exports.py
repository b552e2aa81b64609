"""Finding exports in folders and archives."""

import io
import shutil
import tarfile
import zipfile

import pytest

from model_repository_tools.sources.exports import find_exports
from model_repository_tools.sources.service import ServiceConfig, Versions
from tritongate_core.errors import UserError
from tritongate_core.files import list_files


@pytest.fixture
def find(tmp_path):
    def find(path, limit=1 << 20, **settings):
        exports, _ = find_exports(ServiceConfig("s", str(path), **settings), path, tmp_path / "scratch", limit)
        return {export.version: str(export.path.relative_to(tmp_path)) for export in exports}

    return find


def tree(root, *files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"\x08")
    return root


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [10]),
        ({"versions": Versions(None)}, [1, 9, 10]),
        ({"versions": Versions(2)}, [9, 10]),
        ({"versions": Versions(0, (9,))}, [9]),
        ({"labels": {"stable": 1}}, [1, 10]),
    ],
)
def test_versions_are_chosen_by_number(find, tmp_path, settings, expected):
    files = ("00000001/saved_model.pb", "9/model.onnx", "10/saved_model.pb", "11/unfinished", "temp-12/saved_model.pb")
    assert list(find(tree(tmp_path / "m", *files), **settings)) == expected


@pytest.mark.parametrize("named", ["m/007", "m/007/saved_model.pb"])
def test_a_version_folder_keeps_its_number(find, tmp_path, named):
    tree(tmp_path, "m/007/saved_model.pb")
    assert find(tmp_path / named) == {7: "m/007"}


@pytest.mark.parametrize("kind", ["gztar", "tar", "bztar", "xztar", "zip"])
@pytest.mark.parametrize("wrapper", ["", "outer/inner/"])
def test_an_archive_is_unpacked_whatever_its_name(find, tmp_path, kind, wrapper):
    tree(tmp_path / "m", f"{wrapper}saved_model.pb", f"{wrapper}variables/v", "__MACOSX/x/saved_model.pb")
    archive = shutil.move(shutil.make_archive(tmp_path / "packed", kind, tmp_path / "m"), tmp_path / "download")
    assert find(archive) == {1: f"scratch/{wrapper}".rstrip("/")}
    assert (tmp_path / "scratch" / wrapper / "variables/v").read_bytes() == b"\x08"


def test_an_entry_picks_one_of_several_models(find, tmp_path):
    folder = tree(tmp_path / "m", "wrap/a.onnx", "wrap/b.onnx")
    with pytest.raises(UserError, match=r"several models \(a.onnx, b.onnx\)"):
        find(folder)
    assert find(folder, entry="b.onnx") == {1: "m/wrap/b.onnx"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["model.h5"], r"Keras file.*export\("),
        (["model.keras"], "Keras file"),
        (["checkpoint", "model.ckpt-5.data-00000-of-00001"], "checkpoint.*tf.saved_model.save"),
        (["frozen.pb"], "frozen graph.*simple_save"),
        (["model.pt"], "torch.onnx.export"),
        (["notes.txt"], "holds no model"),
        (["1/saved_model.pb", "01/saved_model.pb"], "two of its folders are version 1"),
        (["a/config.pbtxt", "a/1/model.onnx"], "tritongate triton"),
    ],
)
def test_what_cannot_be_served_gets_advice(find, tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        find(tree(tmp_path / "m", *files))


def tar_of(path, **member):
    info = tarfile.TarInfo()
    for key, value in member.items():
        setattr(info, key, value)
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("m/saved_model.pb"))
        archive.addfile(info, io.BytesIO(bytes(info.size)))
    return path


@pytest.mark.parametrize(
    "member",
    [
        {"name": "../escaped"},
        {"name": "m/../../escaped"},
        {"name": "m/link", "type": tarfile.SYMTYPE, "linkname": "../../escaped"},
        {"name": "m/link", "type": tarfile.SYMTYPE, "linkname": "/escaped"},
        {"name": "m/link", "type": tarfile.LNKTYPE, "linkname": "../escaped"},
    ],
)
def test_a_tar_that_escapes_its_folder_is_refused(find, tmp_path, member):
    with pytest.raises(UserError, match="outside its folder"):
        find(tar_of(tmp_path / "a.tgz", **member))
    assert not (tmp_path / "escaped").exists()


def test_a_link_within_a_tar_becomes_a_copy(find, tmp_path):
    find(tar_of(tmp_path / "a.tgz", name="m/link", type=tarfile.SYMTYPE, linkname="saved_model.pb"))
    assert [path.is_symlink() for path in (tmp_path / "scratch/m").iterdir()] == [False, False]


@pytest.mark.parametrize(
    ("name", "size", "message"), [("..\\escaped", 1, "outside"), ("big", 2 << 20, "more than 1 MB")]
)
def test_a_zip_that_escapes_or_is_too_large_is_refused_before_anything_is_written(find, tmp_path, name, size, message):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("saved_model.pb", b"")
        archive.writestr(name, bytes(size))
    with pytest.raises(UserError, match=message):
        find(tmp_path / "a.zip")
    assert not list((tmp_path / "scratch").iterdir())


def test_a_tar_that_is_too_large_is_refused(find, tmp_path):
    with pytest.raises(UserError, match=r"more than 1 MB.*--max-source-mb"):
        find(tar_of(tmp_path / "a.tgz", name="big", size=2 << 20))


def test_a_cut_archive_is_explained(find, tmp_path):
    path = tar_of(tmp_path / "a.tgz", name="m/big", size=500_000)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match="cannot be unpacked"):
        find(path)


def test_links_back_into_an_export_are_not_followed_and_other_links_are(tmp_path):
    for name in ("export/saved_model.pb", "shared/vocabulary"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    links = {"export/a": ".", "export/b": ".", "export/assets": "../shared", "shared/back": "../export"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    assert list_files(tmp_path / "export") == [
        tmp_path / "export/assets/vocabulary",
        tmp_path / "export/saved_model.pb",
    ]
