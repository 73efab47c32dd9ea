"""Keep an instance for each wanted node: start, secure, replace and dismiss.

`fab` keeps the master with one, and the master keeps the workers with another.
"""

from __future__ import annotations

import collections
import logging
import math
import threading
import time
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.fleet import health
from clustertool.providers.cloud.fleet.capacity import NodeProblem, request_instances
from clustertool.providers.cloud.fleet.first_login import FirstLogin, tail
from clustertool.providers.cloud.fleet.health import Record, Verdict
from clustertool.providers.cloud.fleet.instances import InstanceTracker
from clustertool.providers.cloud.instance import BY_API, CloudInstance
from clustertool.providers.cloud.keys import Keys, Route
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.providers.cloud.tags import MasterStart
from clustertool.ssh.pool import Pool

MAX_FAULTS = 3
REST_S = 600.0  # for a node whose instances keep failing
FREEING_RETRY_S = 10.0
DRAIN_MARGIN_S = 120.0
LOGIN_S = 120.0  # for an instance whose time to boot ran out before we first looked
MOST_CONSOLES = 3  # in one review: when hundreds fail, they fail alike

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # only a supervisor keeps a log


class Seat(Struct, frozen=True):
    """A node that is wanted, or is on its way out."""

    rank: int
    machine: CloudInstance | None = None
    secured: bool = False
    checked: bool = False
    leaving: bool = False
    trouble: NodeProblem | None = None
    replaces: str = ""  # what became of its last instance


class Roster:
    def __init__(
        self,
        cloud: Cloud,
        tracker: InstanceTracker,
        role: str,
        keys: Keys,
        pool: Pool,
        route: Route,
    ) -> None:
        self.tracker = tracker
        self.changed = threading.Event()  # a first login has ended
        self.is_open = True  # else it starts nothing more, even in the middle of a round
        self.is_held = False  # the same, while the master's successor comes first
        self.ranks = tracker.ranks if role == "worker" else [0]  # the nodes that are wanted
        self.cloud, self._role, self._keys, self._pool, self._route = cloud, role, keys, pool, route
        self._logins: dict[str, FirstLogin] = {}
        self._faults = collections.Counter[int]()
        self._unfit = collections.Counter[int]()
        self._troubles: dict[int, NodeProblem] = {}
        self._out_of_reach: dict[str, NodeProblem] = {}
        self._met: set[str] = set()
        self._fates: dict[int, str] = {}

    def want(self, ranks: list[int]) -> None:
        """The user has asked, so whatever was given up on is tried again."""
        self.ranks[:] = ranks
        self.tracker.save()
        self.try_again()
        self._fates.clear()

    def try_again(self) -> None:
        self._faults.clear()
        self._unfit.clear()
        self._troubles.clear()

    def doom(self, ids: Collection[str]) -> None:
        """These have had a spot notice."""
        for record in self._records():
            machine = record.machine
            if machine.id in ids and record.serves and not record.doomed_at:
                record.doomed_at = time.time()
                self._note_end(machine, "is being reclaimed", False, record.doomed_at)
                self.tracker.save()

    def dismiss_unfit(self, key: str, why: str, proven_types: Collection[str]) -> None:
        """That instance could not be set up, and would bill for nothing."""
        record, now = self.tracker.records.get(key), time.time()
        if record and record.serves and not record.doomed_at:
            machine, record.dismissed = record.machine, True
            self._unfit[machine.rank] += 1
            may_retry = health.may_replace_unfit(machine, proven_types, self._unfit[machine.rank])
            text = f"{key} was terminated, because {why}"
            text += "" if "fab launch" in why else "\nTo start another: fab launch"
            self._troubles[machine.rank] = NodeProblem(
                text, True, now + REST_S if may_retry else None
            )
            self._note_end(machine, "could not be set up", False, now)

    def observe(self) -> None:
        self.tracker.refresh()
        self.check()

    def check(self) -> None:
        self.tracker.refresh_checks(self._records())

    def review(self, spec: ClusterSpec, busy: Collection[str] = ()) -> None:
        """Act on what was observed, short of starting or terminating anything."""
        now, holders, consoles = time.time(), health.holders(self._records()), 0
        for record in self._records():
            machine, login = record.machine, self._logins.get(record.machine.id)
            record.secured |= bool(login and login.is_through)
            if machine.id not in self._met:
                self._met.add(machine.id)
                until = now + min(LOGIN_S, spec.boot_s)
                record.spared_until = until if until > machine.launched + spec.boot_s else 0
            if machine.is_ending:
                self._mourn(record, now)
            elif login and login.failure and not record.dismissed:
                self._dismiss(record, Verdict(login.failure, is_fault=True, is_final=True), now)
            elif not record.dismissed and (
                verdict := health.judge(
                    record, holders.get(machine.rank), spec, self.ranks, busy, now
                )
            ):
                if verdict.is_final:
                    consoles += 1
                    verdict = self._with_evidence(verdict, machine, consoles <= MOST_CONSOLES)
                self._dismiss(record, verdict, now)
            self._follow_login(record)
        self.tracker.save()

    def terminate_dismissed(self, busy: Collection[str] = (), grace_s: float = 0) -> None:
        for record in self._records():
            if record.leaving_since is not None:
                is_late = time.time() - record.leaving_since > 2 * grace_s + DRAIN_MARGIN_S
                record.dismissed |= is_late or record.machine.name not in busy
        self.tracker.save()
        going = (r.machine for r in self._records() if r.dismissed and not r.machine.is_ending)
        self.tracker.terminate([machine.id for machine in going])

    def grow(self, spec: ClusterSpec, ledger: Ledger, term: MasterStart | None = None) -> None:
        now = time.time()
        resting = {
            rank for rank, trouble in self._troubles.items() if (trouble.retry_at or math.inf) > now
        }

        def missing() -> list[int]:
            held = health.holders(self._records()).keys() | resting
            may_start = self.is_open and not self.is_held
            return [rank for rank in self.ranks if rank not in held and may_start]

        asked = missing()
        if not asked:
            return
        self.tracker.launcher.settle()
        spot = self.cloud.spot_prices({k.name for k in spec.master.types + spec.workers.types})
        shunned = health.shunned_pools(self.tracker.records.values(), now)
        trouble = None
        if missing():
            launcher, machines = self.tracker.launcher, self.tracker.machines
            trouble = request_instances(
                self.cloud,
                launcher,
                spec,
                self._keys,
                ledger,
                spot,
                missing,
                machines,
                shunned,
                term,
            )
        if trouble and trouble.quotas and health.is_quota_freeing(self.tracker.records.values()):
            trouble = replace(trouble, needs_user=False, retry_at=time.time() + FREEING_RETRY_S)
        for rank in asked:
            self._troubles.pop(rank, None)
        if trouble:
            self._troubles |= dict.fromkeys(missing(), trouble)

    def seats(self) -> list[Seat]:
        holders = health.holders(self._records())
        seats = []
        for rank in sorted({*self.ranks, *holders}):
            fate = self._fates.get(rank, "")
            if record := holders.get(rank):
                leaving = record.leaving_since is not None
                trouble = None if record.secured else self._out_of_reach.get(record.machine.id)
                seat = Seat(
                    rank, record.machine, record.secured, record.checked, leaving, trouble, fate
                )
            else:
                seat = Seat(rank, trouble=self._troubles.get(rank), replaces=fate)
            seats.append(seat)
        return seats

    def close(self) -> None:
        for login in self._logins.values():
            login.called_off.set()

    def _records(self) -> list[Record]:
        return [r for r in self.tracker.records.values() if r.machine.role == self._role]

    def _follow_login(self, record: Record) -> None:
        machine = record.machine
        login = self._logins.get(machine.id)
        address = machine.private if self._route.is_private else machine.public
        if not record.serves or record.secured or record.doomed_at:
            if login:
                self._logins.pop(machine.id).called_off.set()
        elif not login and address and machine.state == "running":
            self._logins[machine.id] = FirstLogin(
                self.cloud, self._pool, self._keys, self._route, machine, self.changed.set
            )

    def _with_evidence(self, verdict: Verdict, machine: CloudInstance, console: bool) -> Verdict:
        login = self._logins.get(machine.id)
        obstacle = login.obstacle if login else f"it is still {machine.state}"
        why = f"it {verdict.why}: {obstacle.rstrip('.')}"
        if self._may_be_in_use(self.tracker.records[machine.id]):
            return Verdict(f"it cannot be logged in to: {obstacle}", is_final=True)
        if console:
            said = tail(self.cloud.console(machine.id), self.cloud.terms)
            why += f". The end of its console:\n{said}"
        return Verdict(why, is_fault=True, is_final=True)

    def _may_be_in_use(self, record: Record) -> bool:
        """The fault may lie in this machine's network, while that master runs sweeps."""
        return record.adopted and not record.machine.rank

    def _dismiss(self, record: Record, verdict: Verdict, now: float) -> None:
        if verdict.is_final and self._may_be_in_use(record):
            text = f"{record.machine.id} is left running, and bills, but {verdict.why}"
            self._out_of_reach[record.machine.id] = NodeProblem(text, needs_user=True)
            return
        if verdict.drain:
            record.leaving_since = record.leaving_since or now
            return
        record.dismissed = True
        if record.machine.succeeds:  # it was not ours to boot, or there is no time to give up
            verdict = replace(verdict, is_final=False)
        if verdict.is_final:
            # Where others have booted, it may have been that one machine. No one may be watching.
            retry_at = now + REST_S if any(r.secured for r in self._records()) else None
            self._troubles[record.machine.rank] = NodeProblem(verdict.why, True, retry_at)
        self._note_end(record.machine, verdict.why, verdict.is_fault and not verdict.is_final, now)

    def _mourn(self, record: Record, now: float) -> None:
        """It has ended, and not because we said so."""
        machine = record.machine
        # One that ended before we ever saw it alive is some earlier run's.
        if not (record.mourned or record.dismissed) and machine.id in self.tracker.seen_alive:
            record.lost_at = (machine.ended or now) if machine.was_ended_by_cloud else None
            why = "was reclaimed" if machine.is_reclaimed else f"ended ({machine.reason})"
            why += self.cloud.explain_end(machine)
            is_fault = not (record.doomed_at or (record.secured and record.checked))
            self._note_end(machine, why, is_fault, now)
            is_succeeded = any(m.succeeds == machine.id for m in self.tracker.machines())
            if not machine.rank and machine.reason == BY_API and not is_succeeded:
                self._troubles[0] = NodeProblem("someone else terminated it", needs_user=True)
        record.mourned = True

    def _note_end(self, machine: CloudInstance, why: str, is_fault: bool, now: float) -> None:
        log.warning("%s: %s %s", machine.name, machine.id, why)
        rank = machine.rank
        self._fates[rank] = f"{machine.id} {why}"
        self._faults[rank] = self._faults[rank] + 1 if is_fault else 0
        if self._faults[rank] >= MAX_FAULTS:
            text = f"{self._faults.pop(rank)} instances in a row failed; the last one {why}"
            self._troubles[rank] = NodeProblem(text, not machine.was_ended_by_cloud, now + REST_S)
