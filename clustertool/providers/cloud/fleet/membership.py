"""From the instances there are, to the nodes that the supervisor's loop works with. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Collection

from msgspec import Struct

from clustertool.model.node import Node, name_of
from clustertool.providers.cloud.fleet.inventory import InstanceRecord
from clustertool.providers.cloud.fleet.state import FleetNode
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.launch.stages import stage_of
from clustertool.supervisor.protocol import Membership


class Members(Struct, frozen=True):
    """A `Membership` that has instances for its nodes. Making a node of one writes its host key."""

    nodes: list[CloudInstance]
    leaving: list[CloudInstance]
    awaited: dict[str, tuple[str, bool]]
    dead: frozenset[str]
    reclaimed: frozenset[str]

    def membership(self, node_of: Callable[[CloudInstance], Node]) -> Membership:
        nodes, leaving = ([*map(node_of, machines)] for machines in (self.nodes, self.leaving))
        return Membership(nodes, leaving, self.awaited, self.dead, self.reclaimed)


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
