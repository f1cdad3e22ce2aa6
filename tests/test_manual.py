"""The manual lists every public name, and its links lead somewhere."""

import importlib
import re
from pathlib import Path

import pytest

import sparsetrain

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "name", ["sparsetrain", *(f"sparsetrain.{part}" for part in sparsetrain._PUBLIC_SUBPACKAGES)]
)
def test_public_names_are_listed_and_described(name):
    module = importlib.import_module(name)
    (row,) = re.findall(rf"^\| `{name}` \| (.*) \|$", PAGES[ROOT / "docs/python.md"], re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", row)) == sorted(module.__all__)
    elsewhere = "\n".join(PAGES.values()).replace(row, "")
    for public in module.__all__:
        assert getattr(module, public).__doc__
        assert re.search(rf"[`.]{public}\b", elsewhere), public


def test_links_lead_somewhere_and_the_readme_to_every_page():
    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
    assert not [
        page.name
        for page in list(PAGES)[1:]
        if f"(docs/{page.name})" not in PAGES[ROOT / "README.md"]
    ]
