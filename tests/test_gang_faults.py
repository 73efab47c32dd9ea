"""What a gang must not get wrong: who is blamed, what is refused, and what its ranks draw."""

import random
from ipaddress import IPv4Interface

import pytest

import trialkit
from agent.networks import offered
from clustertool.errors import InputError
from clustertool.model.sweeps import AttemptEnd
from clustertool.scheduler import events as e
from clustertool.scheduler.wait_reasons import wait_status
from tests.helpers import instance_of, said, wait_until
from tests.test_gangs import RANKS, rank_log, wait_for_ranks
from tests.test_gathering import Gangs

# Both report, and then rank 1 waits while rank 0 evaluates for longer than `stall_after`.
EVALUATES = """
import os, time
for step in range(3):
    print(f"step={step} loss=1")
if os.environ["RANK"] == "0":
    for n in range(70):
        print(f"\\rValidation:  1%|#| {n}/70 [00:01<00:01]", end="")
        time.sleep(0.1)
    open("evaluated", "w").close()
while not os.path.exists("evaluated"):
    time.sleep(0.1)
"""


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


def test_ranks_that_resume_from_one_file_stay_as_alike_or_apart_as_they_were(tmp_path, monkeypatch):
    import numpy
    import torch

    def start(rank):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(rank)
        random.seed(rank)
        numpy.random.seed(0)  # one shuffle for all
        return trialkit.State(tmp_path)

    def draw():
        return torch.rand(1).item(), random.random(), numpy.random.rand()

    start(1)
    at_first = draw()
    state = start(0)
    draw()
    state.save(1)
    unbroken, resumed = draw(), []
    for rank in range(3):
        start(rank).load(tmp_path)
        resumed.append(draw())
    assert resumed[0] == unbroken
    assert [len(set(column)) for column in zip(*resumed, strict=True)] == [3, 3, 1]
    assert not set(at_first) & set(resumed[1])


@pytest.mark.slow
def test_a_rank_that_waits_while_the_first_evaluates_has_not_stalled(project):
    project.write("evaluates.py", EVALUATES)
    keys = {"nodes": 2, "stall_after": "4s", "stall_startup": "60s"}
    sweep = project.local().submit({"command": "python3 evaluates.py", **keys})
    assert "Its last is 1" in said(project.fab("logs", "--follow", "--rank", "2", expect=2))
    (result,) = sweep.wait()
    assert result.state == "succeeded", result.reason


@pytest.mark.timeout(600)
def test_on_aws_a_notice_to_one_node_moves_the_gang_and_too_big_a_one_is_refused(cloud, project):
    project.write("ranks.py", RANKS)
    cluster = project.on_aws({"count": 5, "market": "spot"})
    project.fab("launch", "--workers", "2", "--yes")
    with pytest.raises(InputError, match="needs 4 nodes, and only 3 could serve"):
        cluster.submit({"command": "true", "nodes": 4})
    sweep = cluster.submit({"command": "python3 ranks.py waits waits", "nodes": 2})
    wait_for_ranks(sweep, 2)
    noticed = sweep.results()[0].history[0].nodes[1]
    cloud.give_notice(instance_of(cloud, noticed), 1000)
    wait_until(lambda: not sweep.status().unfinished)
    (result,) = sweep.results()
    stopped, resumed = result.history
    assert "got a spot notice" in stopped.outcome
    assert f"rank 1 on {noticed}" in stopped.outcome
    assert (result.state, noticed in resumed.nodes) == ("succeeded", False)
    assert "loaded from rank 0" in rank_log(sweep, 1)
