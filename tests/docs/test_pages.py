"""The manual's examples run, what it names and links to exists, and nothing is left out of it."""

import importlib
import re
import shutil
import sys
import textwrap
import types

import pytest
from support import ROOT, generate_prose

README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


def list_examples(page):
    blocks = FENCED.findall(page.read_text(encoding="utf-8"))
    return [textwrap.dedent(code) for language, code in blocks if language == "python"]


def read_prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def list_links(page):
    """The file and the anchor, which may be empty, of each link that stays in the project."""
    text = re.sub(r"`[^`\n]*`", "", read_prose(page))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / (target or page.name)).resolve(), anchor


def list_anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if list_examples(page)], ids=get_page_name)
def test_examples_run(page, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "corpus.txt").write_bytes(generate_prose(60_000))
    shutil.copy(tiny_model("text"), tmp_path / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"example_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, example in enumerate(list_examples(page), 1):
        exec(compile(example, f"{get_page_name(page)}, example {number}", "exec"), module.__dict__)


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_links_lead_somewhere(page):
    invalid = [
        f"{target.name}#{anchor}"
        for target, anchor in list_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert invalid == []


def test_links_lead_from_the_readme_to_every_page_and_image():
    reached, unread = {README}, [README]
    while unread:
        targets = {target for target, _ in list_links(unread.pop())} - reached
        reached |= targets
        unread += targets.intersection(PAGES)
    files = [*PAGES, *ROOT.glob("docs/images/*")]
    assert [get_page_name(file) for file in files if file not in reached] == []


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_the_source_files_that_a_page_names_exist(page):
    directories = {path.name for path in ROOT.iterdir() if any(path.glob("*.py"))}
    paths = re.findall(r"`((\w+)/[\w./-]*)`", read_prose(page))
    assert [path for path, top in paths if top in directories and not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("module", "page"),
    [
        ("bitfold", "reference/api.md"),
        ("bitfold.models", "reference/api.md"),
        ("bitfold.testing", "reference/api.md"),
        ("bitfold.theory", "reference/theory.md"),
    ],
)
def test_the_reference_has_every_public_name(module, page):
    named = re.findall(r"`(?:bitfold\.)?(\w+)", read_prose(ROOT / "docs" / page))
    assert set(importlib.import_module(module).__all__) - set(named) == set()
