"""The documentation's examples run, its links lead somewhere, and it names the whole interface."""

import re
from pathlib import Path

import pytest
import small_decoders
import small_tflite

import exact8

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON_BLOCK = re.compile(r"^```(?:python|py)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"```.*?```|`[^`]*`", re.DOTALL)
LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#]+)[^)]*\)")
ANCHORED_LINK = re.compile(r"\]\(([\w./-]+\.md)?#([^)]+)\)")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if PYTHON_BLOCK.search(read(page))], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks run in order and share their names. A traceback gives the page's own line numbers."""
    monkeypatch.chdir(tmp_path)
    small_decoders.write(tmp_path / "smollm2", "genai-int4")  # It stands in for the pages' language model.
    (tmp_path / "model.tflite").write_bytes(small_tflite.seeded_classifier()[0].content())
    text, names = read(page), {"__name__": __name__}
    for block in PYTHON_BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec", dont_inherit=True), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files(page):
    targets = LOCAL_LINK.findall(CODE.sub("", read(page)))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_headings(page):
    def anchors(target):
        return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in HEADING.findall(read(target))]

    links = ANCHORED_LINK.findall(CODE.sub("", read(page)))
    assert [(file, name) for file, name in links if name not in anchors(page.parent / (file or page.name))] == []


def test_readme_lists_every_page():
    listed = LOCAL_LINK.findall(read(ROOT / "README.md"))
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in listed] == []


def test_api_page_has_every_public_name():
    text = read(ROOT / "docs/api.md")
    assert [name for name in exact8.__all__ if not re.search(rf"`(exact8\.)?{name}\b", text)] == []
