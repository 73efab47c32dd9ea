"""The master: observations and the time go in; its state and the actions to take come out."""

from __future__ import annotations

from collections.abc import Iterable

from clustertool.providers.cloud.calls import Action, Result
from clustertool.providers.cloud.fleet import reconciler
from clustertool.providers.cloud.fleet.actions import FleetAction, ListInstances
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import requests, scaling, workers
from clustertool.providers.cloud.master.backup import schedule
from clustertool.providers.cloud.master.budget import limits, metering, shutdown
from clustertool.providers.cloud.master.failover import successor, takeover
from clustertool.providers.cloud.master.failover.takeover import Standby
from clustertool.providers.cloud.master.state import MasterState
from clustertool.supervisor.protocol import Workload

TICK_S = 0.25

Observation = Result | a.Asked


def step(
    state: Standby | MasterState,
    observations: Iterable[Observation],
    workload: Workload,
    now: float,
    monotonic: float,
) -> tuple[Standby | MasterState, list[Action]]:
    """`workload` must have been read after the observations: it is taken to follow from them."""
    state.now, state.calls.now = now, monotonic
    if isinstance(state, Standby):
        state = takeover.step(state, observations)
        observations = ()
    if isinstance(state, MasterState):
        state.workload = workload
        for observation in observations:
            _observe(state, observation)
        # Work that has come by now is taken before the decision to stop, and counts against it.
        requests.advance(state)
        while monotonic >= state.decide_at:  # so a query costs the same in a cluster of any size
            state.decide_at = monotonic + TICK_S
            _decide(state)
            requests.advance(state)
    return state, state.calls.take_actions()


def _observe(master: MasterState, observation: Observation) -> None:
    if isinstance(observation, a.Asked):
        requests.receive(master, observation)
        return
    master.calls.finish(observation)
    match observation.action:
        case a.Forward() | a.ApplyDeployment():
            requests.observe(master, observation)
            return
        case a.StartSupervisor():
            master.has_supervisor = True
        case a.Publish():
            workers.observe(master, observation)
        case a.LookAtWorker():
            scaling.observe(master, observation)
        case a.RetireSupervisor():
            master.is_retired = not observation.error
        case a.StopTrials():
            shutdown.observe(master, observation)
        case a.UploadKit() | a.CopyStore() | a.UploadBackup():
            schedule.observe(master, observation)
        case a.ReadMeter() | a.MeasureStorage():
            metering.observe(master, observation)
        case a.FollowPrices() | a.WriteLedger() | a.SetDeadline() | a.LookForUse() | a.Announce():
            limits.observe(master, observation)
        case FleetAction() as action:
            if isinstance(action, ListInstances):  # the loop may have learnt of nodes that are none
                master.calls.ask_for(a.Publish)
            reconciler.observe(master.fleet, observation, master.now)
    master.decide_at = 0


def _decide(master: MasterState) -> None:
    limits.count_spend(master)
    metering.count_traffic(master)
    shutdown.begin_if_due(master)
    shutdown.advance(master)
    workers.take_workload(master)
    successor.decide(master)
    scaling.decide(master)
    reconciler.decide(master.fleet, workers.demand(master), master.now)
    workers.publish(master)
    schedule.decide(master)
    metering.decide(master)
    limits.decide(master)
