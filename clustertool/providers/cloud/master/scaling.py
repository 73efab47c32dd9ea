"""Give back the workers that have nothing to do, and bring them back for trials that wait.

A worker goes in three steps: the loop is told to start nothing more on it, the worker is then
looked at for reasons to keep it, and only then is it dismissed. No I/O, no clock.
"""

from __future__ import annotations

from collections.abc import Collection

from clustertool.model.node import name_of, short_command
from clustertool.model.scaling import NodeUse, ScalingStatus
from clustertool.model.text import clipped
from clustertool.providers.cloud.calls import Result
from clustertool.providers.cloud.fleet import health
from clustertool.providers.cloud.fleet.actions import ListInstances
from clustertool.providers.cloud.fleet.inventory import InstanceRecord
from clustertool.providers.cloud.fleet.membership import expected_slots
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master.failover import successor
from clustertool.providers.cloud.master.state import Idleness, MasterState
from clustertool.scheduler.events import NodePlan

RECALL_AFTER_S = 5.0  # a slot that is blocked for a moment between two trials calls no worker
LOOK_AGAIN_S = 60.0
LOOK_VALID_S = 5.0
COMMAND_CHARACTERS = 60
ANY_WORKER = frozenset({"all", "workers", "idle"})


def restart(master: MasterState) -> None:
    """For `launch`, which waits to see every worker ready."""
    inventory = master.fleet.inventory
    inventory.released = []
    master.scaling.idle.clear()
    master.scaling.launching = set(inventory.ranks)


def note_use(master: MasterState, hosts: Collection[str]) -> None:
    """A command is about to run on these, which are words of `--hosts`."""
    for rank, record in health.holders(master.fleet.records()).items() if hosts else ():
        machine = record.machine
        names = {machine.name, machine.id, machine.private, machine.public}
        if not (names | ANY_WORKER).isdisjoint(hosts):
            master.scaling.idle.pop(rank, None)


def decide(master: MasterState) -> None:
    fleet, state, published = master.fleet, master.scaling, master.published
    inventory, rules = fleet.inventory, master.deployment.config.scaling
    holders = health.holders(fleet.records())
    # A restored backup may not know that one has returned.
    inventory.released = [
        r for r in inventory.released if r in inventory.ranks and r not in holders
    ]
    if rules.release_after_s is None:
        _recall(master, inventory.released, "`workers.release_after` is `never`")
    if rules.release_after_s is None or master.closing or successor.has_notice(master):
        state.idle.clear()
        return
    inventory.types |= {rank: record.machine.type for rank, record in holders.items() if rank}
    # The workload must be the loop's answer to what it was last told.
    if not published.is_taken or master.calls.under_way(a.Publish):
        return
    _recall_needed(master)
    inventory.awaits_work &= not master.workload.busy
    if _has_had_work(master):
        _follow_launch(master, holders)
        _time_idleness(master, holders)
        _release_idle(master, holders, rules.release_after_s)


def observe(master: MasterState, result: Result) -> None:
    action = result.action
    assert isinstance(action, a.LookAtWorker)
    idle = master.scaling.idle.get(action.node.rank)
    if not (idle and idle.look is action):  # it has been used or wanted since
        return
    idle.look, idle.looked_at = None, master.calls.now
    if result.error:
        why = str(result.error).partition("\n")[0] or repr(result.error)
        idle.kept = f"it could not be checked for logins and files: {why}"
        return
    was_in_use, idle.is_in_use = idle.is_in_use, bool(result.value.busy or result.value.logins)
    idle.kept = reason_to_keep(result.value)
    if was_in_use and not idle.kept:  # whoever has just logged out may be back in a moment
        idle.since = master.calls.now
    else:
        idle.is_clear = not idle.kept


def reason_to_keep(use: NodeUse) -> str:
    def command(commands: tuple[str, ...]) -> str:
        return clipped(short_command(commands[0]), COMMAND_CHARACTERS)

    reasons = [f"it is busy with {command(use.busy)}"] if use.busy else []
    if use.logins and not use.busy:
        reasons.append(f"it has a login, or something left running by one ({command(use.logins)})")
    if use.files:
        reasons.append(
            f"its own disk has files written since set-up, such as {', '.join(use.files)}"
        )
    return "; ".join(reasons)


def plans(master: MasterState) -> dict[str, NodePlan]:
    """What the loop must know to say which workers it needs, by name."""
    config, fleet = master.deployment.config, master.fleet
    if config.scaling.release_after_s is None:
        return {}
    inventory, idle = fleet.inventory, master.scaling.idle
    types, released = inventory.types | {0: master.me.type}, set(inventory.released)
    return {
        name_of(rank): NodePlan(
            expected_slots(rank, types.get(rank), config, fleet.spec),
            is_released=rank in released,
            is_cordoned=rank in idle and idle[rank].is_cordoned,
        )
        for rank in [0, *inventory.ranks]
    }


def status(master: MasterState) -> ScalingStatus:
    rules, workload = master.deployment.config.scaling, master.workload
    found = ScalingStatus([name_of(rank) for rank in master.fleet.inventory.released], {}, {})
    if rules.release_after_s is None or master.closing:
        return found
    has_spare = _spare(master) > 0
    for worker in master.published.workers:
        name, idle = name_of(worker.rank), master.scaling.idle.get(worker.rank)
        record = worker.machine and master.fleet.inventory.records.get(worker.machine.id)
        if not (record and _is_idle(master, worker.rank, record)):
            continue
        if not _has_had_work(master):
            found.kept[name] = "no sweep has been submitted yet"
        elif name in workload.needed:
            found.kept[name] = f"a waiting trial of {workload.needed[name]} needs it"
        elif not has_spare:
            found.kept[name] = f"`workers.min` is {rules.min_workers}"
        elif idle and idle.kept:
            found.kept[name] = idle.kept
        else:
            idle_s = master.calls.now - idle.since if idle else 0
            found.release_in_s[name] = round(max(0, rules.release_after_s - idle_s))
    return found


def _has_had_work(master: MasterState) -> bool:
    return master.budget.ledger.has_sweeps and not master.fleet.inventory.awaits_work


def _spare(master: MasterState) -> int:
    """How many more than `workers.min` are wanted."""
    inventory, least = master.fleet.inventory, master.deployment.config.scaling.min_workers
    return len(inventory.ranks) - len(inventory.released) - least


def _recall_needed(master: MasterState) -> None:
    state, inventory, now = master.scaling, master.fleet.inventory, master.calls.now
    needed = [rank for rank in inventory.released if name_of(rank) in master.workload.needed]
    state.needed_since = {rank: state.needed_since.get(rank, now) for rank in needed}
    due = [rank for rank in needed if now - state.needed_since[rank] >= RECALL_AFTER_S]
    _recall(master, due, "trials wait")
    _recall(master, inventory.released[: max(0, -_spare(master))], "of `workers.min`")


def _recall(master: MasterState, ranks: list[int], why: str) -> None:
    inventory = master.fleet.inventory
    for rank in ranks:
        master.calls.log(f"{name_of(rank)}: is to return, because {why}")
        master.calls.ask_for(ListInstances)
    inventory.released = sorted({*inventory.released} - {*ranks})


def _follow_launch(master: MasterState, holders: dict[int, InstanceRecord]) -> None:
    state, fleet = master.scaling, master.fleet

    def has_settled(rank: int) -> bool:
        record = holders.get(rank)
        return not _is_coming_up(master, record) if record else rank in fleet.problems

    if all(map(has_settled, state.launching & {*fleet.inventory.ranks})):
        state.launching = set()


def _is_coming_up(master: MasterState, record: InstanceRecord) -> bool:
    machine, told = record.machine, master.published.open_to_trials
    awaits_checks = not record.checked and master.now - machine.launched < master.fleet.spec.boot_s
    is_unknown = machine.id not in told  # so the loop's word is of another machine, or of none
    return awaits_checks or is_unknown or machine.name in master.workload.setting_up


def _is_idle(master: MasterState, rank: int, record: InstanceRecord | None) -> bool:
    """One whose set-up has failed has its own time, and its own end."""
    workload = master.workload
    if record and (_is_coming_up(master, record) or record.machine.id in workload.set_up_failures):
        return False
    return name_of(rank) not in workload.occupied


def _time_idleness(master: MasterState, holders: dict[int, InstanceRecord]) -> None:
    """That a worker is wanted for a moment does not restart its clock. Only use does."""
    state, inventory, workload = master.scaling, master.fleet.inventory, master.workload
    before, state.idle = state.idle, {}
    for rank in sorted({*inventory.ranks} - {*inventory.released} - state.launching):
        name, record = name_of(rank), holders.get(rank)
        if not _is_idle(master, rank, record):
            continue
        mark, idle = (
            (record.machine.id if record else None, workload.uses.get(name, 0)),
            before.get(rank),
        )
        state.idle[rank] = idle if idle and idle.mark == mark else Idleness(mark, master.calls.now)


def _release_idle(master: MasterState, holders: dict[int, InstanceRecord], after_s: float) -> None:
    state, fleet, now = master.scaling, master.fleet, master.calls.now
    spare = _spare(master)
    for rank in sorted(state.idle, key=lambda rank: (rank in holders, -rank)):
        idle, record, problem = state.idle[rank], holders.get(rank), fleet.problems.get(rank)
        is_due = now - idle.since >= after_s
        is_given_up = not record and problem and not problem.retry_at  # only `launch` tries again
        if not is_due or is_given_up or spare <= 0 or name_of(rank) in master.workload.needed:
            idle.is_cordoned, idle.is_clear, idle.look = False, False, None
            continue
        spare -= not idle.kept
        if not record or _has_passed_last_look(master, record, idle, after_s):
            _release(master, rank, record)


def _has_passed_last_look(
    master: MasterState, record: InstanceRecord, idle: Idleness, after_s: float
) -> bool:
    machine, published, calls = record.machine, master.published, master.calls
    assert published.members
    told, idle.is_cordoned = published.members.plans.get(machine.name), True
    if not (told and told.is_cordoned):
        return False
    age_s = calls.now - idle.looked_at
    if idle.is_clear and age_s <= LOOK_VALID_S:
        return True
    is_due = not idle.kept or age_s >= min(LOOK_AGAIN_S, after_s)
    if is_due and not calls.under_way((a.LookAtWorker, machine.id)):
        node = next(node for node in published.nodes if node.name == machine.name)
        idle.look, idle.is_clear = a.LookAtWorker(machine.id, node, master.deployment), False
        calls.make(idle.look)
    return False


def _release(master: MasterState, rank: int, record: InstanceRecord | None) -> None:
    fleet = master.fleet
    fleet.inventory.released = sorted([*fleet.inventory.released, rank])
    fleet.fates.pop(rank, None)
    del master.scaling.idle[rank]
    if record:
        record.dismissed = True
        master.calls.log(f"{name_of(rank)}: {record.machine.id} is given back")
    master.calls.ask_for(a.CopyStore)  # or the next master would start it again
