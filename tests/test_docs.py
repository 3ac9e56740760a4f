"""Every relative link, anchor, source path and name in the README, the changelog and docs/ resolves."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = "benchmarks|client|cluster|core|docker|docs|examples|helm|models|proto|scripts|sdk|tests|workers"
# An example, and programs.
NOT_IN_THE_SOURCE = {"top_a", "chromium", "git", "iproute2", "micromamba", "strace", "venv"}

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


@pytest.mark.parametrize("name", ["architecture.md", "development.md", "models.md"])
def test_source_names_exist(name):
    """The pages for contributors name classes and functions, which a rename must not leave behind."""
    folders = ("cluster", "core", "models", "proto", "sdk", "tests/contract", "tests/support", "workers")
    sources = [ROOT / "tests/test_layering.py", *(p for f in folders for p in (ROOT / f).rglob("*.py"))]
    known = {word for path in sources for word in re.findall(r"\w+", path.read_text())}
    names = re.findall(r"`([\w.]+)(?:=\w+)?`", prose(ROOT / "docs" / name))
    words = {word for dotted in names for word in re.findall(r"\w+", dotted)}
    assert sorted(words - known - NOT_IN_THE_SOURCE) == []


@pytest.mark.parametrize(
    ("section", "reference"), [("Flags", "deployment.schema.json"), ("Metrics", "observability.md")]
)
def test_the_migration_page_maps_to_keys_and_metrics_that_exist(section, reference):
    table = (ROOT / "docs/migrating.md").read_text().split(f"## {section}\n")[1].split("\n## ")[0]
    ours = " ".join(row.split("|")[3] for row in table.splitlines() if row.startswith("| `"))
    names = set(re.findall(r"`(?:\w+\.)?(\w+)(?:`|:|\{)", ours)) - {"jinja"}
    known = set(re.findall(r'["`](\w+)["`]', (ROOT / "docs" / reference).read_text()))
    assert len(names) > 10 and names <= known
