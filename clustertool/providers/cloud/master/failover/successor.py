"""On a master that EC2 is about to take back: get it a successor in the time that is left."""

from __future__ import annotations

import time
from collections.abc import Collection

from clustertool.providers.cloud.fleet import health
from clustertool.providers.cloud.fleet.reconciler import Roster, Seat
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.launch.stages import stage_of
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.failover import election
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.providers.cloud.tags import MasterStart
from clustertool.store.cluster_state import Deployment, StateFolder


class Succession:
    def __init__(self, roster: Roster, master: CloudInstance, state: StateFolder) -> None:
        """`roster` keeps masters."""
        self.roster = roster
        self.seat = Seat(0)
        self._master, self._state = master, state

    @property
    def has_begun(self) -> bool:
        """The tracker has it on disk, so a process that restarts goes on with it."""
        record = self.roster.tracker.records.get(self._master.id)
        return bool(record and record.doomed_at)

    @property
    def is_wanting(self) -> bool:
        return self.has_begun and not self.seat.machine

    @property
    def text(self) -> str:
        if not self.has_begun:
            return ""
        if self.seat.machine:
            return f"its successor is {self.seat.machine.id}"
        return f"it has no successor: {stage_of(self.seat)}"

    def take_a_turn(self, spec: ClusterSpec, ledger: Ledger, busy: Collection[str]) -> None:
        """Whatever has failed is tried again at once: there is no later."""
        roster, tracker = self.roster, self.roster.tracker
        roster.check()
        roster.review(spec)
        roster.terminate_dismissed()
        roster.try_again()
        generation = election.next_generation(ledger.generation, tracker.machines())
        roster.grow(spec, ledger, MasterStart(generation, self._master.id, self._deployment()))
        (self.seat,) = roster.seats()
        quotas = self.seat.trouble.quotas if self.seat.trouble else ()
        if worker := health.to_make_room(
            tracker.records.values(), spec, quotas, busy, roster.cloud.quota_of
        ):
            worker.leaving_since, worker.made_room = time.time(), True
            tracker.save()

    def _deployment(self) -> Deployment:
        deployment = self._state.read()
        assert deployment
        return deployment
