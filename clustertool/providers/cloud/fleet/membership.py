"""From the instances there are, to the roll of nodes that the loop works with. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Collection

from clustertool.model.node import Node, name_of
from clustertool.providers.cloud.fleet.health import Record
from clustertool.providers.cloud.fleet.reconciler import Seat
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.launch.stages import stage_of
from clustertool.supervisor.protocol import Membership


def roll_of(
    master: CloudInstance,
    seats: list[Seat],
    records: Collection[Record],
    ranks: Collection[int],
    at_work: Collection[str],
    node_of: Callable[[CloudInstance], Node],
) -> Membership:
    """`at_work` are the instances that ran trials under the last roll.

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
    by_rank = {seat.rank: seat for seat in seats}
    nodes, leaving, awaited = [node_of(master)], list[Node](), {}
    for rank in sorted({*by_rank, *going}):
        seat = by_rank.get(rank, Seat(rank))
        if record := going.get(rank):
            is_leaving = rank not in ranks or record.leaving_since is not None
            (leaving if is_leaving else nodes).append(node_of(record.machine))
        elif seat.machine and seat.secured:
            (leaving if seat.leaving else nodes).append(node_of(seat.machine))
        elif rank in ranks:
            needs_user = bool(seat.trouble and seat.trouble.needs_user)
            awaited[name_of(rank)] = (stage_of(seat), needs_user)
    # One that EC2 has forgotten, and the tracker after it, has ended too.
    alive = {r.machine.id for r in records if r.machine.state != "terminated"}
    dead = frozenset({*at_work, *(r.machine.id for r in records)} - alive)
    reclaimed = frozenset(r.machine.id for r in records if r.doomed_at or r.machine.is_reclaimed)
    return Membership(nodes, leaving, awaited, dead, reclaimed=reclaimed)
