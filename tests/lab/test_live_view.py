"""`status --watch` and `forward` on real hosts."""

import json
import re
import shlex
import sys
import urllib.request
from pathlib import Path

import pytest

from clustertool.api import monitor as api_monitor
from tests.support.helpers import Terminal, wait_until
from tests.support.host_gpus import give_gpus

COLOUR = re.compile(r"\x1b\[(\d+;)*([349]\d|10\d)[;m]")


def test_watching_shows_gpus_steps_and_the_best_and_respects_no_color(lab, project, monkeypatch):
    (host,) = lab.start()
    give_gpus(host)
    waiter = "[ {{n}} = 0 ] || python3 waiter.py ~/gate"
    command = f"echo step=4{{{{n}}}} loss=0.{{{{n}}}}5; {waiter} >/dev/null"
    metric = {"name": "loss", "goal": "minimize"}
    sweep = {"command": command, "parameters": {"n": [0, 1]}, "metric": metric}
    project.on(lab).submit(sweep)
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = Terminal("status", "--watch")
    monkeypatch.setenv("NO_COLOR", "1")
    plain = Terminal("status", "--watch")
    for terminal in (coloured, plain):
        for pattern in (
            r"CPU .*\d%  4 GPUs .*GiB",
            r"step=41 .*loss=0\.15",
            r"so far: .*loss=0\.05",
        ):
            terminal.expect(pattern)
        terminal.type("\x03")
        assert terminal.exit_status() == 130
        assert "\x1b[?1049l" in terminal.text  # it gives the screen back
        assert bool(COLOUR.search(terminal.text)) == (terminal is coloured)
    host.run("touch gate")
    logged = project.fab("status", "--watch").stdout
    assert "\x1b" not in logged
    assert re.search(r"2/2\n  best: loss=0.05  \w{12}  n=0\n\n$", logged)
    assert "Keep one" in project.fab("status", "--watch", "--json", expect=2).stderr
    assert "no sweep `x`" in project.fab("status", "--watch", "--name", "x", expect=2).stderr


def test_watching_never_repeats_a_login_that_was_refused(lab, project, monkeypatch):
    _, closed = lab.start(2)
    (closed.home / ".ssh/authorized_keys").write_text("")
    monkeypatch.setattr(api_monitor, "NODES_EVERY_S", 0)
    monkeypatch.setattr(api_monitor, "RETRY_NODE_S", 0)
    monitor = project.on(lab).monitor()

    def next_look():
        last = monitor.view([]).nodes
        return wait_until(lambda: (nodes := monitor.view([]).nodes) is not last and nodes)

    try:
        assert [node.state == "unreachable" for node in next_look()] == [False, True]
        closed.authorize(lab.key)
        next_look()
        assert "needs login" in next_look()[1].error
    finally:
        monitor.close()


def test_forward_reaches_a_real_tensorboard_on_the_master(lab, project):
    master, _ = lab.start(2)
    python = shlex.quote(str(Path(sys.prefix).resolve() / "bin/python"))
    write = "w = W('runs/a'); w.add_scalar('loss', 0.5, 7); w.close()"
    master.run(f'{python} -c "from tensorboard.summary import Writer as W; {write}"')
    cluster = project.on(lab)
    start = f"nohup {python} -m tensorboard.main --logdir runs >tensorboard.log 2>&1 &"
    project.fab("run-command", "--hosts", "node1", "--command", start)
    wait_until(lambda: master.run("nc -z localhost 6006 && echo open; true"))
    wait_until(lambda: cluster.nodes()[0].state == "idle")
    terminal = Terminal("forward", "--port", "6006", "--local-port", "0")
    terminal.expect(r"http://\S+ leads to port 6006")
    address = re.search(r"http://\S+", terminal.text)[0]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        return direct.open(address + path, timeout=60).read()

    assert b"TensorBoard" in get("/")
    wait_until(lambda: "loss" in json.loads(get("/data/plugin/scalars/tags")).get("a", ()))
    ((_, step, value),) = json.loads(get("/data/plugin/scalars/scalars?run=a&tag=loss"))
    assert (step, value) == (7, pytest.approx(0.5))
    terminal.type("\x03")
    assert terminal.exit_status() == 130
