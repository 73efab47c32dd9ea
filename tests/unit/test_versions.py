"""One ranking has one version of code and data, and a name means the newest."""

import json

import pytest

from clustertool.nodes.ship.code_files import is_aside, notebook_version, used_of


def notebook(source, output=""):
    cell = {"cell_type": "code", "source": [source], "metadata": {}, "outputs": [output]}
    return {"cells": [{"cell_type": "markdown", "source": [output]}, cell]}


@pytest.mark.parametrize(
    "path", ["NOTES.md", "todo.txt", "README", "src/README.zh-CN.md", "LICENSE", "a/eda.ipynb"]
)
def test_notes_and_notebooks_stand_aside(path):
    assert is_aside(path)


@pytest.mark.parametrize(
    "path", ["prompts/a.md", "prompts/notes.md", "system.md", "notes.py", "readme.py", "vocab.txt"]
)
def test_any_other_file_is_code(path):
    assert not is_aside(path)


@pytest.mark.parametrize(
    ("command", "files", "used"),
    [
        ("python t.py", {"t.py": '"""See NOTES.md"""\n# open("NOTES.md")'}, ""),
        ("python t.py", {"t.py": 'open(root / "NOTES.md")'}, "NOTES.md"),
        ("python t.py", {"t.py": 'open("MY_NOTES.md"); glob("prompts/*.md")'}, ""),
        ("python t.py --corpus=./NOTES.md", {}, "NOTES.md"),
        ("python t.py", {"conf/a.yaml": "corpus: NOTES.md"}, "NOTES.md"),
        ("pip install .", {"pyproject.toml": 'readme = "NOTES.md"'}, ""),
        ("papermill nb/a.ipynb out.ipynb", {}, "nb/a.ipynb nb/b.ipynb"),
        ("jupyter execute nb/b.ipynb", {}, "nb/b.ipynb"),
        ("papermill nb/{{model}}.ipynb -", {}, "nb/a.ipynb nb/b.ipynb nb/c.ipynb"),
        ("bash t.sh", {"t.sh": "# from a.ipynb\npapermill 'nb/c.ipynb' -"}, "nb/c.ipynb"),
        ("python t.py", {"t.py": 'run(f"nb/{name}.ipynb")'}, "nb/a.ipynb nb/b.ipynb nb/c.ipynb"),
        ("python t.py", {"t.py": 'run(name + ".ipynb")'}, "nb/a.ipynb nb/b.ipynb nb/c.ipynb"),
        ("python t.py", {"t.py": 'ignore_patterns("*.ipynb")'}, ""),
        ("python t.py", {"t.py": "import import_ipynb, c"}, "nb/a.ipynb nb/b.ipynb nb/c.ipynb"),
    ],
)
def test_what_is_named_counts(command, files, used):
    sources = {"nb/a.ipynb": "%run b.ipynb", "nb/b.ipynb": "x = 1", "nb/c.ipynb": "x = 2"}
    aside = {"NOTES.md": ""} | {path: json.dumps(notebook(text)) for path, text in sources.items()}
    assert used_of(aside, command, files, (aside | files).get) == set(used.split())


def test_a_notebook_s_version_is_its_code():
    plain, run, edited = (notebook("x = 1"), notebook("x = 1", "1"), notebook("x = 2"))
    versions = [notebook_version(json.dumps(one)) for one in (plain, run, edited)]
    assert versions[0] == versions[1] != versions[2]
    assert notebook_version("<<<<<<< HEAD") is None
