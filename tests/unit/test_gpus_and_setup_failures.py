"""How many GPUs an instance must show, and what is said when it does not."""

import pytest

from clustertool.errors import NodeError, UnreachableError
from clustertool.model.node import Inspection, Instance, Node
from clustertool.model.visible_gpus import Gpu
from clustertool.nodes.set_up_outcomes import SetUpFailure, SetUpOutcomes
from clustertool.providers.cloud.fleet import health
from clustertool.providers.cloud.instance import CloudInstance

pytestmark = pytest.mark.timeout(600)


def outcome_of(looks, error=None):
    instance = Instance("i-1", "g5.12xlarge", "spot", "a")
    node = Node(
        name="worker-1",
        role="worker",
        rank=1,
        address="",
        target=None,
        instance=instance,
        expected_gpus=4,
    )
    outcomes = SetUpOutcomes()
    try:
        with outcomes.watching(node, iter(looks).__next__):
            if error:
                raise error
    except NodeError:
        assert not outcomes.proven_types()
    return outcomes.failures.get("i-1")


def seeing(count):
    return Inspection(gpus=tuple(Gpu(n, f"GPU-{n}", "A10G", 0, 1, 0) for n in range(count)))


def test_a_set_up_fails_for_a_missing_gpu_but_not_for_a_slow_driver_or_a_lost_connection():
    slow = Inspection(gpu_error="nvidia-smi did not answer in 20s")
    assert "3 of the 4 GPUs" in outcome_of([seeing(3)]).why
    assert "did not answer" in outcome_of([slow] * 3).why
    assert not outcome_of([slow, seeing(4)])
    assert not outcome_of([], UnreachableError("it rebooted"))
    assert not outcome_of([], NodeError("`setup` failed")).lacks_gpus


@pytest.mark.parametrize("lacks_gpus", [False, True])
def test_after_a_setup_a_failed_node_gets_ten_minutes(lacks_gpus):
    failure = SetUpFailure("", 0, lacks_gpus)
    assert [health.is_given_up(failure, True, now) for now in (599, 600)] == [False, True]
    assert health.is_given_up(failure, False, 0) == lacks_gpus


def test_it_is_replaced_only_where_its_type_has_worked_and_not_for_ever():
    facts = {"id": "", "rank": 1, "state": "", "market": "", "zone": "", "launched": 0}
    machine = CloudInstance(type="g5.xlarge", **facts)
    assert not health.may_replace_unfit(machine, {"g6.xlarge"}, 1)
    tries = [health.may_replace_unfit(machine, {"g5.xlarge"}, n) for n in (1, 2, 3)]
    assert tries == [True, True, False]
