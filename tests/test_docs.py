"""The docs' tables hold stored results, and their links lead somewhere."""

import json
import re

import pytest

LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")
NUMBER = re.compile(r"(?<![\w.])\d[\d,]*(?:\.\d+)?")


def numbers_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [number for item in value for number in numbers_in(item)]
    return [value] if isinstance(value, int | float) else []


def figures_in(section):
    """As written. Headers and first columns are labels."""
    figures = []
    for table in re.findall(r"(?:^\|.*\n)+", section, flags=re.MULTILINE):
        for row in table.splitlines()[2:]:
            cells = row.split("|")[2:]
            figures += NUMBER.findall(" ".join(cells))
    return [figure.replace(",", "") for figure in figures]


def rounds_to(number, figure):
    decimals = len(figure.partition(".")[2])
    return abs(number - float(figure)) <= 0.5001 * 10**-decimals


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", ["README.md", "docs/benchmarks.md"])
def test_each_figure_in_a_table_is_in_the_results_that_its_section_links(repository, name):
    page = repository / name
    checked = 0
    for section in page.read_text().split("\n## "):
        title = section.splitlines()[0]
        if title == "Docs":
            continue
        files = [page.parent / path for path, _ in LINK.findall(section) if path.endswith(".json")]
        stored = numbers_in([json.loads(file.read_text()) for file in files])
        for figure in figures_in(section):
            assert any(rounds_to(number, figure) for number in stored), f"{title}: {figure}"
            checked += 1
    assert checked > 10


def test_links_lead_to_a_file_and_a_heading(repository):
    links = 0
    for page in [repository / "README.md", *repository.glob("docs/*.md")]:
        for path, anchor in LINK.findall(page.read_text()):
            linked = page.parent / path if path else page
            assert linked.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors_of(linked), f"{page.name}: {path}#{anchor}"
            links += 1
    assert links > 10
