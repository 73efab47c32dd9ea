"""On the master: count the spend, renew the deadlines, and say when the cluster must stop.

Each of these has a thread of its own, so that a slow node or a slow AWS holds up no other.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.model.node import Inspection, Node
from clustertool.nodes.group import NodeGroup
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.fleet.instances import InstanceTracker
from clustertool.providers.cloud.fleet.offers import HOURS_A_MONTH, SpotPrices
from clustertool.providers.cloud.master.budget import meters, spend
from clustertool.providers.cloud.master.budget.deadlines import Deadlines
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.budget.traffic import GB, Tally, Volume
from clustertool.providers.cloud.master.failover import election
from clustertool.providers.cloud.secret_store import SecretStore
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.ssh.pool import Pool
from clustertool.supervisor.protocol import Workload

TICK_S = 1.0
RECORD_EVERY_S = 60.0
RETIRING_RECORD_EVERY_S = 10.0
PRICES_EVERY_S = 60.0
LOOK_EVERY_S = 60.0
RECORD_EVERY_USD = 0.05  # of traffic

log = logging.getLogger(__name__)


def repeat(work: Callable[[], object], pause_s: float = TICK_S) -> None:
    """For as long as the process lives, whatever goes wrong."""

    def run() -> None:
        said = ""
        while True:
            try:
                work()
            except ClusterToolError as error:
                if str(error) != said:
                    log.warning("%s", said := str(error))
                time.sleep(5 * TICK_S)
            except Exception:
                log.exception("%s", work)
                time.sleep(30 * TICK_S)
            time.sleep(pause_s)

    threading.Thread(target=run, daemon=True).start()


class Warden:
    def __init__(
        self,
        cloud: Cloud,
        secret_store: SecretStore,
        tracker: InstanceTracker,
        pool: Pool,
        ledger: Ledger,
    ) -> None:
        self.ledger = ledger
        self.used_at = time.monotonic()  # by a command, a login or a process
        self.cut_off = math.inf  # no deadline is later, once the cluster is shutting down
        self._cloud, self._secret_store, self._tracker = cloud, secret_store, tracker
        self._deadlines = Deadlines(pool)
        self._meters = meters.Meters(pool)
        self._tally: Tally | None = None
        self._in_ledger: dict[str, Volume] = {}  # each instance's totals
        self._in_ssm: dict[str, Volume] = {}
        self._spot: SpotPrices = {}
        self._changing = threading.Lock()
        self._recording = threading.Lock()
        self._recorded: Ledger | None = None
        self._looked_at = 0.0  # when the latest look began that found every node idle

    def change(self, **fields: Any) -> None:
        with self._changing:
            machines = self._tracker.machines()
            counted = spend.advance(self.ledger, machines, self._spot, time.time())
            masters = election.masters_in(machines)
            if fields.get("limits", counted.limits) != counted.limits:
                fields["spared_until"] = 0
            self.ledger = replace(counted, heard_at=counted.at, masters=masters, **fields)

    def reason_to_stop(self, workload: Workload) -> str:
        self.change()
        idle_s = self._looked_at - max(self.used_at, workload.active_at)
        return spend.reason_to_stop(self.ledger, idle_s, workload.grace_s, time.time())

    def renew_deadlines(self, nodes: list[Node]) -> None:
        deadline = min(spend.node_deadline(self.ledger, time.time()), self.cut_off)
        self.change(deadline=deadline)
        orphan_after_s, is_retiring = (
            self.ledger.limits.orphan_after_s,
            bool(self.ledger.succession),
        )
        self._deadlines.renew([n.target for n in nodes], deadline, orphan_after_s, is_retiring)

    def meter_traffic(self, nodes: list[Node], spec: ClusterSpec) -> None:
        self.change()
        machines = {machine.id: machine for machine in self._tracker.machines()}
        live = [machine for machine in machines.values() if machine.is_live]
        with self._changing:
            tally = self._tally = self._tally or Tally(self.ledger.traffic)
            for key, reading in self._meters.answers():
                tally.note(key, reading, spec.tariff, self.ledger.at)
            ended = [k for k in tally.meters if k not in machines or not machines[k].is_live]
            self.ledger = spend.with_traffic(self.ledger, tally.traffic(ended, self.ledger.at))
            self.ledger = replace(self.ledger, unmetered=self._meters.failures(live))
            self._in_ledger = {key: meter.total for key, meter in tally.meters.items()}

        def orders(key: str) -> dict[str, object]:
            share, rate = None, spend.rate_of(machines[key], self._spot) or 0
            if meter := tally.meters.get(key):
                left = spend.share_of_budget(self.ledger, rate + meter.usd_per_hour)
                # Once a burst has spent all of the budget, the workers' trials get no more grace.
                is_strict = bool(self.ledger.stopped and machines[key].rank and not left)
                share = meters.Share(meter.total.usd(spec.tariff) + left, rate, is_strict)
            return meters.orders_for(machines[key], live, spec, share, self._in_ssm.get(key))

        targets = {node.instance.id: node.target for node in nodes if node.instance}
        targets = {machine.id: targets[machine.id] for machine in live if machine.id in targets}
        # The trials' last saves come just before their nodes go.
        every_s = meters.interval_s(len(live)) / (5 if self.ledger.stopped else 1)
        self._meters.ask(targets, orders, every_s)

    def measure_storage(self, spec: ClusterSpec, shared: str | None) -> None:
        """EFS gives its billed size as the space in use, so this needs no right in IAM."""
        path = os.path.realpath(os.path.expanduser(shared or ""))
        if spec.file_system and spec.tariff.efs_month and os.path.ismount(path):
            disk = os.statvfs(path)
            size_gb = (disk.f_blocks - disk.f_bfree) * disk.f_frsize / GB
            self.change(storage_usd_per_hour=size_gb * spec.tariff.efs_month / HOURS_A_MONTH)

    def look_for_use(
        self, group: Callable[[], NodeGroup], nodes: list[Node], active_at: float
    ) -> None:
        """A node that cannot be reached is no reason to go on paying."""
        limit_s, began = self.ledger.limits.idle_shutdown_s, time.monotonic()
        last = max(self.used_at, active_at, self._looked_at)
        if limit_s is not None and began - last >= min(LOOK_EVERY_S, limit_s / 4):
            with self._meters.paused():
                looks = [one for _, one in group().inspect(nodes) if isinstance(one, Inspection)]
            if any(look.occupants or look.sessions for look in looks):
                self.used_at = time.monotonic()
            else:
                self._looked_at = began

    def refresh_prices(self) -> None:
        types = {machine.type for machine in self._tracker.machines() if machine.is_live}
        newer = self._cloud.spot_prices(types)
        self.change()  # up to now, at the old prices
        self._spot = self._spot | newer

    def record(self) -> None:
        with self._recording:
            with self._changing:
                now, last, totals = self.ledger, self._recorded, self._in_ledger
            every_s = RETIRING_RECORD_EVERY_S if now.succession else RECORD_EVERY_S
            is_alike = last and _terms(last) == _terms(now) and now.at - last.at < every_s
            if not (last and is_alike and _metered(now) - _metered(last) < RECORD_EVERY_USD):
                self._secret_store.write_ledger(now)
                self._recorded, self._in_ssm = now, totals


def _metered(ledger: Ledger) -> float:
    return ledger.traffic.efs_usd + ledger.traffic.transfer_usd


def _terms(ledger: Ledger) -> tuple[object, ...]:
    return (
        *(ledger.instances, ledger.usd_per_hour, ledger.limits, ledger.stopped, ledger.has_sweeps),
        *(ledger.masters, ledger.succession, ledger.traffic.meters),
        *(ledger.is_backup_signed, ledger.pending, list(spend.unmetered(ledger))),
    )
