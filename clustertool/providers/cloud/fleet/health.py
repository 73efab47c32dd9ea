"""What is to become of each instance. No I/O, no clock."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable

from msgspec import Struct

from clustertool.model.text import duration
from clustertool.nodes.set_up_outcomes import SetUpFailure
from clustertool.providers.cloud.base import Quota
from clustertool.providers.cloud.fleet.inventory import InstanceRecord
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master.failover import election
from clustertool.providers.cloud.spec import ClusterSpec

IMPAIRED_S = 180  # a node that has worked gets this long, since a full memory fails a check too
OUTLIVED_S = 600  # after a notice, by when the cloud has surely ended it
SHUNNED_S = 600
FAILED_SET_UP_S = 600  # to look at the node, or to fix the file and launch again
MAX_UNFIT = 3
TAIL_LINES = 15  # of a log or console, for a boot that has failed


class Dismissal(Struct, frozen=True):
    why: str
    drain: bool = False  # its trials get their grace period first
    is_fault: bool = False  # it counts towards giving up on the node
    is_final: bool = False  # another instance would fail in the same way


def holders(records: Iterable[InstanceRecord]) -> dict[int, InstanceRecord]:
    """The instance that stands for each node. Of two workers, the one in use, else the older.

    One that has had a notice stands for nothing, so its node is missing at once.
    """

    def order(record: InstanceRecord) -> tuple[object, ...]:
        machine = record.machine
        if not machine.rank:
            return False, *election.precedence(machine)
        return not record.secured, machine.launched, machine.id

    serving = [record for record in records if record.serves and not record.doomed_at]
    return {record.machine.rank: record for record in sorted(serving, key=order, reverse=True)}


def shunned_pools(
    records: Iterable[InstanceRecord], now: float
) -> dict[tuple[str, str, str], float]:
    """Those that have lately taken an instance back, and when they last did."""
    losses = sorted((r.doomed_at or r.lost_at or -math.inf, r.machine.pool) for r in records)
    return {pool: at for at, pool in losses if now - at < SHUNNED_S}


def is_quota_freeing(records: Iterable[InstanceRecord]) -> bool:
    """An instance counts against its quota to the very end."""
    return any(
        (record.doomed_at or record.machine.is_ending) and record.machine.state != "terminated"
        for record in records
    )


def to_make_room(
    records: Iterable[InstanceRecord],
    spec: ClusterSpec,
    quotas: Collection[str],
    busy: Collection[str],
    quota_of: Callable[[str, str], Quota],
) -> InstanceRecord | None:
    """The worker to give up when `quotas` refuse a successor. Without one, all would be lost."""
    vcpus = {kind.name: kind.vcpus for kind in spec.workers.types}
    sharing = [
        record
        for record in records
        if record.machine.rank
        and quota_of(record.machine.type, record.machine.market).name in quotas
    ]
    freed = sum(vcpus.get(record.machine.type, 1) for record in sharing if record.made_room)
    if freed >= min(kind.vcpus for kind in spec.master.types):
        return None
    return min(
        (record for record in sharing if record.serves and not record.made_room),
        key=lambda r: (r.secured, r.machine.name in busy, not r.doomed_at, -r.machine.rank),
        default=None,
    )


def is_outdated(machine: CloudInstance, spec: ClusterSpec) -> bool:
    shape = spec.shape(machine.role)
    return (
        machine.type not in (kind.name for kind in shape.types)
        or machine.market not in shape.machines.markets
        or machine.zone not in (subnet.zone for subnet in spec.subnets)
        or machine.shape != spec.version(machine.role)
    )


def is_given_up(failure: SetUpFailure, has_setup: bool, now: float) -> bool:
    """A `setup` that installs a driver may go on to reboot. With none, no GPU can still appear."""
    return (failure.lacks_gpus and not has_setup) or now - failure.since >= FAILED_SET_UP_S


def may_replace_unfit(machine: CloudInstance, proven_types: Collection[str], tries: int) -> bool:
    """Only where its like has worked can the fault be that one machine's."""
    return machine.type in proven_types and tries < MAX_UNFIT


def reason_to_dismiss(
    record: InstanceRecord,
    holder: InstanceRecord | None,
    spec: ClusterSpec,
    ranks: Collection[int],
    busy: Collection[str],
    now: float,
) -> Dismissal | None:
    """For an instance that is neither ending nor dismissed. None keeps it."""
    machine = record.machine
    if not machine.is_live:
        return Dismissal("was stopped")  # its disk would go on billing
    if record.doomed_at:  # its trials are saving, and the cloud will end it
        return Dismissal("outlived its notice") if now - record.doomed_at > OUTLIVED_S else None
    if holder is not record:
        is_spared = holder and election.is_handing_over(machine, holder.machine, now)
        return None if is_spared else Dismissal("is a double")
    may_have_worked = record.checked or record.adopted or now - machine.launched > spec.boot_s
    patience_s = IMPAIRED_S if may_have_worked else 0
    if record.impaired_since is not None and now - record.impaired_since >= patience_s:
        return Dismissal("failed its status checks", is_fault=True)
    if machine.rank not in ranks:
        return Dismissal("is no longer wanted", drain=record.secured)
    if not record.secured and now > max(machine.launched + spec.boot_s, record.spared_until):
        late = f"did not boot within timeouts.launch ({duration(spec.boot_s)})"
        return Dismissal(late, is_fault=True, is_final=True)
    if machine.rank and machine.name not in busy and is_outdated(machine, spec):
        return Dismissal("no longer matches the cluster file", drain=record.secured)
    return None
