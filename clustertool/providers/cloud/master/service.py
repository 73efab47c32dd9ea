"""The supervisor's process on an `aws` master. systemd starts it, and starts it again.

The loop is the one that runs everywhere. Around it, a steward keeps the instances and a warden
keeps the limits.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.model.sweeps import StopReason
from clustertool.nodes.exec import ExecRequest
from clustertool.nodes.group import NodeGroup
from clustertool.providers import open_bucket
from clustertool.providers.aws.cloud import Aws
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.fleet.instances import InstanceTracker
from clustertool.providers.cloud.fleet.reconciler import Roster
from clustertool.providers.cloud.fleet.workers import Steward
from clustertool.providers.cloud.keys import INSIDE, Keys
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.backup import pending
from clustertool.providers.cloud.master.backup.archive import Backup, is_damaged
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.monitor import PRICES_EVERY_S, Warden, repeat
from clustertool.providers.cloud.master.failover.standby import Door
from clustertool.providers.cloud.master.failover.successor import Succession
from clustertool.providers.cloud.master.failover.takeover import step_down
from clustertool.providers.cloud.master.settings import Orders
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h
from clustertool.supervisor.hosting.service import answer_query
from clustertool.supervisor.loop import Supervisor
from clustertool.supervisor.server import listen, set_up_process
from clustertool.util.deadline import attempt
from clustertool.util.waiting import rounds

BACKUP_S = 30.0
BRIEF_BACKUP_S = 3.0
STEP_S = 20.0  # of a shutdown, for each that may hang
PROBATION_S = 30.0
LAST_STEPS_S = 180.0
NOTICES_S = 0.25
METERS_S = 0.5
STORAGE_S = 20.0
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
DAMAGED = "the store is damaged. It is set aside, and restored from the backup and trials' records"

log = logging.getLogger(__name__)


class Master:
    """Its constructor does all that can fail before any thread starts."""

    def __init__(
        self, cloud_type: type[Cloud], state: StateFolder, orders: Orders, is_restart: bool
    ) -> None:
        self._state, self._orders, self._machine = state, orders, orders.master
        spec = orders.spec
        self._cloud = cloud = cloud_type(spec.region)
        self._secret_store = cloud.secret_store(spec.identity)
        key, ledger = self._secret_store.essentials()
        self._secrets = self._secret_store.secrets()
        keys = Keys(state.path / "keys", key)
        self._tracker = tracker = InstanceTracker(cloud, spec.identity, state.path)
        tracker.remember([orders.master])
        tracker.refresh()
        deployment = state.read()
        assert deployment
        self._deployment, timeouts = deployment, deployment.config.timeouts
        self._pool = Pool(Keyring(), timeouts.connect_s, timeouts.silence_s)
        workers, masters = (
            Roster(cloud, tracker, role, keys, self._pool, INSIDE) for role in ("worker", "master")
        )
        self._succession = Succession(masters, orders.master, state)
        self._steward = Steward(
            workers, self._succession, keys, orders.master, spec, deployment, self._post
        )
        # A shutdown that it or its predecessor began is finished. `launch` starts afresh.
        goes_on = orders.master.succeeds or ledger.generation == orders.master.generation
        self._closing = ledger.stopped if goes_on else ""
        self._warden = Warden(cloud, self._secret_store, tracker, self._pool, ledger)
        self._warden.change(
            supervised=True,
            is_visit=False,
            unmetered={},
            limits=spec.limits,
            stopped=self._closing,
            generation=orders.master.generation,
            succession=self._succession.text,
        )
        self._warden.record()  # before any agent hears of this generation
        self._backup = Backup(state, deployment, keys.signing_key, self._start_anew)
        self._pending = dict.fromkeys(ledger.pending, time.monotonic())  # with when each came
        self._noting = threading.Lock()
        self._is_restart = is_restart
        self._is_retired = False
        self._asked_at = self._worked_at = time.monotonic()
        self._deciding = threading.Lock()  # between new work and the decision to stop

    def run(self, started: threading.Event) -> None:
        self._loop = Supervisor(
            self._state,
            open_bucket,
            generation=self._machine.generation,
            is_restored=self._orders.is_restored,
        )
        threading.Thread(target=self._start_threads, args=(started,), daemon=True).start()
        self._loop.run(should_end=lambda: False)

    def answer(self, request: q.MasterRequest) -> r.Reply:
        self._asked_at = time.monotonic()
        match request:
            case h.GetRows():
                return self._rows(request)
            case h.GetDeployment():
                return answer_query(self._state, request)
            case q.GetSurvey():
                return r.Reply(self._survey(request.is_use))
            case q.Close():
                return r.Reply(self._close())
            case q.Deploy() | r.Submit() | r.Resume():
                return self._take_work(request)
            case r.GetProgress() if self._is_retired:
                reply = self._ask(request)
                if not (reply.error or reply.value.paused):  # the successor may get further
                    reply.value.stuck = False
                return reply
            case r.Cancel() | r.Kill() | r.ReadAgain():
                reply = self._ask(request)
                # A kill goes on regardless: it is asked before anything is signalled.
                if reply.error or self._make_last(request) or isinstance(request, r.Kill):
                    return reply
                return r.Reply(error=WOULD_BE_UNDONE.format(self._cloud.terms.secrets))
            case _:
                return self._ask(request)

    def dispatch(self, request: ExecRequest, client: socket.socket) -> None:
        if not (self._is_retired or self._closing):  # or the output would end with this master
            self._loop.dispatch(request, client)

    def _start_threads(self, started: threading.Event) -> None:
        steward, warden = self._steward, self._warden
        if self._closing:
            steward.stop_growing()
        elif self._orders.is_restored:
            steward.meet_the_workers()
        self._heed_notices()
        steward.publish()
        started.set()
        repeat(self._heed_notices, NOTICES_S)
        repeat(lambda: steward.take_a_turn(self._ledger), 0)
        repeat(lambda: warden.look_for_use(self._group, steward.nodes, self._active_at()))
        repeat(warden.refresh_prices, PRICES_EVERY_S)
        repeat(lambda: warden.meter_traffic(steward.nodes, steward.spec), METERS_S)
        repeat(lambda: warden.measure_storage(steward.spec, self._shared()), STORAGE_S)
        repeat(warden.record)
        repeat(self._back_up)
        repeat(self._keep_limits)
        if self._is_restart:  # one that crashes at every start must not keep the nodes alive
            time.sleep(min(PROBATION_S, warden.ledger.limits.orphan_after_s / 8))
        repeat(lambda: warden.renew_deadlines(steward.nodes))

    def _rows(self, request: h.GetRows) -> r.Reply:
        if self._state.store.exists():
            reply = answer_query(self._state, request)
            if not (reply.error and is_damaged(self._state.store)):
                return reply
        self._start_anew()

    def _start_anew(self) -> NoReturn:
        """systemd starts the next process. Running trials go on, and it adopts them."""
        with self._noting:
            log.warning(DAMAGED)
            step_down(self._state, self._orders)
            os._exit(1)

    def _back_up(self) -> None:
        self._backup.write_if_due()
        if self._backup.current_at:
            self._note_pending()

    def _make_last(self, command: pending.Command) -> bool:
        """Or the next master would undo it. SSM can keep it while the storage does not answer."""
        if self._backup.write_within(BRIEF_BACKUP_S):
            return True
        return self._note_pending(command) and not attempt(STEP_S, self._warden.record)[1]

    def _note_pending(self, *commands: pending.Command) -> bool:
        """False if there is no room for them. Those that the backup has by now are dropped."""
        with self._noting:
            current_at, now = self._backup.current_at, time.monotonic()
            kept = {text: at for text, at in self._pending.items() if at > current_at}
            wanted = kept | dict.fromkeys(map(pending.encode, commands), now)
            has_room = sum(map(len, wanted)) <= pending.MAX_CHARACTERS
            self._pending = wanted if has_room else kept
            is_signed = self._warden.ledger.is_backup_signed or bool(current_at)
            self._warden.change(pending=tuple(self._pending), is_backup_signed=is_signed)
        return has_room

    def _heed_notices(self) -> None:
        doomed = self._loop.workload.doomed
        if not self._is_retired and (self._machine.id in doomed or self._succession.has_begun):
            self._is_retired = not self._ask(r.Retire()).error
            self._backup.is_urgent = True
        self._steward.hear_of(doomed)
        if (text := self._succession.text) != self._warden.ledger.succession:
            self._warden.change(succession=text)

    def _ledger(self) -> spend.Ledger:
        """For a request for instances. SSM is to know beforehand that one may be a master."""
        if self._succession.is_wanting:
            self._warden.change(succession=self._succession.text)
            with contextlib.suppress(ClusterToolError):
                self._warden.record()
        return self._warden.ledger

    def _active_at(self) -> float:
        """Booting is set-up too. Waiting for capacity, with no trial queued, is not."""
        if any(seat.machine and not seat.secured for seat in self._steward.seats):
            self._warden.used_at = time.monotonic()
        return self._loop.workload.active_at

    def _shared(self) -> str | None:
        return self._deployment.config.shared

    def _group(self) -> NodeGroup:
        """From memory: a damaged disk must not hide that the cluster is idle."""
        return NodeGroup(self._pool, self._deployment)

    def _ask(self, request: r.Request) -> r.Reply:
        return self._loop.handle(r.Envelope(r.PROTOCOL, request, secrets=self._secrets))

    def _post(self, roll: r.Membership) -> r.Workload:
        self._ask(roll)
        return self._loop.workload

    def _survey(self, is_use: bool) -> q.Survey:
        if is_use:
            self._warden.used_at = time.monotonic()
        steward = self._steward
        seats, nodes = steward.seats, self._ask(r.GetNodes())
        staged = self._loop.workload.staged
        troubles = nodes.error or steward.problem, self._closing, self._succession.text
        return q.Survey(steward.spec, seats, nodes.value or [], staged, *troubles)

    def _take_work(self, request: q.Deploy | r.Submit | r.Resume) -> r.Reply:
        with self._deciding:
            spec = request.spec if isinstance(request, q.Deploy) else None
            if self._closing and not (spec and self._closing == q.BY_USER):
                return r.Reply(error=q.closing_text(self._closing))
            self._closing = ""
            self._worked_at = self._warden.used_at = time.monotonic()
            if spec:
                self._warden.change(limits=spec.limits)
        if isinstance(request, q.Deploy):
            self._secrets = self._secret_store.secrets()
            if spec:
                replace(self._orders, spec=spec).write(self._state)
            self._ask(r.Configure(request.deployment, keeps_agents=not spec))
            self._deployment = request.deployment
            self._steward.aim_at(request.deployment.config, spec)
            self._warden.record()
            is_saved = self._backup.write_within(BACKUP_S if spec else BRIEF_BACKUP_S)
            return r.Reply(error=NOT_LASTING if spec and not is_saved else "")
        self._warden.change(has_sweeps=True)
        reply = self._ask(request)
        if reply.error:
            return reply
        if not self._backup.write_within(BACKUP_S):
            return r.Reply(error=NOT_BACKED_UP)
        if self._warden.ledger.pending:  # or the next master would cancel this work too
            self._note_pending()
            self._warden.record()
        return reply

    def _close(self) -> q.Closed:
        with self._deciding:
            self._closing = self._closing or q.BY_USER
        attempt(STEP_S, self._steward.close)  # `fab shutdown` lists the instances anyway
        problem = self._stop_the_trials()
        is_quiet = not (problem or self._loop.workload.busy)
        if is_quiet:
            self._backup.write_within(BACKUP_S, tables=True)
        return q.Closed(self._tracker.machines(), is_quiet, problem)

    def _stop_the_trials(self) -> str:
        """Returns why the loop cannot."""
        reply, cause = attempt(
            STEP_S, lambda: self._ask(r.Cancel(None, reason=StopReason.SHUTDOWN))
        )
        if reply and reply.code == r.CannotWriteError.code:
            return str(reply.value)
        return reply.error.rstrip(".") if reply else cause

    def _keep_limits(self) -> None:
        with self._deciding:
            workload, now = self._loop.workload, time.monotonic()
            self._worked_at = self._worked_at if workload.is_done else now
            reason = self._warden.ledger.stopped or self._warden.reason_to_stop(workload)
            reason = reason or self._steward.reason_to_stop()
            if workload.is_done and not (reason or self._closing):
                reason = spend.reason_when_done(now - self._worked_at, now - self._asked_at)
            self._closing = reason or self._closing
        if reason:
            self._shut_down(reason)

    def _shut_down(self, reason: str) -> None:
        log.warning("shutting down, because %s", reason)
        warden, grace_s = self._warden, self._loop.workload.grace_s
        left_s = spend.last_moment(warden.ledger) - time.time()
        # A save that is under way gets one grace period before the signal.
        patience_s = min(2 * grace_s + spend.STOP_MARGIN_S, 2 * left_s / 3)
        # From here on, the nodes' own deadlines end the bill whatever fails below.
        warden.cut_off = min(warden.cut_off, time.time() + patience_s + LAST_STEPS_S)
        warden.change(stopped=reason)
        self._steward.stop_growing()
        problem = self._stop_the_trials()
        give_up = time.monotonic() + patience_s
        while not problem and self._loop.workload.busy and time.monotonic() < give_up:
            time.sleep(0.2)
        is_saved = self._backup.write_within(min(BACKUP_S, max(1, left_s / 6)), tables=True)
        attempt(STEP_S, self._steward.close)
        self._end_the_others()
        # Its disk has the only current store, and by now it bills alone. If that disk is what
        # has failed, waiting saves nothing: the trials' own records have the rest.
        last_try = min(warden.cut_off, spend.last_moment(warden.ledger)) - 2 * BACKUP_S
        while not (is_saved or self._backup.is_own_disk_at_fault) and time.time() < last_try:
            time.sleep(1)
            is_saved = self._backup.write_within(BACKUP_S, tables=True)
        warden.change(deadline=time.time(), stopped=reason + spend.UNSAVED * (not is_saved))
        attempt(STEP_S, warden.record)
        try:
            self._tracker.terminate([self._machine.id])
        finally:
            warden.cut_off = time.time()

    def _end_the_others(self) -> None:
        """Through the steward, or else with no disk and no lock."""
        tracker = InstanceTracker(self._cloud, self._orders.spec.identity, None)
        is_steward_fit = True
        for _ in rounds(LAST_STEPS_S / 2):
            if is_steward_fit:
                is_alone, cause = attempt(STEP_S, self._steward.dismiss_all)
                if is_alone:
                    return
                is_steward_fit = not cause
                continue
            tracker.expect(self._tracker.machines())
            with contextlib.suppress(ClusterToolError):
                tracker.refresh()
            others = [m for m in tracker.machines() if m.id != self._machine.id and not m.is_ending]
            if not others:
                return
            with contextlib.suppress(ClusterToolError):
                tracker.terminate([machine.id for machine in others])


def main(state: StateFolder, cloud_type: type[Cloud]) -> None:
    set_up_process()
    try:
        if (orders := Orders.read(state)) and is_damaged(state.store):
            log.warning(DAMAGED)
            step_down(state, orders)
        door = Door(state, cloud_type, functools.partial(Master, cloud_type, state))
        door.resume()
    except ClusterToolError as error:
        sys.exit(str(error))
    listen(state.socket, r.Envelope[q.Request], door.answer, door.dispatch)
    door.run()


if __name__ == "__main__":
    main(StateFolder(Path(sys.argv[1])), Aws)
