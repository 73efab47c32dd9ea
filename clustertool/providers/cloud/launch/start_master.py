"""Get a master that runs, can be trusted and has the storage. `launch` and `--collect` share it."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.text import problem
from clustertool.providers.cloud.calls import Calls
from clustertool.providers.cloud.clusters import ABANDONED
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.fleet.actions import ListInstances
from clustertool.providers.cloud.fleet.capacity import NodeProblem
from clustertool.providers.cloud.fleet.io import FleetIO, FleetRunner
from clustertool.providers.cloud.fleet.state import Demand, FleetNode, FleetState
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.launch.plan import ledger_for
from clustertool.providers.cloud.master.budget import meters, spend
from clustertool.providers.cloud.master.budget.deadlines import set_deadline
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.budget.traffic import Reading, TrafficCounter
from clustertool.providers.cloud.master.failover import election
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.providers.cloud.tags import MasterStart
from clustertool.util.waiting import rounds

POLL_S = 1.5


class NoMasterStartedError(ClusterToolError):
    def __init__(self, why: NodeProblem) -> None:
        steps = "To try again: fab launch. To clear up: fab shutdown"
        super().__init__(f"{problem('master', why.text)}\n{steps}")
        self.why = why


class MasterLauncher:
    def __init__(
        self,
        context: CloudContext,
        spec: ClusterSpec,
        launched: bool,
        is_visit: bool = False,
        spent: Ledger | None = None,
    ) -> None:
        """Makes all that the master needs. The caller holds the lock.

        A new ledger goes on from `spent`.
        """
        self._context, self._is_visit, self._spent = context, is_visit, spent
        account, cloud = context.account, context.account.cloud
        sources = cloud.ssh_sources(context.config, spec)
        account.bind(spec.identity, launched)
        keys = account.keys(account.secret_store.ensure_key())
        if (system := cloud.file_system(spec.identity)) and system.tags.get(ABANDONED):
            cloud.tag_file_system(system.id, {ABANDONED: ""})
        self.spec = cloud.create_resources(context.config, spec, keys.public, sources)
        account.update_cache(spec=self.spec)
        tracker, route = account.tracker(), account.route
        tracker.settle()
        assert tracker.folder
        self._fleet = FleetState(cloud, self.spec, tracker, Calls(), {"master"}, route.is_private)
        self._fleet.wants_master = True
        io = FleetIO(cloud, spec.identity, tracker.folder, keys, context.pool, route)
        self._runner = FleetRunner(self._fleet, io)

    def look(self, login_s: float = 0) -> FleetNode:
        """As it is now. An instance that has failed is terminated."""
        fleet, ledger = self._fleet, self._context.account.secret_store.ledger()
        fleet.inventory.expect(ledger.masters if ledger else ())
        fleet.calls.ask_for(ListInstances)
        self._runner.run(Demand(last_generation=ledger.generation if ledger else None), login_s)
        return fleet.master()

    def wait_for_master(self, report: Callable[[FleetNode], None]) -> CloudInstance:
        """Each instance has a deadline, and only a few may fail, so this wait ends."""
        login_s = 0.0
        while True:
            if not (self._is_visit or self._context.account.is_launched):  # it waits for no lock
                raise ClusterToolError(f"`{self.spec.identity.name}` was shut down meanwhile.")
            node, login_s = self.look(login_s), POLL_S
            if not (node.machine or node.problem):
                node = self._start()
            report(node)
            if node.problem:
                self._see_it_ended()
                raise NoMasterStartedError(node.problem)
            if node.machine and node.secured:
                self._context.account.update_cache(master=node.machine)
                self._context.use_master(node.machine)
                return node.machine

    def _start(self) -> FleetNode:
        ledger, machines = self._write_ledger(has_master=False), self._fleet.inventory.machines()
        master = MasterStart(election.next_generation(ledger.generation, machines))
        self._runner.run(Demand(ledger, master, last_generation=ledger.generation))
        if (node := self._fleet.master()).machine:
            self._write_ledger(has_master=True)
        return node

    @contextlib.contextmanager
    def kept_alive(self, machine: CloudInstance) -> Iterator[None]:
        """Renew the master's deadline while it has no supervisor, through a long upload say."""

        def count() -> Ledger:
            # A successor may take over at any moment, and the ledger is then its to write.
            return self._write_ledger(has_master=True, stores=not machine.succeeds)

        ledger, done = count(), threading.Event()
        pool, target = self._context.pool, self._context.master.node(machine).target
        orphan_after_s = ledger.limits.orphan_after_s

        def renew() -> None:
            with contextlib.suppress(ClusterToolError):
                self._start_meter(machine, ledger)
            told = math.inf
            while True:
                deadline = spend.node_deadline(ledger, now := time.time())
                if spend.is_renewal_due(told, deadline, orphan_after_s, now):
                    with contextlib.suppress(NodeError):
                        set_deadline(pool.link(target), deadline)
                        told = deadline
                if done.wait(orphan_after_s / 8):
                    return
                with contextlib.suppress(ClusterToolError):
                    count()

        thread = threading.Thread(target=renew, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
        thread.join()  # from here on, only the supervisor writes the ledger
        if self._is_visit:
            with contextlib.suppress(ClusterToolError):
                self._count_traffic(machine)

    def _start_meter(self, machine: CloudInstance, ledger: Ledger) -> None:
        """An upload of `data` can spend a budget before there is a supervisor to stop it."""
        reading = self._read_meter(machine)
        if ledger.limits.budget_usd is not None and not self._is_visit:
            left = ledger.limits.budget_usd - ledger.usd
            limit = left + (reading.recorded.usd(self.spec.tariff) if reading.recorded else 0)
            self._read_meter(machine, meters.Share(limit, spend.rate_of(machine, {}) or 0))

    def _count_traffic(self, machine: CloudInstance) -> None:
        """Of a visit, which no supervisor will count."""
        reading, secret_store = self._read_meter(machine), self._context.account.secret_store
        if (ledger := secret_store.ledger()) and ledger.is_visit:
            counter = TrafficCounter(ledger.traffic.ended())
            counter.note(machine.id, reading, self.spec.tariff, ledger.at)
            secret_store.write_ledger(
                spend.with_traffic(ledger, counter.traffic([machine.id], ledger.at))
            )

    def _read_meter(self, machine: CloudInstance, share: meters.Share | None = None) -> Reading:
        link = self._context.pool.link(self._context.master.node(machine).target)
        settings = meters.settings_for(machine, [machine], self.spec, share)
        return meters.read_meter(link, settings, install=True)

    def end_master(self) -> bool:
        """True once the cloud confirms it."""
        self._fleet.wants_master = self._fleet.is_open = False
        self._runner.run(Demand())  # a request that was cut off may have started one
        for record in self._fleet.inventory.records.values():
            record.dismissed |= not record.machine.rank
        ended = self._see_it_ended()
        self._write_ledger(has_master=True)
        return ended

    def _see_it_ended(self) -> bool:
        for _ in rounds(self.spec.boot_s):
            self.look()
            records = self._fleet.inventory.records.values()
            if all(record.machine.is_ending for record in records if record.dismissed):
                return True
        return False

    def _write_ledger(self, has_master: bool, stores: bool = True) -> Ledger:
        secret_store = self._context.account.secret_store
        stored = secret_store.ledger()
        machines = self._fleet.inventory.machines()
        ledger = ledger_for(stored or self._spent, self.spec, machines, {}, has_master)
        deadline, masters = spend.node_deadline(ledger, ledger.at), election.masters_in(machines)
        ledger = replace(ledger, deadline=deadline, is_visit=self._is_visit, masters=masters)
        if stores:
            secret_store.write_ledger(ledger, may_create=not stored)
        return ledger
