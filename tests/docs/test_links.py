"""The manual's links resolve, and the code that papers.md cites exists."""

import ast
import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("web/docs/**/*.md")]


@cache
def render_page(page):
    html = MarkdownIt().enable("table").render(page.read_text(encoding="utf-8"))
    return BeautifulSoup(html, "html.parser")


def get_anchors(page):
    """Return the anchors that GitHub derives from the headings."""
    headings = render_page(page).select("h1, h2, h3, h4, h5, h6")
    return {re.sub(r"[^\w -]", "", h.text.lower()).replace(" ", "-") for h in headings}


def find_broken_links(page):
    for element in render_page(page).select("a[href], img[src]"):
        link = urlsplit(element.get("href") or element["src"])
        target = page.parent / unquote(link.path) if link.path else page
        if link.scheme:
            continue
        if not target.exists() or (
            link.fragment and unquote(link.fragment) not in get_anchors(target)
        ):
            yield link.geturl()


def iterate_definitions(node, prefix=""):
    for child in node.body:
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield prefix + child.name
            yield from iterate_definitions(child, f"{prefix}{child.name}.")


def find_invalid_citations(page):
    """A link to code is `file.py::name`, or either half. One to a test has its name as a title."""
    for link in render_page(page).select("a[href$='.py']"):
        file = page.parent / link["href"]
        names = {file.name, *iterate_definitions(ast.parse(file.read_bytes()))}
        cited = link.code.text.split("::") if link.code else []
        if file.name.startswith("test_"):
            cited = [link.get("title", "a test with no name")]
        yield from (name for name in cited if name not in names)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_and_anchors_resolve(page):
    assert list(find_broken_links(page)) == []


def test_cited_symbols_exist():
    page = ROOT / "docs/papers.md"
    assert render_page(page).select("a[href$='.py'] code")
    assert list(find_invalid_citations(page)) == []


def test_invalid_links_and_citations_are_detected(config_writer):
    config_writer("a b.md", "# The user's `files`")
    config_writer("code.py", "class Kept:\n    def method(self): ...")
    config_writer("test_code.py", "def test_kept(): ...")
    page = config_writer(
        "page.md",
        "[a](a%20b.md#the-users-files) [b](a%20b.md#gone) [c](#gone) ![d](d.png) <img src='e.png'>"
        "[`code.py::Kept.method`](code.py) [`other.py::method`](code.py)"
        '[f](test_code.py "test_kept") [g](test_code.py "test_gone")',
    )
    assert list(find_broken_links(page)) == ["a%20b.md#gone", "#gone", "d.png", "e.png"]
    assert list(find_invalid_citations(page)) == ["other.py", "method", "test_gone"]
