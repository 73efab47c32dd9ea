"""Between the fleet and the supervisor's loop: which workers are wanted, and which are nodes.

No I/O, no clock.
"""

from __future__ import annotations

from clustertool.model.node import name_of
from clustertool.providers.cloud.calls import Result
from clustertool.providers.cloud.fleet import health, lifecycle, offers, reconciler
from clustertool.providers.cloud.fleet.membership import members_of
from clustertool.providers.cloud.fleet.state import Demand
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import scaling
from clustertool.providers.cloud.master.failover import successor
from clustertool.providers.cloud.master.state import MasterState

BUSY_POLL_S = 2.0
QUIET_POLL_S = 15.0
NEW_RIGHTS_S = 40.0
PUBLISH_AGAIN_S = 1.0  # to a loop that has refused


def resize(master: MasterState) -> None:
    """To the count that `launch` has just asked for."""
    fleet = master.fleet
    fleet.spec, fleet.is_open = master.settings.spec, not master.closing
    fleet.new_rights_until = master.calls.now + NEW_RIGHTS_S
    present = [node.rank for node in fleet.workers() if node.machine and not node.leaving]
    busy = [rank for rank in present if name_of(rank) in master.workload.busy]
    ranks = offers.wanted_ranks(fleet.spec.count, present, busy, fleet.inventory.ranks)
    reconciler.want_workers(fleet, ranks)
    scaling.restart(master)


def take_workload(master: MasterState) -> None:
    workload, published = master.workload, master.published
    # The workload has names. While the loop is being told of others, they may mean either instance.
    if not published.is_taken or master.calls.under_way(a.Publish):
        return
    working = (node.instance for node in published.nodes if node.name in workload.busy)
    published.at_work = {instance.id for instance in working if instance}
    # From the same workload, so that no trial can have started there since.
    lifecycle.take_notices(master.fleet, workload.doomed, master.now)
    config = master.deployment.config
    has_setup = bool(config.setup or config.workers.setup)
    for key, failure in workload.set_up_failures.items():
        is_spared = key == master.me.id or key in published.at_work
        if not is_spared and health.is_given_up(failure, has_setup, master.now):
            lifecycle.dismiss_unfit(master.fleet, key, failure, workload.proven_types, master.now)


def demand(master: MasterState) -> Demand:
    workload, published, fleet = master.workload, master.published, master.fleet
    busy, in_use = workload.busy, published.at_work | published.open_to_trials
    if not published.members:  # until the loop has said otherwise, any may be running trials
        busy = frozenset(machine.name for machine in fleet.inventory.machines())
        in_use = set(fleet.inventory.records)
    is_quiet = workload.all_ready and not (workload.doomed or fleet.wants_master or fleet.is_ending)
    is_quiet = is_quiet and all(
        node.problem or (node.secured and node.checked and not node.leaving)
        for node in published.workers
    )
    return Demand(
        ledger=master.budget.ledger,
        master=successor.start_of(master),
        may_start_workers=workload.staged,
        list_every_s=QUIET_POLL_S if is_quiet else BUSY_POLL_S,
        busy=busy,
        in_use=in_use,
        grace_s=workload.grace_s,
    )


def publish(master: MasterState) -> None:
    calls, fleet, published = master.calls, master.fleet, master.published
    if not master.has_supervisor or calls.under_way(a.Publish):
        return
    workers = fleet.workers()
    if not published.members:
        # After a restore, a worker that is left out may run trials that no one knows.
        is_meeting = calls.now < master.meets_workers_until and not master.closing
        if is_meeting and any(node.machine and not node.secured for node in workers):
            return
        if successor.is_retiring(master):  # first, or the loop would start trials
            return
    records = fleet.inventory.records.values()
    members = members_of(master.me, workers, records, fleet.inventory.ranks, published.at_work)
    members = members.with_plans(scaling.plans(master))
    if published.is_taken and members == published.members and not calls.is_asked_for(a.Publish):
        published.workers = workers
    elif calls.is_due(a.Publish, 0 if published.is_taken else PUBLISH_AGAIN_S, PUBLISH_AGAIN_S):
        published.open_to_trials |= {machine.id for machine in members.nodes}
        published.next_workers = workers
        calls.make(a.Publish(master.secrets, members, master.deployment.config, fleet.spec))


def observe(master: MasterState, result: Result) -> None:
    published, action = master.published, result.action
    assert isinstance(action, a.Publish)
    published.is_taken = False
    if not result.error:
        published.nodes, reply = result.value
        published.members, published.workers = action.members, published.next_workers
        published.is_taken = not reply.error
    if published.is_taken:
        published.open_to_trials = {machine.id for machine in action.members.nodes}


def reason_to_stop(master: MasterState) -> str:
    """A master that lacks its GPUs is worth its price only while it has workers to keep."""
    failure = master.workload.set_up_failures.get(master.me.id)
    if not (failure and failure.lacks_gpus) or master.workload.busy:
        return ""
    workers, config = master.fleet.workers(), master.deployment.config
    is_alone = len(workers) >= master.fleet.spec.count and all(
        node.problem and not node.problem.retry_at for node in workers
    )
    is_due = health.is_given_up(failure, bool(config.setup or config.master.setup), master.now)
    return f"its master could take no trials: {failure.why}" if is_alone and is_due else ""
