"""When a master takes itself for replaced, and a machine for out of date."""

from pathlib import Path

import pytest

from clustertool.config.cluster_file import built_in_cluster
from clustertool.model.node import Node
from clustertool.model.ssh_target import Target
from clustertool.providers.hosts.discovery import has_gone_on
from clustertool.scheduler.events import NodeConnected, NodeDisconnected
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import Origin, OriginRecord
from clustertool.supervisor.fence import Fence
from clustertool.supervisor.protocol import Configure, Resume

NODES = [Node(name=n, role="worker", rank=0, address=n, target=Target(n)) for n in "abc"]
EVENTS = {
    "admits": NodeConnected,
    "refuses": lambda node: NodeDisconnected(node, "denied", needs_login=True),
    "is-off": lambda node: NodeDisconnected(node, "unreachable"),
    "has-another": lambda node: NodeDisconnected(node, "taken over", is_taken_over=True),
}


def fence_after(story, master=NODES[0]):
    config = built_in_cluster("local", Path.cwd())
    fence, deployment = (
        Fence(),
        Deployment(id="", config=config, nodes=NODES, supervisor_node=master),
    )
    for step in story.split(", "):
        if step == "launch":
            fence.answer(Configure())
        else:
            node, verb = step.split()
            fence.observe(EVENTS[verb](node), deployment)
    return fence


def takes_work(fence):
    return fence.answer(Resume("b", None, None)) is None


@pytest.mark.parametrize("story", ["a admits", "a admits, b is-off"])
def test_it_starts_nothing_until_it_has_heard_from_the_others(story):
    assert fence_after(story).is_closed
    assert takes_work(fence_after(story))


@pytest.mark.parametrize(
    "story",
    [
        "a admits, b is-off, c is-off",
        "a admits, b admits",
        "a admits, b refuses, c admits",
        "a admits, c admits, b refuses",
        "a admits, b refuses, b admits, b is-off",
        "a admits, b refuses, launch, b refuses",
    ],
)
def test_it_goes_on(story):
    assert not fence_after(story).is_closed
    assert takes_work(fence_after(story))


@pytest.mark.parametrize(
    "story",
    [
        "b refuses, a admits",
        "a admits, b refuses, c is-off",
        "a admits, b refuses, b is-off",
        "launch, a admits, b admits, b refuses",
        "a admits, c admits, b has-another, c admits",
    ],
)
def test_it_stands_down(story):
    assert fence_after(story).is_closed
    assert not takes_work(fence_after(story))
    assert not fence_after(story, master=None).is_closed


HERE, THERE = Origin("laptop", "/p"), Origin("desktop", "/p")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (OriginRecord(THERE, 1, "/s"), False),
        (OriginRecord(THERE, 2, master="a"), False),
        (OriginRecord(THERE, 3, master="a"), True),
        (OriginRecord(THERE, 2, "/s"), True),  # after a shutdown, it was launched with `here`
        (OriginRecord(HERE, 3, "/s"), False),  # a recovery from here was cut short
        (OriginRecord(Origin("laptop", "/moved"), 2, "/s"), False),
        (OriginRecord(Origin("laptop", "/copy"), 2, "/other"), True),
    ],
)
def test_whether_another_machine_has_gone_on_with_the_cluster(record, expected):
    known = Deployment(id="", config=built_in_cluster("local", Path.cwd()), takeovers=2)
    assert has_gone_on(record, known, OriginRecord(HERE, state="/s")) == expected
