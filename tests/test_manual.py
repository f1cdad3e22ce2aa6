"""The manual lists every public name and every page, and its links and paths lead somewhere."""

import importlib
import re
from pathlib import Path

import pytest

import sparsetrain

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = {path: path.read_text() for path in sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])}
PUBLIC_MODULES = [
    "sparsetrain",
    *(f"sparsetrain.{name}" for name in sparsetrain._PUBLIC_SUBPACKAGES),
]


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_public_names_are_listed_and_described(name):
    module = importlib.import_module(name)
    api_page = PAGES[DOCS / "reference/python.md"]
    (row,) = re.findall(rf"^\| `{name}` \| (.*) \|$", api_page, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", row)) == sorted(module.__all__)
    elsewhere = "\n".join(PAGES.values()).replace(row, "")
    for public in module.__all__:
        assert getattr(module, public).__doc__
        assert re.search(rf"[`.]{public}\b", elsewhere), public


def test_links_lead_somewhere():
    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_the_index_lists_every_page():
    index = PAGES[DOCS / "README.md"]
    assert not [page for page in DOCS.glob("*/*.md") if f"({page.relative_to(DOCS)})" not in index]


def test_the_source_files_that_the_manual_names_exist():
    named = set(re.findall(r"`((?:\w+/)+\w+\.(?:py|cuh?))`", "\n".join(PAGES.values())))
    assert named
    places = (ROOT, ROOT / "sparsetrain")
    assert not [name for name in named if not any((place / name).exists() for place in places)]


def test_the_pages_that_the_source_names_exist():
    folders = ("sparsetrain", "callbacks", "csrc")
    sources = [path for name in folders for path in (ROOT / name).rglob("*")]
    texts = [path.read_text() for path in sources if path.suffix in (".py", ".cu", ".cuh")]
    named = set(re.findall(r"docs/[\w/-]+\.md", "\n".join(texts)))
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]
