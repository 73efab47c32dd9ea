"""The manual's files load, and its links lead somewhere."""

import re

import pytest
from ruamel.yaml import YAML

from clustertool.config.cluster_file import read_cluster
from clustertool.config.sweep_file import read_sweep
from tests.support.helpers import ROOT
from tests.support.manual import blocks

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_whole_file_in_the_manual_loads(project):
    loaded = 0
    project.write("settings.csv", "lr,batch_size\n0.1,32\n")
    for text in (text for page in PAGES for text in blocks(page, "yaml")):
        keys = YAML().load(text)
        read = read_cluster if "provider" in keys else read_sweep
        if keys.keys() & {"provider", "command", "program"}:
            assert read(project.write("example.yaml", text)).name
            loaded += 1
    assert loaded >= 5, "the blocks were not found"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
        assert not anchor or anchor in slugs, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text().partition("## Documentation")[2]
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
