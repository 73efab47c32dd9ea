"""Past a limit there is a short refusal, before the memory is spent."""

import os
import re
import sys
from pathlib import Path

import pytest

from agent.metrics import parser
from clustertool.config import (
    cloud,
    cluster_file,
    document,
    gang,
    hosts,
    hosts_file,
    item,
    overrides,
    parameters,
    search,
    table,
    text,
)
from clustertool.config.metric import MAX_METRIC_CHARACTERS
from clustertool.config.sweep_checks import MAX_SETTINGS_BYTES
from clustertool.config.sweep_file import read_sweep
from clustertool.model.host_ranges import MAX_HOSTS, MAX_NAME_CHARACTERS, names_in
from clustertool.model.space import MAX_DEPTH
from clustertool.nodes.ship import workdir
from tests.support.helpers import ROOT
from tests.support.size_limits import refused

RUN = "command: ls {{args}}\n"
SSH = "name: a\nprovider: ssh\n"


def aliases(first, form, levels):
    lines = (f"a{n + 1}: &a{n + 1} {form.replace('*', f'*a{n}')}" for n in range(levels))
    return "\n".join([f"a0: &a0 {first}", *lines])


def grid(count, values):
    return RUN + "parameters:\n" + "".join(f"  p{n}: {values}\n" for n in range(count))


def sparse(path):
    path.touch()
    os.truncate(path, 1 << 36)


@pytest.mark.parametrize("name", ["cluster.yaml", "s.yaml", "machines", "t.csv"])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (sparse, "is larger than"),
        (lambda path: path.symlink_to("/dev/zero"), "is larger than"),
        (os.mkfifo, "is a pipe with nothing in it"),
        (Path.mkdir, "cannot be read: Is a directory"),
    ],
)
def test_a_file_that_is_huge_or_endless_or_no_file(project, name, make, words):
    project.write("cluster.yaml", SSH + "hosts_file: machines")
    project.write("s.yaml", RUN + "trials: t.csv")
    (project.folder / name).unlink(missing_ok=True)
    make(project.folder / name)
    with refused(f"{name}: {words}"):
        read_sweep("s.yaml") if name in ("s.yaml", "t.csv") else project.load()


def test_a_pipe_that_never_ends(monkeypatch):
    monkeypatch.setattr(text, "PIPE_PATIENCE_S", 0.05)
    ends = os.pipe()
    with refused("did not end within"):
        read_sweep(f"/dev/fd/{ends[0]}")
    for end in ends:
        os.close(end)


SWEEPS = {
    "brackets": ("a: " + "[" * 1_000_000, "nested more than 32 deep"),
    "indentation": ("".join(" " * n + "a:\n" for n in range(34)), "nested more than 32 deep"),
    "aliases within aliases": (aliases("x", "[*]", 40), "nested more than 32 deep"),
    "many aliases": (aliases("x", "[*, *, *, *, *, *, *, *, * ]", 12), "2,000,000 values"),
    "merges": (aliases("{k: x}", "{<<: [*, *, *, *, *, *, *, * ]}", 12), "2,000,000 values"),
    "long aliases": (aliases("x" * 10_000, "[*, *, *, *, * ]", 7), "50,000,000 characters"),
    "grid": (grid(21, "[1, 2]"), "2,097,152 trials"),
    "long axes": (grid(900, "{min: 1, max: 999999}"), "about 1e5400 trials"),
    "capped axes": (grid(50, "{min: 1, max: 999999}") + "run_cap: 5", "2,000,000 values"),
    "one axis": (grid(1, "{min: 0, max: 1000000}"), "too many for a grid"),
    "run_cap": (RUN + "run_cap: 1000001", "to 1,000,000"),
    "parameters": (grid(2001, 1), "2,000 parameters"),
    "value": (grid(1, "x" * 20_001), "20,000 characters"),
    "setting": (grid(6, "x" * 19_000), "100,000 bytes"),
    "settings": (grid(19, "[1, 2]") + "  long: " + "x" * 2000, "more than 1 GB"),
    "command": ("command: " + "x" * 100_001, "100,000 bytes"),
    "variable": (RUN + "env:\n  A: " + "é" * 50_001, "100,000 bytes"),
    "key": (RUN + "x" * 1000 + ": 1", "unknown key"),
    "number": (RUN + "retries: " + "9" * 10_000, "a whole number"),
    "metric": (RUN + "metric: {goal: minimize, name: " + "x" * 1001 + "}", "1,000 characters"),
    "nodes": (RUN + "nodes: 1025", "to 1,024"),
}


@pytest.mark.parametrize("case", SWEEPS)
def test_a_sweep_file(project, case):
    content, words = SWEEPS[case]
    (project.folder / "s.yaml").write_text(content)
    with refused(words):
        read_sweep("s.yaml")


def test_a_sweep_that_is_given_in_python():
    itself, doubled = [], [1]
    itself.append(itself)
    for _ in range(25):
        doubled = [doubled, doubled]
    for values, words in ((range(10**30), "values"), (doubled, "values"), (itself, "deep")):
        with refused(words):
            read_sweep({"command": "ls", "parameters": {"n": values}})


@pytest.mark.parametrize(
    ("header", "row", "count", "words"),
    [
        ("n", "1", 1_000_001, "t.csv:1000002: there are more than 1,000,000 trials"),
        (",".join(f"c{n}" for n in range(100)), "1," * 100, 20_001, "2,000,000 values"),
        ("n", "x" * 20_001, 1, "t.csv:2: a value of `n` is too long"),
        ("n", "x" * 1_000_000, 1, "t.csv:2: a cell is too long"),
    ],
    ids=["rows", "cells", "value", "line"],
)
def test_a_table(project, header, row, count, words):
    (project.folder / "t.csv").write_text(f"{header}\n" + f"{row}\n" * count)
    with refused(words):
        read_sweep({"command": "ls", "trials": "t.csv"})


@pytest.mark.parametrize(
    ("assignments", "words"),
    [
        ("n=range(1e300)", "more than 1,000,000 values"),
        ("a=range(999999) b=range(999999)", "more than 1,000,000 values"),
        ("n=choice(" + "range(999999)," * 99 + "1)", "more than 1,000,000 values"),
        ("a=range(1001) b=range(1000)", "1,001,000 trials"),
        ("a=range(500000) b=range(500000)", "--set: that makes 250,000,000,000 trials"),
        ("n=" + "[" * 34 + "1" + "]" * 34, "nested more than 32 deep"),
        ("n=" + "[" * 100_000, "lacks its closing"),
        ("n=" + "1" * 1_000_000, "1,000,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_set(assignments, words):
    with refused(words):
        read_sweep({"command": "ls {{args}}"}, assignments)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("n[1-999999999]", "more than 10,000 hosts"),
        ("n[1-101]-[1-100]", "more than 10,000 hosts"),
        ("a[1-9999]\nb[1-9999]\n", "machines:2: there are more than 10,000 hosts"),
        ("n" + "[1-9999]" * 1000, "more than 400 characters"),
        ("n\n" * 1025, "more than 1,024 times"),
        ("n slots=1025", "to 1,024"),
        ("n" * 3_000_000, "more than 10,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_host_file(project, lines, words):
    project.write("cluster.yaml", SSH + "hosts_file: machines")
    (project.folder / "machines").write_text(lines)
    with refused(words):
        project.load()


def test_a_selection_of_hosts():
    with refused("more than 10,000 hosts"):
        names_in("n[1-9999]," * 10_000)


def test_a_programs_long_lines_and_many_names_are_passed_over():
    reader = parser.MetricReader("loss")
    assert not [row for _ in range(200) for row in reader.feed(b"a=1 " * (1 << 18))]
    assert sys.getsizeof(reader._unfinished) < 2 * parser.MAX_LINE_BYTES
    lines = ["", "x" * 101 + "=1", *(f"m{n}=1" for n in range(300)), "loss=2"]
    names = {name for line in lines for row in reader.feed(f"{line}\n".encode()) for name in row}
    assert names == {"loss", *(f"m{n}" for n in range(199))}


def test_the_manual_states_these_limits():
    page = (ROOT / "docs/troubleshoot.md").read_text()
    rows = dict(re.findall(r"(?m)^\| (.*?) \| (.*?) \|", page))
    for words, limit in {
        "cluster, sweep or host file": f"{text.MAX_FILE_BYTES >> 20} MiB",
        "table of trials": f"{table.MAX_TABLE_BYTES >> 20} MiB",
        "Nesting": MAX_DEPTH,
        "Values in": item.MAX_VALUES,
        "aliases": document.MAX_EXPANDED_CHARACTERS,
        "pipe": text.PIPE_PATIENCE_S,
        "Hosts in": MAX_HOSTS,
        "host's name": MAX_NAME_CHARACTERS,
        "line of a host file": hosts_file.MAX_LINE_CHARACTERS,
        "Slots": hosts.MAX_SLOTS,
        "on `local`": cluster_file.MAX_LOCAL_WORKERS,
        "on `aws`": cloud.MAX_WORKERS,
        "Nodes of": gang.MAX_NODES,
        "workdir": workdir.MAX_FILES,
        "Trials": search.MAX_TRIALS,
        "Parameters": parameters.MAX_PARAMETERS,
        "parameter's value": parameters.MAX_VALUE_CHARACTERS,
        "One setting": item.MAX_VARIABLE_BYTES,
        "All settings": f"{MAX_SETTINGS_BYTES // 10**9} GB",
        "text of `--set`": overrides.MAX_CHARACTERS,
        "`metric.name`": MAX_METRIC_CHARACTERS,
        "line of output": f"{parser.MAX_LINE_BYTES >> 10} KiB",
        "Metric names": parser.MAX_NAMES,
        "metric's name": parser.MAX_NAME_LENGTH,
    }.items():
        stated = next(most for what, most in rows.items() if words in what)
        assert f"{stated} ".startswith(f"{limit:,} " if isinstance(limit, int) else limit), words
