"""On the master: keep the instances, and tell the supervisor's loop which nodes there are."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError
from clustertool.model.node import Node, name_of
from clustertool.providers.cloud.fleet import health, offers
from clustertool.providers.cloud.fleet.membership import roll_of
from clustertool.providers.cloud.fleet.reconciler import LOGIN_S, Roster, Seat
from clustertool.providers.cloud.instance import CloudInstance, node_of
from clustertool.providers.cloud.keys import INSIDE, Keys
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.failover.successor import Succession
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.protocol import Membership, Workload
from clustertool.util.waiting import rounds

BUSY_POLL_S = 2.0
QUIET_POLL_S = 15.0


class Steward:
    def __init__(
        self,
        roster: Roster,
        succession: Succession,
        keys: Keys,
        master: CloudInstance,
        spec: ClusterSpec,
        deployment: Deployment,
        post: Callable[[Membership], Workload],
    ) -> None:
        """`post` returns once the loop has taken the roll."""
        self.spec = spec
        self.seats: list[Seat] = []
        self.nodes: list[Node] = []
        self.problem = ""
        self._roster, self._keys, self._master = roster, keys, master
        self._succession = succession
        self._config, self._post = deployment.config, post
        self._turn = threading.RLock()
        self._workload = Workload()
        self._noticed: Collection[str] = ()
        # Until the loop has said otherwise, any of them may be running trials.
        self._at_work = {n.instance.id for n in deployment.nodes + deployment.former if n.instance}

    def meet_the_workers(self) -> None:
        """Before the first roll after a restore: one left out may run trials that no one knows."""
        if self._master.id in self._at_work:  # that roll came before this process
            return
        for _ in rounds(min(LOGIN_S, self._config.timeouts.node_lost_s), longest_pause_s=2):
            with contextlib.suppress(ClusterToolError):
                self._roster.observe()
            self._roster.review(self.spec, [name_of(seat.rank) for seat in self._held()])
            if all(seat.secured for seat in self._held()):
                return

    def hear_of(self, doomed: Collection[str]) -> None:
        """From another thread: a notice does not wait for the next turn, or for this one's end."""
        if doomed != self._noticed:
            self._noticed = doomed
            self._roster.is_held |= self._master.id in doomed and not self._succession.has_begun
            self._roster.changed.set()

    def aim_at(self, config: ClusterConfig, spec: ClusterSpec | None) -> None:
        with self._turn:
            self._config = config
            if spec:
                self.spec = spec
                self._roster.is_open = self._succession.roster.is_open = True
                self._roster.tracker.launcher.expect_new_rights()
                present = [s.rank for s in self._roster.seats() if s.machine and not s.leaving]
                working = self.publish().busy
                busy = [rank for rank in present if name_of(rank) in working]
                before = self._roster.ranks
                self._roster.want(offers.wanted_ranks(spec.count, present, busy, before))
                self._roster.review(spec, working)
            self.publish()
        self._roster.changed.set()

    def stop_growing(self) -> None:
        self._roster.is_open = self._succession.roster.is_open = False

    def close(self) -> None:
        """Once this returns, no request for instances is under way, and none will be."""
        self.stop_growing()
        with self._turn:
            self._roster.tracker.launcher.settle()

    def dismiss_all(self) -> bool:
        """True once EC2 confirms that no instance is left but the master."""
        with self._turn:
            tracker = self._roster.tracker
            self._roster.want([])

            def left() -> list[str]:
                return [
                    m.id for m in tracker.machines() if m.id != self._master.id and not m.is_ending
                ]

            try:
                tracker.terminate(left())
            finally:
                tracker.refresh()
            return not left()

    def take_a_turn(self, ledger: Callable[[], Ledger]) -> None:
        roster, succession = self._roster, self._succession
        roster.changed.clear()
        try:
            with self._turn:
                self.publish()
                roster.observe()
                if succession.has_begun:
                    succession.take_a_turn(self.spec, ledger(), self._workload.busy)
                roster.is_held = succession.is_wanting
                roster.review(self.spec, self._workload.busy)
                self._dismiss_unfit()
                workload = self.publish()
                roster.terminate_dismissed(workload.busy, workload.grace_s)
                if workload.staged:
                    roster.grow(self.spec, ledger())
                self.problem = ""
        except ClusterToolError as error:
            self.problem = str(error)
            raise
        finally:
            self.publish()
        is_quiet = self._workload.all_ready and all(
            seat.trouble or (seat.secured and seat.checked and not seat.leaving)
            for seat in self.seats
        )
        is_quiet &= not (self._workload.doomed or succession.has_begun)
        roster.changed.wait(QUIET_POLL_S if is_quiet else BUSY_POLL_S)
        time.sleep(0.2)  # first logins end in crowds

    def publish(self) -> Workload:
        with self._turn:
            roster = self._roster
            seats, records = roster.seats(), roster.tracker.records.values()
            roll = roll_of(self._master, seats, records, roster.ranks, self._at_work, self._node)
            self._workload = workload = self._post(roll)
            self.seats, self.nodes = seats, roll.nodes + roll.leaving
            working = (node.instance for node in self.nodes if node.name in workload.busy)
            self._at_work = {instance.id for instance in working if instance}
            # From the same answer, so that no trial can have started there since.
            roster.doom(workload.doomed)
            self._succession.roster.doom(workload.doomed)
            return workload

    def reason_to_stop(self) -> str:
        """A master that lacks its GPUs is worth its price only while it has workers to keep."""
        failure = self._workload.set_up_failures.get(self._master.id)
        is_alone = all(s.trouble and not s.trouble.retry_at for s in self.seats)
        is_alone &= len(self.seats) >= self.spec.count
        has_setup = bool(self._config.setup or self._config.master.setup)
        if not (failure and failure.lacks_gpus and is_alone and not self._workload.busy):
            return ""
        is_due = health.is_given_up(failure, has_setup, time.time())
        return f"its master could take no trials: {failure.why}" if is_due else ""

    def _dismiss_unfit(self) -> None:
        workload, has_setup = self._workload, bool(self._config.setup or self._config.workers.setup)
        for key, failure in workload.set_up_failures.items():
            is_spared = key == self._master.id or key in self._at_work
            if not is_spared and health.is_given_up(failure, has_setup, time.time()):
                self._roster.dismiss_unfit(key, failure.why, workload.proven_types)

    def _held(self) -> list[Seat]:
        return [seat for seat in self._roster.seats() if seat.machine]

    def _node(self, machine: CloudInstance) -> Node:
        return node_of(machine, self._keys.target(machine, INSIDE), self._config, self.spec)
