"""Every relative link in the Markdown files, and every page that another file names, leads somewhere."""

import os
import re
from pathlib import Path

from tests.support.corpus import ROOT

_CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
_LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")
_PAGE = re.compile(r"(?<![\w/.-])docs/[\w/-]+\.\w+(?:#[\w-]+)?")
_NOT_SOURCE = {"__pycache__", "build", "dist", "data", "released"}


def source_files():
    for folder, subfolders, names in os.walk(ROOT):
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and name not in _NOT_SOURCE]
        yield from (Path(folder, name) for name in names)


def prose(page):
    return _CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each link's text, and the file and anchor that it leads to."""
    for link in _LINK.findall(prose(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


def resolves(file, anchor):
    return file.exists() and (not anchor or anchor in anchors(file))


def test_every_relative_link_and_anchor_resolves():
    pages = [*(file for file in source_files() if file.suffix == ".md"), *(ROOT / "tests").glob("**/README.md")]
    found = [(page, *link) for page in pages for link in links(page)]
    assert found
    assert [f"{page}: {link}" for page, link, file, anchor in found if not resolves(file, anchor)] == []


def test_every_page_that_a_file_names_exists():
    texts = {file: file.read_text(errors="replace") for file in source_files() if file.stat().st_size < 1 << 20}
    found = [(file, *name.partition("#")) for file, text in texts.items() for name in _PAGE.findall(text)]
    assert found
    assert [f"{file}: {path}#{anchor}" for file, path, _, anchor in found if not resolves(ROOT / path, anchor)] == []


def test_the_readme_links_to_every_page():
    linked = {file for _, file, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in (ROOT / "docs").glob("**/*.md")} - linked == set()
