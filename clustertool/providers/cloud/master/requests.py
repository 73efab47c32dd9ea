"""What each request from `fab` waits for before it is answered. No I/O, no clock.

Each function below takes a request one stage further, or returns its reply.
"""

from __future__ import annotations

import math

from msgspec.structs import replace

from clustertool.model.sweeps import StopReason
from clustertool.providers.cloud.calls import Result
from clustertool.providers.cloud.fleet import reconciler
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master import scaling, workers
from clustertool.providers.cloud.master.backup import pending, schedule
from clustertool.providers.cloud.master.backup.schedule import BACKUP_S, LostStoreError
from clustertool.providers.cloud.master.budget import limits
from clustertool.providers.cloud.master.failover import successor
from clustertool.providers.cloud.master.state import (
    STEP_S,
    MasterState,
    OpenRequest,
    Stage,
    Waiting,
)
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h

BRIEF_BACKUP_S = 3.0
NOT_BACKED_UP = (
    "The master has taken these trials, but they would be lost with it: the shared storage does "
    "not answer. Check it with fab setup-nfs, then run this again."
)
WOULD_BE_UNDONE = (
    "The master has done it, but the next master would undo it: neither the shared storage nor "
    "{} takes the record. Check the storage with fab setup-nfs, then run this again."
)
NOT_LASTING = (
    "The master has taken the cluster file, but cannot back it up for the next master. Check the "
    "shared storage with fab setup-nfs, and the master's disk with fab doctor."
)


def receive(master: MasterState, asked: a.Asked) -> None:
    if isinstance(asked.request, a.MayExec):
        may = master.published.members and not (master.is_retired or master.closing)
        reply = r.Reply(error="" if may else "Its output could end with this master.")
        master.calls.send(a.Answer(asked.id, reply))
    else:
        master.budget.asked_at = master.calls.now
        master.requests[asked.id] = OpenRequest(asked.id, asked.request)


def observe(master: MasterState, result: Result) -> None:
    action = result.action
    assert isinstance(action, a.Forward | a.ApplyDeployment)
    if not (one := master.requests.get(action.id)):
        return
    if result.error:
        one.reply = r.Reply(error=f"master: {result.error}")
        if isinstance(result.error, LostStoreError):  # the caller is to find the next process
            schedule.step_down(master)
            one.waiting = Waiting(Stage.SUPERVISOR, master.calls.ask_for(action.key, STEP_S))
    elif isinstance(action, a.Forward):
        one.reply = result.value
    else:
        master.secrets, master.deployment = result.value, action.deployment
        if action.settings:
            master.settings = action.settings
            workers.resize(master)


def advance(master: MasterState) -> None:
    calls = master.calls
    for one in list(master.requests.values()) if master.published.members else ():
        if one.waiting.wait and not calls.is_over(one.waiting.wait):
            continue
        if isinstance(outcome := _advance(master, one), r.Reply):
            del master.requests[one.id]
            calls.forget((a.Asked, one.id))
            calls.send(a.Answer(one.id, outcome))
        elif outcome != one.waiting:
            one.waiting = outcome
            if outcome.stage is not Stage.SUPERVISOR:
                master.decide_at = 0


def _advance(master: MasterState, one: OpenRequest) -> r.Reply | Waiting:
    match request := one.request:
        case q.CloudDeploy():
            return _deploy(master, one, request)
        case r.Submit() | r.Resume():
            return _submit(master, one, request)
        case r.Cancel() | r.Kill() | r.ReadAgain():
            return _command(master, one, request)
        case q.Close():
            return _close(master, one)
        case q.GetSurvey():
            return _survey(master, one, request)
    if one.stage is Stage.BEGINNING:
        return _forward(master, one, request)
    is_progress = isinstance(request, r.GetProgress) and not one.reply.error
    progress = one.reply.value if is_progress else None
    if progress and master.is_retired and not progress.paused:  # the successor may get further
        progress.stuck = False
    return one.reply


def _deploy(master: MasterState, one: OpenRequest, request: q.CloudDeploy) -> r.Reply | Waiting:
    calls, spec = master.calls, request.spec
    match one.stage:
        case Stage.BEGINNING:
            # `launch` calls off a `fab shutdown`, but not the master's own.
            if master.budget.ledger.stopped or (master.closing and not spec):
                return r.Reply(error=_refusal(master))
            _take_work(master)
            if spec:
                limits.take_limits(master, spec.limits)
            settings = replace(master.settings, spec=spec) if spec else None
            apply = a.ApplyDeployment(one.id, request.deployment, settings)
            return Waiting(Stage.SUPERVISOR, calls.make(apply))
        case Stage.SUPERVISOR if one.reply.error:
            return one.reply
        case Stage.SUPERVISOR:
            return Waiting(Stage.MEMBERSHIP, calls.ask_for(a.Publish))
        case Stage.MEMBERSHIP:
            return Waiting(Stage.LEDGER, calls.ask_for(a.WriteLedger))
        case Stage.LEDGER if not _has_succeeded(master, one):
            return _ledger_failure(master)
        case Stage.LEDGER:
            limit_s = BACKUP_S if spec else BRIEF_BACKUP_S
            return Waiting(Stage.BACKUP, schedule.ask_for_backup(master, limit_s))
    return r.Reply(error=NOT_LASTING if spec and not _has_succeeded(master, one) else "")


def _submit(
    master: MasterState, one: OpenRequest, request: r.Submit | r.Resume
) -> r.Reply | Waiting:
    budget = master.budget
    match one.stage:
        case Stage.BEGINNING:
            if master.closing:
                return r.Reply(error=_refusal(master))
            _take_work(master)
            budget.ledger = replace(budget.ledger, has_sweeps=True)
            master.fleet.inventory.awaits_work = False
            return _forward(master, one, request)
        case Stage.SUPERVISOR if not one.reply.error:
            return Waiting(Stage.BACKUP, schedule.ask_for_backup(master, BACKUP_S))
        case Stage.BACKUP if not _has_succeeded(master, one):
            return r.Reply(error=NOT_BACKED_UP)
        case Stage.BACKUP if budget.may_hold_commands:  # the next master would repeat them
            return Waiting(Stage.LEDGER, master.calls.ask_for(a.WriteLedger))
        case Stage.LEDGER if not _has_succeeded(master, one):
            return _ledger_failure(master)
    return one.reply


def _command(master: MasterState, one: OpenRequest, request: pending.Command) -> r.Reply | Waiting:
    """The next master must not undo it. The ledger keeps it while the storage does not answer."""
    if one.stage is Stage.BEGINNING:
        return _forward(master, one, request)
    if one.stage is Stage.SUPERVISOR and not one.reply.error:
        return Waiting(Stage.BACKUP, schedule.ask_for_backup(master, BRIEF_BACKUP_S))
    if one.reply.error or _has_succeeded(master, one):
        return one.reply
    backup = one.waiting.wait if one.stage is Stage.BACKUP else None
    if backup and schedule.keep_pending(master, request, backup):
        return Waiting(Stage.LEDGER, master.calls.ask_for(a.WriteLedger, STEP_S))
    if isinstance(request, r.Kill):  # it goes on regardless: it asks before anything is signalled
        return one.reply
    return r.Reply(error=WOULD_BE_UNDONE.format(master.fleet.cloud.terms.secrets))


def _close(master: MasterState, one: OpenRequest) -> r.Reply | Waiting:
    calls = master.calls
    if one.stage is Stage.BEGINNING:
        master.stop_taking_work(
            master.closing or q.BY_USER, master.is_closed_by_user or not master.closing
        )
        return Waiting(Stage.LAST_START, until=calls.now + STEP_S)  # `fab` lists them anyway
    if one.stage is Stage.LAST_START:
        if calls.now < one.waiting.until and not reconciler.has_stopped_starting(master.fleet):
            return one.waiting
        one.reply = r.Reply(error=f"it gave no answer in {STEP_S:.0f}s")
        return _forward(master, one, r.Cancel(None, reason=StopReason.SHUTDOWN), STEP_S)
    is_quiet = one.stage is Stage.BACKUP or not (one.reply.error or master.workload.busy)
    if one.stage is Stage.SUPERVISOR and is_quiet:
        return Waiting(Stage.BACKUP, schedule.ask_for_backup(master, BACKUP_S, with_tables=True))
    cannot_write = one.reply.code == r.CannotWriteError.code
    problem = str(one.reply.value) if cannot_write else one.reply.error.rstrip(".")
    return r.Reply(q.Closed(master.fleet.inventory.machines(), is_quiet, problem))


def _survey(master: MasterState, one: OpenRequest, request: q.GetSurvey) -> r.Reply | Waiting:
    if one.stage is Stage.BEGINNING:
        if request.is_use:
            master.budget.used_at = master.calls.now
        scaling.note_use(master, request.hosts)
        one.workers = master.published.workers  # the loop's nodes must not be older than these
        return _forward(master, one, r.GetNodes())
    fleet, nodes = master.fleet, one.reply
    problems = nodes.error or reconciler.problem(fleet), master.closing, successor.status(master)
    staged, refusal = master.workload.staged, _refusal(master) if master.closing else ""
    return r.Reply(
        q.Survey(
            fleet.spec,
            one.workers,
            [] if nodes.error else nodes.value,
            staged,
            *problems,
            refusal,
            scaling.status(master),
        )
    )


def _refusal(master: MasterState) -> str:
    return q.closing_text(master.closing, master.is_closed_by_user)


def _forward(
    master: MasterState,
    one: OpenRequest,
    request: r.Request | h.GetRows | h.GetDeployment,
    limit_s: float = math.inf,
) -> Waiting:
    forward = a.Forward(master.secrets, one.id, request)
    return Waiting(Stage.SUPERVISOR, master.calls.make(forward, limit_s))


def _take_work(master: MasterState) -> None:
    master.closing, master.is_closed_by_user = "", False
    master.budget.worked_at = master.budget.used_at = master.calls.now


def _has_succeeded(master: MasterState, one: OpenRequest) -> bool:
    return bool(one.waiting.wait and master.calls.has_succeeded(one.waiting.wait))


def _ledger_failure(master: MasterState) -> r.Reply:
    return r.Reply(error=f"master: {master.calls.error(a.WriteLedger)}")
