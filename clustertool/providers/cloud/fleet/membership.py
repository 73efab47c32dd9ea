"""From the instances there are, to the nodes that the supervisor's loop works with. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Collection

from msgspec import Struct
from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.node import Node, name_of, role_of
from clustertool.model.slots import Slot
from clustertool.providers.cloud.fleet.inventory import InstanceRecord
from clustertool.providers.cloud.fleet.state import FleetNode
from clustertool.providers.cloud.instance import CloudInstance, slots_of_node
from clustertool.providers.cloud.launch.stages import stage_of
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.scheduler.events import NodePlan
from clustertool.supervisor.protocol import Membership

RELEASED = "given back, until trials wait"


class Members(Struct, frozen=True):
    """A `Membership` that has instances for its nodes. Making a node of one writes its host key."""

    nodes: list[CloudInstance]
    leaving: list[CloudInstance]
    awaited: dict[str, tuple[str, bool]]
    dead: frozenset[str]
    reclaimed: frozenset[str]
    plans: dict[str, NodePlan] = {}

    def membership(self, node_of: Callable[[CloudInstance], Node]) -> Membership:
        nodes, leaving = ([*map(node_of, machines)] for machines in (self.nodes, self.leaving))
        return Membership(nodes, leaving, self.awaited, self.dead, self.reclaimed, self.plans)

    def with_plans(self, plans: dict[str, NodePlan]) -> Members:
        """A released worker is still a node, so that trials can wait for it."""
        present = {machine.name for machine in self.nodes + self.leaving}
        released = [
            name for name, plan in plans.items() if plan.is_released and name not in present
        ]
        awaited = self.awaited | dict.fromkeys(released, (RELEASED, False))
        return replace(self, awaited=awaited, plans=plans)


def expected_slots(
    rank: int, type_name: str | None, config: ClusterConfig, spec: ClusterSpec
) -> tuple[Slot, ...]:
    """Where the type is unknown, as on the largest: another worker is sooner added than undone."""
    kinds = spec.shape(role_of(rank)).types
    counts = [kind.gpus for kind in kinds if kind.name == type_name]
    gpus, slots = max(counts or [kind.gpus for kind in kinds]), slots_of_node(rank, config, spec)
    count = (gpus or 1) if slots is None else slots
    return tuple(Slot(index % gpus if gpus else None) for index in range(count))


def members_of(
    master: CloudInstance,
    workers: list[FleetNode],
    records: Collection[InstanceRecord],
    ranks: Collection[int],
    at_work: Collection[str],
) -> Members:
    """`at_work` are the instances that run trials under the last membership.

    One of those that is on its way out keeps its name until its trials have stopped or its end is
    confirmed. Until then they may still write, and they have time to save.
    """
    going = {
        record.machine.rank: record
        for record in records
        if record.machine.id in at_work and record.machine.rank
        if (record.doomed_at and record.serves)
        or (record.machine.state == "shutting-down" and record.leaving_since is None)
    }
    by_rank = {worker.rank: worker for worker in workers}
    nodes, leaving, awaited = [master], list[CloudInstance](), {}
    for rank in sorted({*by_rank, *going}):
        worker = by_rank.get(rank, FleetNode(rank))
        if record := going.get(rank):
            is_leaving = rank not in ranks or record.leaving_since is not None
            (leaving if is_leaving else nodes).append(record.machine)
        elif worker.machine and worker.secured:
            (leaving if worker.leaving else nodes).append(worker.machine)
        elif rank in ranks:
            needs_user = bool(worker.problem and worker.problem.needs_user)
            awaited[name_of(rank)] = (stage_of(worker), needs_user)
    # One that the cloud has forgotten, and the inventory after it, has ended too.
    alive = {r.machine.id for r in records if r.machine.state != "terminated"}
    dead = frozenset({*at_work, *(r.machine.id for r in records)} - alive)
    reclaimed = frozenset(r.machine.id for r in records if r.doomed_at or r.machine.is_reclaimed)
    return Members(nodes, leaving, awaited, dead, reclaimed)
