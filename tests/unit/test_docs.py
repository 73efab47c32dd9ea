"""The manual's files load, and its links lead somewhere, and its reference is current."""

import re
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from clustertool import tasks
from clustertool.config.cluster_file import read_cluster
from clustertool.config.sweep_file import read_sweep
from tests.support.helpers import ROOT
from tests.support.manual import blocks

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MENTION = re.compile(r"(?<![\w./-])(docs/[\w-]+\.(?:md|json|png))#?([\w-]*)")


def exists(file, anchor):
    if not (anchor and file.exists()):
        return file.exists()
    headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
    return anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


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
        assert exists(page.parent / path if path else page, anchor), f"{path}#{anchor}"


def test_every_page_that_a_message_or_comment_names_exists():
    folders = ("clustertool", "remote", "configs", "scripts", "benchmarks", "tests")
    kinds = (".py", ".sh", ".yaml", ".md", ".js")
    files = [f for name in folders for f in (ROOT / name).rglob("*") if f.suffix in kinds]
    mentions = {
        (str(file.relative_to(ROOT)), path, anchor)
        for file in [*files, *PAGES, ROOT / "pyproject.toml", ROOT / "Makefile"]
        if not file.is_relative_to(ROOT / "tests/data")
        for path, anchor in MENTION.findall(file.read_text(errors="replace"))
    }
    assert any(file.startswith("clustertool/") for file, _, _ in mentions)
    assert [one for one in sorted(mentions) if not exists(ROOT / one[1], one[2])] == []


def test_every_command_in_the_manual_has_the_flags_that_it_is_given():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"(?m)(?:^|^\$ |`)(?:fab|clustertool) ([a-z][\w-]*)((?: [^`#\n]*)?)", text)
    prose = re.findall(r"(?m)^clustertool (\w+)", re.sub(r"(?s)```.*?```", "", text))
    commands = [(name, rest) for name, rest in lines if name not in prose]
    assert len(commands) > 50, "the commands were not found"
    for name, rest in commands:
        task = getattr(tasks, name.replace("-", "_"))
        known = {flag.names[0].replace("_", "-") for flag in task.get_arguments()}
        assert set(re.findall(r"--([\w-]+)", re.sub("'.*?'", "", rest))) <= known, name + rest


def test_the_reference_is_what_make_docs_writes(tmp_path):
    fresh = tmp_path / "reference.md"
    subprocess.run([sys.executable, ROOT / "scripts/reference.py", fresh], check=True)
    assert fresh.read_bytes() == (ROOT / "docs/reference.md").read_bytes(), "Run: make docs"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text().partition("## Documentation")[2]
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_files_that_the_architecture_page_names_exist():
    page = (ROOT / "docs/architecture.md").read_text().partition("## Stored formats")[0]
    paths = [path for path in re.findall(r"`([\w/]+(?:/|\.py))`", page) if "NAME" not in path]
    bases = ("", "clustertool", "remote", "clustertool/providers/cloud")
    assert len(paths) > 50
    assert [p for p in paths if not any((ROOT / base / p).exists() for base in bases)] == []
