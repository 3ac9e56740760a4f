"""Every relative link, anchor and source path in the README, the changelog and docs/ resolves."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = "benchmarks|client|cluster|core|docker|docs|examples|helm|models|proto|scripts|sdk|tests|workers"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The page's headings, as GitHub turns them into anchors."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_anchors_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


@each_page
def test_source_paths_exist(page):
    """A path is written from the repository's root: in backticks, in a command, or as a benchmark's module."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL))
    paths = re.findall(rf"(?<![\w./-])(?:{FOLDERS}|\.ci)/[\w./-]*", code)
    paths += re.findall(r"(?<![\w./-])\w[\w/]*/\w+\.py\b", code)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"\bbenchmarks\.(\w+)", code)]
    assert sorted({path for path in paths if not (ROOT / path).exists()}) == []
