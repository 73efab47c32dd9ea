"""The decisions of idle detection."""

import pytest

from agent.gpus.query import parse_gpus, parse_processes
from agent.node.activity import Rules, find_occupants
from agent.processes.ownership import Observer
from agent.processes.table import Process
from tests.support.host_gpus import ANSWERS


@pytest.mark.parametrize(
    ("state", "use", "users", "found"),
    [
        ("idle", (0, 143771, 0), None, []),
        ("busy", (847, 143771, 95), "one-process", [(0, 759, "/opt/torch/.venv/bin/python3")]),
        ("busy", (847, 143771, 95), "two-processes", [(0, 1354, "python"), (0, 1360, "python")]),
    ],
)
def test_a_real_gpus_answers_are_read(state, use, users, found):
    (gpu,) = parse_gpus((ANSWERS / f"h200-{state}.csv").read_text())
    assert (gpu.number, *gpu[2:6]) == (0, "NVIDIA H200", *use)
    listing = (ANSWERS / f"h200-{users}.csv").read_text() if users else ""
    assert [user[:3] for user in parse_processes(listing, [gpu])] == found


def test_a_fork_of_the_agent_that_is_exiting_makes_no_node_busy():
    words = ("python3", "-I", "/home/me/.clustertool/agent-0a", "serve", "c", "n")
    agent = Process(2, 1, 1000, "", "/usr/bin/python3", words, {})
    table = {2: agent, 3: Process(3, 2, 1000, "", "", ("[python3]",), {})}
    rules = Rules([], [], 50)
    assert find_occupants(table, {3: 100}, [], Observer("c/n", 1000), rules, set()) == []
