"""What a gang must not get wrong: who is blamed, what is refused, and what its ranks draw."""

from ipaddress import IPv4Interface

import pytest

from agent.networks import offered
from clustertool.model.sweeps import AttemptEnd
from clustertool.scheduler import events as e
from clustertool.scheduler.wait_reasons import wait_status
from tests.support.scheduler_rig import Gangs


def broken(node):
    return AttemptEnd(exit=1, tail="CUDA error: unknown error", node=node, rank=1)


def test_a_node_that_fails_every_gang_does_not_eat_the_queue():
    rig = Gangs(a=1, b=1, c=1, d=1)
    rig.submit(12, nodes=2)
    rig.wait(61)
    while rig.running():
        doomed = [attempt for attempt in rig.running() if "d" in attempt.nodes]
        rig.finish(*((doomed[0], broken("d")) if doomed else rig.running()[:1]))
        rig.wait(1)
    assert rig.counts() == {"succeeded": 12}


def test_no_node_is_set_aside_if_the_rest_are_too_few_for_a_gang():
    rig = Gangs(a=1, b=1)
    rig.submit(10, nodes=2)
    rig.finish(*rig.running())
    for _ in range(8):
        rig.finish(*rig.running(), broken("b"))
    assert rig.counts() == {"succeeded": 1, "failed": 8, "running": 1}


@pytest.mark.parametrize(
    "end", [AttemptEnd(lost="the node restarted"), AttemptEnd(fault="the disk is full")]
)
def test_trouble_on_another_node_than_the_first_is_told_with_its_name(end):
    rig = Gangs(a=1, b=1)
    rig.submit(1, nodes=2)
    (attempt,) = rig.running()
    rig.send(e.AttemptEnded(attempt.key, end, "b"))
    assert attempt.outcome == f"b: {end.lost or end.fault}"


def test_status_names_any_silent_node_of_a_running_gang():
    rig = Gangs(a=1, b=1)
    rig.submit(1, nodes=2)
    rig.cut_off("b")
    progress = wait_status(rig.scheduler, "s", rig.now)
    assert (progress.waiting_for, progress.stuck) == (["b: unreachable"], False)


@pytest.mark.parametrize(
    ("env", "network"),
    [
        ({"NCCL_SOCKET_IFNAME": "ib"}, ["192.168.9.1"]),
        ({"NCCL_SOCKET_IFNAME": "=ib0,ib1"}, ["192.168.9.1"]),
        ({"GLOO_SOCKET_IFNAME": "ib1"}, ["192.168.9.1"]),
        ({"NCCL_SOCKET_IFNAME": "=ib"}, ["10.0.0.1", "192.168.9.1"]),
        ({"NCCL_SOCKET_IFNAME": "^docker,lo"}, ["10.0.0.1", "192.168.9.1"]),
    ],
)
def test_an_interface_is_chosen_as_nccl_would(env, network, monkeypatch):
    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    names = {"127.0.0.1/8": "lo", "10.0.0.1/16": "eth0", "192.168.9.1/24": "ib1"}
    assert offered({IPv4Interface(text): name for text, name in names.items()}, env) == network
