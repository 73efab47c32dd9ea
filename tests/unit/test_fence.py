"""When a master takes itself for replaced."""

import pytest

from clustertool.model.node import Node
from clustertool.model.ssh_target import Target
from clustertool.scheduler.events import NodeConnected, NodeDisconnected
from clustertool.supervisor.fence import Fence
from clustertool.supervisor.protocol import Configure, Resume

MASTER = Node(name="a", role="master", rank=0, address="a", target=Target("a"))
EVENTS = {
    "admits": NodeConnected,
    "refuses": lambda node: NodeDisconnected(node, "denied", needs_login=True),
    "is-off": lambda node: NodeDisconnected(node, "unreachable"),
    "has-another": lambda node: NodeDisconnected(node, "taken over", is_taken_over=True),
}


def refusal_after(story, master=MASTER):
    fence = Fence()
    for step in story.split(", "):
        if step == "launch":
            fence.answer(Configure())
        else:
            node, verb = step.split()
            fence.observe(EVENTS[verb](node), master)
    reply = fence.answer(Resume("b", None, None))
    assert fence.is_closed == bool(reply)
    return reply


@pytest.mark.parametrize(
    "story",
    [
        "a admits, b is-off",
        "a admits, b refuses, c admits",
        "a admits, c admits, b refuses",
        "a admits, b refuses, b admits, b is-off",
        "a admits, b refuses, launch, b refuses",
    ],
)
def test_it_goes_on(story):
    assert not refusal_after(story)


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
    assert refusal_after(story)
    assert not refusal_after(story, master=None)
