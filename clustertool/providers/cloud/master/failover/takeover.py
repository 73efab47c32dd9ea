"""A new master takes over: once every other is gone, and from where the last one left off.

It gets its settings from `launch`, or, as a successor, from the backup. Each attempt starts anew
and writes the settings last, so any may be cut off. No I/O, no clock.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from clustertool.providers.cloud.base import CloudRules
from clustertool.providers.cloud.calls import Action, Calls, Result
from clustertool.providers.cloud.fleet import offers
from clustertool.providers.cloud.fleet.actions import FirstLogin, ListInstances, LogIn, Terminate
from clustertool.providers.cloud.fleet.inventory import Inventory
from clustertool.providers.cloud.fleet.lifecycle import LOGIN_S
from clustertool.providers.cloud.fleet.state import FleetState
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master import requests
from clustertool.providers.cloud.master import state as s
from clustertool.providers.cloud.master.budget import limits
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.budget.traffic import TrafficCounter
from clustertool.providers.cloud.master.failover import election
from clustertool.providers.cloud.master.settings import (
    BackupMetadata,
    MasterSettings,
    SuccessorSettings,
)
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h
from clustertool.supervisor.hosting.install import supervisor_folder

RETRY_S = 2.0
PROBATION_S = 30.0


class Obstacle(str):
    """Why an attempt has ended. It may pass by itself."""


@dataclass
class TakeoverAttempt:
    launch: a.Asked | None  # the request that it serves
    ledger: Ledger | None = None
    obstacle: str = ""
    is_restored: bool = False
    backup: BackupMetadata | None = None
    master: s.MasterState | None = None

    @property
    def deploy(self) -> q.CloudDeploy | None:
        request = self.launch and self.launch.request
        return request if isinstance(request, q.CloudDeploy) else None


@dataclass
class Standby:
    """The state of a master's process until it may act."""

    inventory: Inventory
    settings: MasterSettings | None
    successor: SuccessorSettings | None
    is_restart: bool  # it found its settings on disk
    calls: Calls = field(default_factory=Calls)
    now: float = 0
    cloud: CloudRules | None = None
    own_login: FirstLogin = field(default_factory=FirstLogin)
    attempt: TakeoverAttempt | None = None
    retry_at: float = 0
    obstacle: str = "it is starting"
    launches: list[a.Asked] = field(default_factory=list)  # that wait for their attempt


def step(standby: Standby, observations: Iterable[Result | a.Asked]) -> Standby | s.MasterState:
    master = None
    for observation in observations:
        if isinstance(observation, a.Asked):
            _receive(standby, observation)
        elif standby.attempt:
            master = _advance(standby, standby.attempt, observation)
    if master:
        for asked in standby.launches:
            requests.receive(master, asked)
        return master
    has_own_way = standby.successor or standby.is_restart
    is_due = standby.launches or (has_own_way and standby.calls.now >= standby.retry_at)
    if is_due and not standby.attempt:
        standby.attempt = TakeoverAttempt(standby.launches[0] if standby.launches else None)
        standby.calls.send(a.ReadLedger() if standby.cloud else _connect(standby, standby.attempt))
    return standby


def _receive(standby: Standby, asked: a.Asked) -> None:
    if isinstance(asked.request, q.CloudDeploy) and asked.request.spec and asked.request.master:
        standby.launches.append(asked)
        return
    if standby.successor:
        refusal = h.handover_refusal(standby.obstacle)
    else:
        refusal = r.refusal(h.NotDeployedError())
    standby.calls.send(a.Answer(asked.id, refusal))


def _advance(standby: Standby, attempt: TakeoverAttempt, result: Result) -> s.MasterState | None:
    if result.error:
        _give_up(standby, attempt, str(result.error), may_pass=False)
    elif attempt.master:
        limits.observe(attempt.master, result)
        settings = attempt.master.settings
        standby.calls.make(a.StartSupervisor(settings.master.generation, settings.is_restored))
        return attempt.master
    elif isinstance(after := _after(standby, attempt, result.action, result.value), Action):
        standby.calls.send(after)
    else:
        _give_up(standby, attempt, after, may_pass=isinstance(after, Obstacle))
    return None


def _after(standby: Standby, attempt: TakeoverAttempt, done: Action, value: Any) -> Action | str:
    """The attempt's next action, or why there is none.

    It looks at the ledger and the instances before the restore, and again after it: the last
    master may have written until its end, and a restore takes long enough for another to appear.
    """
    inventory = standby.inventory
    match done:
        case a.Connect():
            standby.cloud = value
            return a.ReadLedger()
        case a.ReadLedger():
            attempt.ledger = value
            if attempt.backup and value.supervised:
                inventory.inherit(attempt.backup.instances)
            if me := _told_instance(standby, attempt):
                inventory.remember([me])
            inventory.expect(value.masters)
            return ListInstances(inventory.machines(), standby.now)
        case ListInstances():
            inventory.take_listing(value, done.known, done.asked_at)
            return a.ReadDeployment() if standby.settings else _when_alone(standby, attempt)
        case LogIn():
            standby.own_login = value
            if value.is_through:
                return _when_alone(standby, attempt)
            return Obstacle(f"it cannot log in to itself: {value.failure or value.obstacle}")
        case Terminate():
            inventory.take_terminated(value, standby.now)
            return Obstacle(attempt.obstacle)
        case a.RestoreBackup():
            if not (value or attempt.launch):
                return f"{done.folder} holds no backup to go on from."
            attempt.is_restored, attempt.backup = True, value
            return a.ReadLedger()
        case a.CatchUp():
            return _settings(standby, attempt)
        case a.WriteSettings():
            standby.settings = done.settings
            return a.ReadDeployment()
    attempt.master = _master(standby, attempt, *value)
    return a.WriteLedger(attempt.master.budget.ledger)  # before any agent hears of this generation


def _connect(standby: Standby, attempt: TakeoverAttempt) -> a.Connect:
    told = standby.settings or attempt.deploy
    source = told.spec if told else standby.successor
    assert source
    return a.Connect(source.region, source.identity)


def _told_instance(standby: Standby, attempt: TakeoverAttempt) -> CloudInstance | None:
    told = standby.settings or attempt.deploy
    return told.master if told else None


def _own_instance(standby: Standby, attempt: TakeoverAttempt) -> CloudInstance | None:
    token = standby.successor and standby.successor.token
    listed = (m for m in standby.inventory.machines() if m.token == token and m.private)
    return _told_instance(standby, attempt) or next(listed, None)


def _when_alone(standby: Standby, attempt: TakeoverAttempt) -> Action | str:
    assert standby.cloud
    assert attempt.ledger
    if not (me := _own_instance(standby, attempt)):
        return Obstacle(f"{standby.cloud.terms.compute} does not list it yet")
    if not (attempt.launch or standby.own_login.is_through):
        # No one else may be there to log in, and the key from the user data is no secret.
        return LogIn(me, standby.own_login.needs_boot_key)
    outcome = election.elect(me, standby.inventory.machines(), standby.now)
    if outcome.obstacle:
        attempt.obstacle = outcome.obstacle
        return Terminate(list(outcome.to_end)) if outcome.to_end else Obstacle(outcome.obstacle)
    if attempt.is_restored:
        return a.CatchUp(attempt.ledger.pending, is_over=not attempt.ledger.supervised)
    if deploy := attempt.deploy:
        return a.RestoreBackup(supervisor_folder(deploy.deployment), deploy.signers)
    assert standby.successor
    return a.RestoreBackup(standby.successor.folder, (), trusts_own_key=True)


def _settings(standby: Standby, attempt: TakeoverAttempt) -> a.WriteSettings:
    inventory, ledger, me = standby.inventory, attempt.ledger, _own_instance(standby, attempt)
    source = attempt.deploy or attempt.backup
    assert ledger
    assert me
    assert source
    assert source.spec
    deployment, wanted = replace(source.deployment, nodes=[], former=[]), []
    if attempt.backup and ledger.supervised:
        last = attempt.backup.deployment
        deployment = replace(deployment, nodes=last.nodes, former=last.former)
        wanted = [] if ledger.stopped else attempt.backup.instances.ranks
    _want_workers(inventory, source.spec.count, wanted)
    inventory.awaits_work = deployment.config.scaling.release_after_s is not None
    if attempt.backup and wanted:
        saved = attempt.backup.instances
        inventory.released, inventory.types = list(saved.released), dict(saved.types)
        inventory.awaits_work = saved.awaits_work
    inventory.records[me.id].dismissed = False  # the last master may have given it up too soon
    settings = MasterSettings(spec=source.spec, master=me, is_restored=ledger.supervised)
    return a.WriteSettings(inventory.to_save(), deployment, settings)


def _want_workers(inventory: Inventory, count: int, before: list[int]) -> None:
    present = {m.rank for m in inventory.machines() if m.rank and m.is_live}
    inventory.ranks = offers.wanted_ranks(count, present, [], before)


def _master(
    standby: Standby, attempt: TakeoverAttempt, deployment: Deployment, secrets: dict[str, str]
) -> s.MasterState:
    settings, ledger, calls = standby.settings, attempt.ledger, standby.calls
    assert settings
    assert ledger
    assert standby.cloud
    spec, me, began = settings.spec, settings.master, calls.now
    at_work = {n.instance.id for n in deployment.nodes + deployment.former if n.instance}
    master = s.MasterState(
        settings=settings,
        deployment=deployment,
        secrets=secrets,
        calls=calls,
        fleet=FleetState(standby.cloud, spec, standby.inventory, calls, {"worker"}, True),
        budget=s.BudgetState(ledger, used_at=began, asked_at=began, worked_at=began),
        meters=s.MeterState(TrafficCounter(ledger.traffic)),
        backup=s.BackupState(dict.fromkeys(ledger.pending, calls.ask_for(a.CopyStore))),
        published=s.Published(at_work),
        now=standby.now,
    )
    if settings.is_restored and me.id not in at_work:  # else an earlier process has met them
        master.meets_workers_until = began + min(LOGIN_S, deployment.config.timeouts.node_lost_s)
    if standby.is_restart:  # one that crashes at every start must not keep the nodes alive
        master.budget.renews_from = began + min(PROBATION_S, spec.limits.orphan_after_s / 8)
    # A shutdown that it or its predecessor began is finished. `launch` starts afresh.
    if ledger.stopped and (me.succeeds or ledger.generation == me.generation):
        master.stop_taking_work(ledger.stopped)
    elif len(standby.inventory.ranks) != spec.count:  # a process ended in the middle of a `launch`
        _want_workers(standby.inventory, spec.count, standby.inventory.ranks)
    limits.take_over_ledger(master)
    return master


def _give_up(standby: Standby, attempt: TakeoverAttempt, why: str, may_pass: bool) -> None:
    """Whatever fails may pass. If it does not, the instance's deadline ends the attempts."""
    calls, standby.attempt = standby.calls, None
    standby.retry_at = calls.now + RETRY_S
    if attempt.launch:
        standby.launches.remove(attempt.launch)
        refusal = h.handover_refusal(why) if may_pass else r.Reply(error=f"master: {why}")
        calls.send(a.Answer(attempt.launch.id, refusal))
    elif standby.is_restart:
        calls.send(a.Exit(why))
    elif (obstacle := why.rstrip(".")) != standby.obstacle:
        standby.obstacle = obstacle
        calls.log(h.handover_refusal(obstacle).error)
