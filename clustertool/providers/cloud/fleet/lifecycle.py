"""Act on what became of each instance: its boot, a notice, its end. No I/O, no clock."""

from __future__ import annotations

from collections.abc import Collection

from msgspec.structs import replace

from clustertool.errors import NeedsLaunchError
from clustertool.nodes.set_up_outcomes import SetUpFailure
from clustertool.providers.cloud.calls import Result
from clustertool.providers.cloud.fleet import actions as a
from clustertool.providers.cloud.fleet import health
from clustertool.providers.cloud.fleet.capacity import NodeProblem
from clustertool.providers.cloud.fleet.health import TAIL_LINES, Dismissal
from clustertool.providers.cloud.fleet.inventory import InstanceRecord
from clustertool.providers.cloud.fleet.state import Boot, Demand, FleetState
from clustertool.providers.cloud.instance import BY_API, CloudInstance

MAX_FAULTS = 3
REST_S = 600.0  # for a node whose instances keep failing
LOGIN_S = 120.0  # for an instance whose time to boot ran out before we first looked
LOGIN_AGAIN_S = 1.0
CONSOLE_EVERY_S = 20.0
CONSOLE_S = 10.0
MOST_CONSOLES = 3  # in one step: when hundreds fail, they fail alike
_BOOT_FAILED = "clustertool: the boot script failed"


def advance(fleet: FleetState, demand: Demand, now: float) -> None:
    """It marks the instances that are to go, and terminates none."""
    spec, ranks, records, busy = fleet.spec, fleet.ranks, fleet.records(), demand.busy
    holders, consoles = health.holders(records), 0
    for record in records:
        machine, boot = record.machine, fleet.boots.get(record.machine.id)
        if machine.succeeds and demand.last_generation is not None:
            # Before a successor has taken over, no one is using it.
            record.adopted = demand.last_generation >= machine.generation
        if machine.id not in fleet.met:
            fleet.met.add(machine.id)
            until = now + min(LOGIN_S, spec.boot_s)
            record.spared_until = until if until > machine.launched + spec.boot_s else 0
        if machine.is_ending:
            _note_unasked_end(fleet, record, now)
        elif record.dismissed:
            continue
        elif boot and boot.login and boot.login.failure:
            _dismiss(
                fleet, record, Dismissal(boot.login.failure, is_fault=True, is_final=True), now
            )
        elif dismissal := health.reason_to_dismiss(
            record, holders.get(machine.rank), spec, ranks, busy, now
        ):
            if dismissal.is_final:
                consoles += 1
                dismissal = _with_evidence(fleet, record, dismissal, consoles <= MOST_CONSOLES)
            if dismissal:
                _dismiss(fleet, record, dismissal, now)


def follow_boots(fleet: FleetState) -> None:
    """Try to log in to each new instance, and watch its console for a boot that has failed."""
    calls = fleet.calls
    for record in fleet.records():
        machine = record.machine
        if record.secured or record.doomed_at or not record.serves:
            fleet.boots.pop(machine.id, None)
            continue
        boot = fleet.boots.setdefault(machine.id, Boot())
        address = machine.private if fleet.has_private_route else machine.public
        if not boot.login and address and machine.state == "running":
            boot.login, boot.console_at = a.FirstLogin(), calls.now + CONSOLE_EVERY_S
        if not boot.login or boot.login.failure:
            continue
        if calls.is_due((a.LogIn, machine.id), LOGIN_AGAIN_S):
            calls.make(a.LogIn(machine, boot.login.needs_boot_key))
        if calls.now >= boot.console_at and calls.is_due((a.ReadConsole, machine.id)):
            boot.console_at = calls.now + CONSOLE_EVERY_S
            calls.make(a.ReadConsole(machine))


def observe_boot(fleet: FleetState, result: Result) -> None:
    action = result.action
    assert isinstance(action, a.LogIn | a.ReadConsole)
    boot, record = (
        fleet.boots.get(action.machine.id),
        fleet.inventory.records.get(action.machine.id),
    )
    if not (boot and record):
        return
    if isinstance(action, a.ReadConsole):
        boot.console = result.value or ""
        if _BOOT_FAILED in boot.console:
            said = _tail(fleet, boot.console[: boot.console.rindex(_BOOT_FAILED)])
            boot.login = a.FirstLogin(failure=f"its boot failed. The end of its console:\n{said}")
        fleet.is_review_due |= bool(boot.last_look)
    elif boot.login and isinstance(result.error, OSError):  # our own disk, so no fault of its boot
        boot.login = replace(boot.login, obstacle=str(result.error))
    elif not (boot.login and boot.login.failure):
        boot.login = result.value or a.FirstLogin(
            failure=f"its first login failed: {result.error!r}"
        )
        record.secured = boot.login.is_through
    fleet.is_review_due |= bool(record.secured or (boot.login and boot.login.failure))


def take_notices(fleet: FleetState, ids: Collection[str], now: float) -> None:
    """The cloud is about to take these instances back."""
    for key in sorted(ids):
        record = fleet.inventory.records.get(key)
        if record and record.serves and not record.doomed_at:
            record.doomed_at = now
            _note_end(fleet, record.machine, "is being reclaimed", False, now)
            fleet.calls.ask_for(a.ListInstances)


def dismiss_unfit(
    fleet: FleetState, key: str, failure: SetUpFailure, proven_types: Collection[str], now: float
) -> None:
    """That instance could not be set up, and would bill for nothing."""
    record = fleet.inventory.records.get(key)
    if record and record.serves and not record.doomed_at:
        machine, record.dismissed = record.machine, True
        fleet.unfit[machine.rank] += 1
        may_retry = health.may_replace_unfit(machine, proven_types, fleet.unfit[machine.rank])
        text = f"{key} was terminated, because {failure.why}"
        text += "" if failure.code == NeedsLaunchError.code else "\nTo start another: fab launch"
        fleet.problems[machine.rank] = NodeProblem(text, True, now + REST_S if may_retry else None)
        _note_end(fleet, machine, "could not be set up", False, now)


def _with_evidence(
    fleet: FleetState, record: InstanceRecord, dismissal: Dismissal, with_console: bool
) -> Dismissal | None:
    """None while the console is being read."""
    machine, boot = record.machine, fleet.boots.setdefault(record.machine.id, Boot())
    obstacle = boot.login.obstacle if boot.login else f"it is still {machine.state}"
    if _may_be_in_use(record):
        return Dismissal(f"it cannot be logged in to: {obstacle}", is_final=True)
    why = f"it {dismissal.why}: {obstacle.rstrip('.')}"
    if with_console:
        boot.last_look = boot.last_look or fleet.calls.make(a.ReadConsole(machine), CONSOLE_S)
        if not fleet.calls.is_over(boot.last_look):
            return None
        why += f". The end of its console:\n{_tail(fleet, boot.console)}"
    return Dismissal(why, is_fault=True, is_final=True)


def _tail(fleet: FleetState, console: str) -> str:
    lines = console.strip().splitlines()[-TAIL_LINES:]
    return "\n".join(lines) or f"({fleet.cloud.terms.cloud} has none of it yet)"


def _may_be_in_use(record: InstanceRecord) -> bool:
    """The fault may lie in this machine's network, while that master runs sweeps."""
    return record.adopted and not record.machine.rank


def _dismiss(fleet: FleetState, record: InstanceRecord, dismissal: Dismissal, now: float) -> None:
    machine = record.machine
    if dismissal.is_final and _may_be_in_use(record):
        text = f"{machine.id} is left running, and bills, but {dismissal.why}"
        fleet.out_of_reach[machine.id] = NodeProblem(text, needs_user=True)
        return
    if dismissal.drain:
        record.leaving_since = record.leaving_since or now
        return
    record.dismissed = True
    if machine.succeeds:  # it was not ours to boot, or there is no time to give up
        dismissal = replace(dismissal, is_final=False)
    if dismissal.is_final:
        # Where others have booted, it may have been that one machine. No one may be watching.
        has_worked = any(r.secured and r.machine.role == machine.role for r in fleet.records())
        retry_at = now + REST_S if has_worked else None
        fleet.problems[machine.rank] = NodeProblem(dismissal.why, True, retry_at)
    _note_end(fleet, machine, dismissal.why, dismissal.is_fault and not dismissal.is_final, now)


def _note_unasked_end(fleet: FleetState, record: InstanceRecord, now: float) -> None:
    machine, inventory = record.machine, fleet.inventory
    # One that ended before we ever saw it alive is some earlier run's.
    is_news = not (record.is_end_noted or record.dismissed) and machine.id in inventory.seen_alive
    if is_news and machine.id not in fleet.terminating:
        record.lost_at = (machine.ended or now) if machine.was_ended_by_cloud else None
        why = "was reclaimed" if machine.is_reclaimed else f"ended ({machine.reason})"
        why += fleet.cloud.explain_end(machine)
        is_fault = not (record.doomed_at or (record.secured and record.checked))
        _note_end(fleet, machine, why, is_fault, now)
        is_succeeded = any(m.succeeds == machine.id for m in inventory.machines())
        if not machine.rank and machine.reason == BY_API and not is_succeeded:
            fleet.problems[0] = NodeProblem("someone else terminated it", needs_user=True)
    record.is_end_noted = True


def _note_end(
    fleet: FleetState, machine: CloudInstance, why: str, is_fault: bool, now: float
) -> None:
    fleet.calls.log(f"{machine.name}: {machine.id} {why}")
    rank = machine.rank
    fleet.fates[rank] = f"{machine.id} {why}"
    fleet.faults[rank] = fleet.faults[rank] + 1 if is_fault else 0
    if fleet.faults[rank] >= MAX_FAULTS:
        text = f"{fleet.faults.pop(rank)} instances in a row failed; the last one {why}"
        fleet.problems[rank] = NodeProblem(text, not machine.was_ended_by_cloud, now + REST_S)
