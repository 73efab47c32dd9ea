"""The agent's parsers and decisions."""

import ast
import math
import os
import shutil
import subprocess
import sys
from collections import ChainMap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.attempt.output import Output
from agent.attempt.watchdog import Watchdog, WatchdogLimits
from agent.gpus import query
from agent.metrics.lines import parse_line
from agent.metrics.parser import MetricReader
from agent.metrics.points import ROWS_AT_FULL_RATE
from agent.node.activity import Rules, find_occupants
from agent.processes import table as processes_table
from agent.processes.ownership import Observer
from agent.scope import Scope
from agent.workspace import build
from agent.workspace.template import finish_template
from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.node import Inspection, Node
from clustertool.model.slots import statuses
from clustertool.model.ssh_target import Target
from clustertool.model.visible_gpus import Gpu
from clustertool.nodes.hostfiles import private_address
from clustertool.providers import provider_for
from clustertool.ssh.logins import Keyring
from tests.support.agent_requests import template_request
from tests.support.helpers import ROOT

FOUR_GPUS = (ROOT / "tests/data/nvidia-smi/four-gpus.csv").read_text()


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("val_loss=0.3", {"val_loss": 0.3}),
        ("loss: 0.3, acc = 98.5%, lr=1e-5.", {"loss": 0.3, "acc": 98.5, "lr": 1e-5}),
        ("Epoch 3/10 - val/top1@5: -.5", {"epoch": 3, "val/top1@5": -0.5}),
        ("Step: 7 train loss: 2 val loss: 3", {"step": 7, "train loss": 2, "val loss": 3}),
        ("Eval val_loss: 0.3 best val_acc: 1", {"val_loss": 0.3, "best val_acc": 1}),
        ("loss=tensor(0.25, grad_fn=<X>)", {"loss": 0.25}),
        ('{"eval": {"loss": 1}, "ok": true, "name": "x", "s": 2}', {"eval.loss": 1, "s": 2}),
        ("{'loss': '0.43', 'epoch': 0.3}", {"loss": 0.43, "epoch": 0.3}),
        ("INFO {'loss': 0.43}", {"loss": 0.43}),
        ("{'loss': inf, 'a': 1}", {"loss": math.inf, "a": 1}),
        ("at=12:30:01 v=1.2.3 day=2024-01-02 took=3s n=1,234 right: 98/100", {}),
        ("mode=inference name=nanny see http://host:8080 train.py:12: warning", {}),
    ],
)
def test_metrics_in_a_line(line, values):
    assert parse_line(line) == values


def test_a_users_pattern_alone_decides_its_metric():
    reader = MetricReader("acc", r"Accuracy: \d+/\d+ \((\d+)%\)")
    rows = reader.feed(b"acc=1 loss=2\nAccuracy: 9850/10000 (98%)\n")
    assert rows == [{"loss": 2}, {"acc": 98, "Accuracy": 98.5}]


@given(st.lists(st.integers(0, 60), max_size=6))
def test_metrics_do_not_depend_on_how_the_output_is_cut(cuts):
    text = b"\x1b[1mloss=0.125\x1b[0m\rloss=0.5\xff\r\n" + b'{"acc": 12}\nlast=3'
    reader, edges = MetricReader(), [0, *sorted(cuts), len(text)]
    rows = [row for a, b in zip(edges, edges[1:], strict=False) for row in reader.feed(text[a:b])]  # noqa: RUF007
    assert rows + reader.finish() == [{"loss": 0.125}, {"loss": 0.5}, {"acc": 12}, {"last": 3}]


def test_an_endless_line_or_endless_names_cost_bounded_memory():
    reader = MetricReader("loss")
    for _ in range(100):
        assert reader.feed(b"a=1 " * 10_000) == []
    rows = reader.feed(b"\n" + b"".join(b"n%d=1\n" % n for n in range(1000)) + b"loss=2\n")
    assert (len(rows), rows[-1]) == (200, {"loss": 2})


def test_a_flood_of_metrics_is_thinned_but_the_last_values_are_exact(tmp_path):
    printed = tmp_path / "printed"
    printed.write_text("".join(f"step={n}\n" for n in range(3 * ROWS_AT_FULL_RATE)))
    output = Output(
        tmp_path / "log", [tmp_path / "points"], MetricReader(), Watchdog(WatchdogLimits(), "", 0)
    )
    with printed.open() as source:
        output.drain(source.fileno())
    output.flush()
    rows = (tmp_path / "points").read_text().splitlines()
    assert ROWS_AT_FULL_RATE < len(rows) < ROWS_AT_FULL_RATE + 100
    assert '"step": 29999.0' in rows[-1]
    assert (tmp_path / "log").read_text() == printed.read_text()


def test_gpus_and_their_processes_are_parsed():
    found = query.parse_gpus("WARNING: infoROM is corrupted at gpu 0000:3B:00.0\n" + FOUR_GPUS)
    assert [gpu.number for gpu in found] == [0, 1, 2, 3]
    assert found[1][2:6] == ("NVIDIA A100-SXM4-40GB", 31207, 40960, 98)
    assert found[3].use_percent is None
    text = f"{found[1].uuid}, 41, /a b/c, d, 900\n{found[3].uuid}, [N/A], [Not Found], [N/A]\n"
    assert query.parse_processes(text, found) == [
        (1, 41, "/a b/c, d", 900),
        (3, -1, "[Not Found]", None),
    ]
    assert query.parse_processes("No running processes found\n", found) == []


@pytest.mark.parametrize(
    ("command", "uid", "cpu", "kind"),
    [
        ("python train.py", 1001, 0, "python"),
        ("/opt/conda/bin/python3.10 -u -W ignore -m pkg.train --tool jupyter", 1001, 0, "python"),
        ("python3 /usr/bin/torchrun train.py", 0, 0, "python"),
        ("python /home/a/.vscode-server/ext/debugpy/launcher train.py", 1001, 0, "python"),
        ("python /home/a/fab/train.py", 1001, 0, "python"),
        ("python3 -c import time", 1001, 0, "python"),
        ("/usr/bin/python3 -Es /usr/sbin/tuned -l -P", 0, 0, None),
        ("/usr/bin/python3 /usr/share/unattended-upgrades/x --wait", 0, 90, None),
        ("/home/a/.vscode-server/bin/x/node server.js", 1001, 99, None),
        ("python /env/bin/tensorboard --logdir .", 1001, 99, None),
        ("python -m ipykernel_launcher -f k.json", 1001, 3, None),
        ("python -m ipykernel_launcher -f k.json", 1001, 99, "cpu"),
        ("python /env/bin/fab status", 1001, 99, None),
        ("vim train.py", 1001, 1, None),
        ("matlab", 1001, 400, "cpu"),
    ],
)
def test_what_counts_as_busy(command, uid, cpu, kind):
    table = {9: processes_table.Process(9, 1, uid, "b", "", tuple(command.split()), {})}
    found = find_occupants(table, {9: cpu}, [], Observer("c/n", 1000), Rules([], [], 50), set())
    assert [occupant.kind for occupant in found] == [kind] * bool(kind)


def test_a_job_and_its_workers_are_one_occupant():
    argv = ("python", "train.py")
    table = {
        pid: processes_table.Process(pid, pid - 1, 5000, "b", "", argv, {}) for pid in (7, 8, 9)
    }
    on_gpus = [query.GpuProcess(0, 8, ""), query.GpuProcess(1, 9, "")]
    (job,) = find_occupants(
        table, {8: 60, 9: 40}, on_gpus, Observer("c/n", 1), Rules([], [], 50), set()
    )
    assert (job.pid, job.gpus, job.cpu_percent) == (7, (0, 1), 100)


@pytest.mark.skipif(sys.platform != "linux", reason="compares psutil with /proc")
def test_psutil_tells_the_same_as_proc():
    ours, theirs = processes_table.from_proc(os.getpid()), processes_table.from_psutil(os.getpid())
    for field in ("parent", "uid", "exe", "argv", "marks", "is_python"):
        assert getattr(ours, field) == getattr(theirs, field)


@pytest.mark.parametrize(("count", "slots"), [(0, [1, 1, 1]), (1, [0, 1, 0]), (4, [1, 2, 1])])
def test_local_nodes_divide_the_machines_gpus(monkeypatch, count, slots):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    nodes = provider_for(ClusterConfig("a", "local", "."), Keyring()).plan_nodes(None)
    seen = Inspection(gpus=tuple(Gpu(*gpu) for gpu in query.parse_gpus(FOUR_GPUS)[:count]))
    found = statuses([(node, seen) for node in nodes])
    assert [node.slots for node in found] == slots
    assert sorted(gpu.number for node in found for gpu in node.gpus) == list(range(count))


def test_a_private_address_is_preferred_to_the_one_that_ssh_used():
    node = Node(name="a", role="master", rank=0, address="a", target=Target("a"))
    assert private_address(node, Inspection(addresses=("100.1.2.3", "10.0.0.5"))) == "10.0.0.5"
    assert private_address(node, Inspection(addresses=("127.0.0.1", "100.1.2.3"))) == "100.1.2.3"


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("remote/agent/**/*.py")), ids=lambda path: path.name
)
def test_the_agent_needs_only_python_3_8_and_its_standard_library(path):
    nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))))
    imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    imported |= {n.module for n in nodes if isinstance(n, ast.ImportFrom) and not n.level}
    packages = {name.partition(".")[0] for name in imported}
    assert packages - sys.stdlib_module_names <= ({"psutil"} if path.stem == "table" else set())


def test_another_nodes_upload_in_progress_is_no_part_of_a_template(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    template, trial = tmp_path / "template", tmp_path / "trial"
    draft = template / "work.incoming/journal"
    for path in (draft, template / "work/train.py", trial / "params.json"):
        path.parent.mkdir(parents=True)
        path.touch()
    finish_template(Scope("c", "n"), template_request(template))
    draft.unlink()
    build.borrow(template, trial)
    assert sorted(os.listdir(trial)) == [build.BORROWED, "params.json", "work"]


@pytest.mark.parametrize("only_latest", [False, True])
def test_a_flood_is_read_as_its_lines_would_be_one_by_one(only_latest):
    forms = [
        "top1={}\n",
        "top5={}\n",
        "saved 1,{:03}\n",
        "n=1,{}\n",
        "Epoch {}: loss=0.5\r",
        "x\b\n",
    ]
    lines = [form.format(n).encode() for n in range(150) for form in forms]
    slow = MetricReader()
    expected = [row for line in lines for row in slow.feed(line)]
    rows = MetricReader().feed(b"".join(lines), only_latest)
    if only_latest:
        assert len(rows) < 20
        rows, expected = ([dict(ChainMap(*reversed(found)))] for found in (rows, expected))
    assert rows == expected


def test_bytecode_that_a_full_disk_cut_short_does_not_stop_the_agent(tmp_path):
    folder = shutil.copytree(ROOT / "remote", tmp_path / "agent")

    def greeting():
        command = [sys.executable, "-I", folder, "inspect", "cluster", "node"]
        return subprocess.run(command, input=b"", capture_output=True, check=True).stdout

    sound = greeting()
    (compiled,) = folder.glob(f"agent/__pycache__/main.{sys.implementation.cache_tag}.pyc")
    compiled.write_bytes(compiled.read_bytes()[:100])
    assert greeting() == sound != b""
