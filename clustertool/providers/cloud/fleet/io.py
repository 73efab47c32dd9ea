"""Carry out the fleet reconciler's actions. Nothing here decides, or changes once it is made."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path

from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.calls import Action, Result
from clustertool.providers.cloud.errors import CloudError
from clustertool.providers.cloud.fleet import actions as a
from clustertool.providers.cloud.fleet import instances, reconciler
from clustertool.providers.cloud.fleet.first_login import try_login
from clustertool.providers.cloud.fleet.launcher import InstanceLauncher
from clustertool.providers.cloud.fleet.state import Demand, FleetState
from clustertool.providers.cloud.keys import Keys, Route
from clustertool.providers.cloud.runner import ActionRunner
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.ssh.pool import Pool

TICK_S = 0.25


@dataclass(frozen=True)
class FleetIO:
    cloud: Cloud
    identity: ClusterIdentity
    folder: Path
    keys: Keys
    pool: Pool
    route: Route

    def perform(self, action: Action) -> object:
        cloud, launcher = self.cloud, InstanceLauncher(self.cloud, self.folder)
        match action:
            case a.ListInstances():
                return instances.list_instances(cloud, self.identity, action.known)
            case a.ReadStatusChecks():
                return cloud.health(action.ids)
            case a.ReadPrices():
                return cloud.spot_prices(action.types)
            case a.StartInstances():
                return launcher.start(action, self.keys)
            case a.RepeatLastRequest():
                return launcher.repeat_last_request()
            case a.ForgetLastRequest():
                launcher.forget_last_request()
            case a.Terminate():
                return dict(instances.terminate(cloud, action.ids))
            case a.SaveInstances():
                instances.write_instances(self.folder, action.saved)
            case a.LogIn():
                machine, needs_boot_key = action.machine, action.needs_boot_key
                return try_login(self.pool, self.keys, self.route, machine, needs_boot_key)
            case a.ReadConsole():
                return cloud.console(action.machine.id)
            case _:
                raise TypeError(type(action).__name__)
        return None


class FleetRunner:
    """For a command, whose own thread decides whenever it calls `run`."""

    def __init__(self, fleet: FleetState, io: FleetIO) -> None:
        self.fleet, self._runner = fleet, ActionRunner[Result](io.perform)

    def run(self, demand: Demand, wait_s: float = 0) -> None:
        """Until only first logins are left to do. Those get `wait_s`. A call that fails raises."""
        fleet, until, results = self.fleet, time.monotonic() + wait_s, list[Result]()
        while True:
            fleet.calls.now = time.monotonic()
            for result in results:
                fleet.calls.finish(result)
                reconciler.observe(fleet, result, time.time())
            for result in results:
                if result.error and not _becomes_a_problem(result):
                    raise result.error
            reconciler.decide(fleet, demand, time.time())
            self._runner.start(fleet.calls.take_actions())
            is_idle = all(isinstance(action, a.LogIn) for action in fleet.calls.all_under_way())
            if is_idle and (
                fleet.calls.now >= until or all(node.secured for node in fleet.nodes())
            ):
                return
            results = self._runner.observations(TICK_S)


def _becomes_a_problem(result: Result) -> bool:
    """Of a node, which the caller reports."""
    is_refusal = isinstance(result.action, a.StartInstances) and isinstance(
        result.error, CloudError
    )
    return is_refusal or isinstance(result.action, a.LogIn)
