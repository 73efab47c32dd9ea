"""The supervisor's one deciding thread: observe, decide, record, act."""

from __future__ import annotations

import collections
import contextlib
import logging
import queue
import socket
import sqlite3
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future

import msgspec
from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.model.readiness import Readiness
from clustertool.model.space import Setting
from clustertool.model.sweep_versions import place_in_family
from clustertool.model.sweeps import SearchProgress, SweepRecord
from clustertool.nodes.exec import ExecRequest
from clustertool.nodes.protocol import Caller, Points
from clustertool.nodes.ship.data_versions import Source
from clustertool.scheduler import events as e
from clustertool.scheduler.search_updates import drawn_for
from clustertool.scheduler.step import step
from clustertool.scheduler.wait_reasons import WaitStatus, wait_status
from clustertool.ssh.logins import Credentials, Keyring
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.records import Store
from clustertool.supervisor import protocol as r
from clustertool.supervisor import status
from clustertool.supervisor.exec import dispatch
from clustertool.supervisor.executors.agent import AgentExecutor
from clustertool.supervisor.executors.slurm import SlurmExecutor
from clustertool.supervisor.fence import Fence
from clustertool.supervisor.membership import events_of, reclaims_of
from clustertool.supervisor.node_session import NodeSession, Observation, longest_retry_s
from clustertool.supervisor.notify.events import WHEN_DONE, EventFinder, shutdown_events
from clustertool.supervisor.notify.message import message_for_test
from clustertool.supervisor.notify.notifier import Notifier
from clustertool.supervisor.notify.send import send_to_each
from clustertool.supervisor.search_worker import SearchWorker, SearchWorkers

TICK_S = 0.5
KNOWN_CALLERS = 32
BATCH = 500  # messages that share one commit
RECOVER_S = 5.0
ROOM_BYTES = 1 << 20
CLOSE_AGAIN_S = 300.0
RECONNECT_S = 5.0  # from a node's return to its agent's greeting
LONGEST_STEP_S = 5.0
LOOK_FOR_TROUBLE_S = 2.0

log = logging.getLogger(__name__)

_Message = (
    tuple[NodeSession, Observation]
    | tuple[SearchWorker, e.SearchUpdated]
    | tuple[r.Envelope[r.Request], Future[r.Reply]]
)


class Supervisor:
    def __init__(
        self,
        state: StateFolder,
        open_bucket: Callable[[str], Source],
        generation: int = 0,
        is_restored: bool = False,
        on_done: Callable[[Credentials, str], None] | None = None,
        pool: Pool | None = None,
    ) -> None:
        """`is_restored`: the store is a copy, which may be behind what the nodes have done."""
        self._state, self._open_bucket = state, open_bucket
        self._generation, self._is_restored, self._on_done = generation, is_restored, on_done
        self._is_retired, self._fence = False, Fence()
        self._trouble = ""
        self._due: dict[str, float] = {}
        self._inbox: queue.SimpleQueue[_Message | None] = queue.SimpleQueue()  # None only wakes it
        self._store = Store(state.store)
        self._clock = _Clock()
        self._load()
        self._deployment = self._read_deployment()
        timeouts = self._deployment.config.timeouts
        self._pool = pool or Pool(Keyring(), timeouts.connect_s, timeouts.silence_s)
        self._notifier = Notifier(
            self._store, state.store, self._pool.keyring.secrets, lambda: self._inbox.put(None)
        )
        # A script that waits for its sweep on one of the nodes must not block that node.
        self._callers = collections.deque[Caller](maxlen=KNOWN_CALLERS)
        # None until the first request: it brings the keys, and may forbid what would start.
        self._executor: AgentExecutor | None = None
        self._actions: list[e.Action] = []
        self._membership: r.Membership | None = None
        self.workload = r.Workload(active_at=time.monotonic())

    def handle(self, envelope: r.Envelope[r.Request]) -> r.Reply:
        """For other threads. The reply comes once what it changed is on disk."""
        if isinstance(test := envelope.request, r.SendTest):  # which the loop must not wait for
            message = message_for_test(self._deployment.config)
            return r.answer(test, send_to_each(test.addresses, message))
        reply: Future[r.Reply] = Future()
        self._inbox.put((envelope, reply))
        return reply.result()

    def dispatch(self, request: ExecRequest, client: socket.socket) -> None:
        """For other threads."""
        dispatch(request, self._executor.sessions if self._executor else {}, client)

    def run(self, should_end: Callable[[], bool]) -> None:
        while True:
            batch = self._next_batch()
            if self._is_time("end", TICK_S) and should_end():
                if self._executor:  # or its sessions would go on starting agents
                    self._executor.stop()
                return
            requests = [source.request for source, _ in batch if isinstance(source, r.Envelope)]
            try:
                if self._trouble and (requests or self._is_time("recover", RECOVER_S)):
                    self._recover()
                answers = [] if self._trouble else self._take_turn(batch)
            except (sqlite3.OperationalError, OSError) as error:
                self._fall_back(error)
                answers = [self._answer_in_trouble(request) for request in requests]
            replies = [future for _, future in batch if isinstance(future, Future)]
            for future, answer in zip(replies, answers, strict=True):
                future.set_result(answer)

    def _take_turn(self, batch: list[_Message]) -> list[r.Reply]:
        answers = []
        for source, content in batch:
            if isinstance(source, r.Envelope):
                answers.append(self._answer(source))
                is_work = isinstance(source.request, r.Configure | r.Submit | r.Resume)
                if is_work and not self._scheduler.is_done():
                    self._notifier.call_off_shutdown()
            elif isinstance(source, SearchWorker):
                assert isinstance(content, e.SearchUpdated)
                self._take_search_update(source, content)
            elif not isinstance(content, Future):
                self._observe(source, content)
        is_tick = self._is_time("tick", TICK_S)
        if is_tick:
            self._decide(e.Tick())
        self._record_for_notify()
        self._store.commit()
        self._notifier.send_what_is_due(is_tick)
        if self._membership and (answers or is_tick):
            self.workload = self._workload()
        actions, self._actions = self._actions, []
        for action in actions:
            assert self._executor  # nothing is decided about a node before it has connected
            self._executor.act(action)
        if self._executor:
            self._search_workers.begin(self._scheduler)
        may_close = is_tick and self._notifier.is_closing and not self._notifier.holds_up_shutdown
        if not self._scheduler.is_done():
            self._due.pop("close", None)
        elif may_close and self._on_done and self._is_time("close", CLOSE_AGAIN_S):
            asking = [
                s.record for s in self._scheduler.sweeps.values() if s.record.ending.shuts_down
            ]
            self._on_done(self._pool.keyring.credentials, asking[-1].output)
        return answers

    def _record_for_notify(self) -> None:
        if not self._executor:
            return
        if self._is_time("troubles", LOOK_FOR_TROUBLE_S):
            self._notifier.record(self._finder.lasting(self._clock.now(), time.time()))
        if self._on_done and self._scheduler.is_done():
            self._notifier.announce(shutdown_events(WHEN_DONE, time.time()))
        self._notifier.take_outcomes()

    def _is_time(self, purpose: str, every_s: float) -> bool:
        is_due = time.monotonic() >= self._due.get(purpose, 0)
        if is_due:
            self._due[purpose] = time.monotonic() + every_s
        return is_due

    def _load(self) -> None:
        self._scheduler = self._store.scheduler_state(self._clock.now())
        self._scheduler.is_reconciling, self._scheduler.is_retired = (
            self._is_restored,
            self._is_retired,
        )
        self._finder = EventFinder(self._scheduler)
        self._search_workers = SearchWorkers(
            self._state.store, lambda *update: self._inbox.put(update)
        )

    def _fall_back(self, error: Exception) -> None:
        """What could not be recorded is not acted on. The nodes will say it all again."""
        if not self._trouble:
            self._trouble = f"the supervisor cannot write in {self._state.path}: {error}"
            log.warning("%s", r.cannot_write_text(self._trouble))
        with contextlib.suppress(sqlite3.Error):
            self._store.roll_back()
        if self._executor:
            self._executor.stop()
        self._due["recover"] = time.monotonic() + RECOVER_S

    def _answer_in_trouble(self, request: r.Request) -> r.Reply:
        if isinstance(request, r.GetProgress):
            return r.answer(request, WaitStatus("", [r.cannot_write_text(self._trouble)], True))
        return r.refusal(r.CannotWriteError(self._trouble), self._trouble)

    def _recover(self) -> None:
        with tempfile.TemporaryFile(dir=self._state.path) as probe:
            probe.write(bytes(ROOM_BYTES))
        self._load()
        self._configure()
        self._trouble = ""

    def _next_batch(self) -> list[_Message]:
        batch: list[_Message | None] = []
        with contextlib.suppress(queue.Empty):
            batch.append(self._inbox.get(timeout=TICK_S))
            while len(batch) < BATCH:
                batch.append(self._inbox.get_nowait())
        return [message for message in batch if message]

    def _decide(self, event: e.Event) -> None:
        self._fence.observe(event, self._deployment)
        self._scheduler.is_retired = self._is_retired or self._fence.is_closed
        outcome = step(self._scheduler, event, self._clock.now())
        self._store.record(outcome.changes)
        if outcome.changes:
            self._notifier.record(self._finder.in_step(event, outcome.changes, time.time()))
        self._actions += outcome.actions

    def _observe(self, session: NodeSession, observation: Observation) -> None:
        if session.stopped.is_set():
            return  # its successor will get the same from the node
        if isinstance(observation, Points):
            self._store.add_points(observation.key, observation.rows, observation.offset)
            return
        if isinstance(observation, e.NodeConnected):
            self._store.mark_reached(observation.node)
        if (
            isinstance(observation, e.NodeDisconnected)
            and observation.problem != self._scheduler.nodes[observation.node].problem
        ):
            log.warning("%s: %s", observation.node, observation.problem)
        self._decide(observation)
        if isinstance(observation, e.NodeConnected):
            for ticket in observation.tickets.values():
                if ticket and ticket.setting:
                    self._keep_settings(ticket.sweep, {ticket.trial: ticket.setting})

    def _take_search_update(self, worker: SearchWorker, update: e.SearchUpdated) -> None:
        if not self._search_workers.accepts(worker, update):
            return
        if update.is_remeasured:
            self._search_workers.forget(update.sweep)
            self._decide(e.Remeasured(update.sweep))
        else:
            self._decide(update)
            self._keep_settings(update.sweep, update.drawn)

    def _keep_settings(self, name: str, drawn: dict[str, Setting]) -> None:
        """Of those trials that the scheduler took."""
        sweep = self._scheduler.sweeps.get(name)
        if taken := {trial: one for trial, one in drawn.items() if sweep and trial in sweep.trials}:
            self._store.add_settings(name, taken)

    def _answer(self, envelope: r.Envelope[r.Request]) -> r.Reply:
        before = msgspec.json.encode(self._pool.keyring.credentials)
        self._pool.keyring.refresh(envelope.credentials)
        self._pool.keyring.secrets.update(envelope.secrets)
        self._callers.extend(c for c in envelope.callers if c not in self._callers)
        request = envelope.request
        if fenced := self._fence.answer(request):
            return fenced
        if isinstance(request, r.Configure) and request.deployment:
            nodes, former = self._deployment.nodes, self._deployment.former
            self._state.write(replace(request.deployment, nodes=nodes, former=former))
        if isinstance(request, r.Membership):
            self._membership = request
            if self._is_restored and not (self._executor or self._deployment.nodes):
                # Whose machines these are is unknown. Their agents will say what they have.
                self._state.write(
                    replace(self._deployment, nodes=request.nodes, former=request.leaving)
                )
        if self._executor is None or isinstance(request, r.Configure):
            self._configure(isinstance(request, r.Configure) and request.keeps_agents)
        elif msgspec.json.encode(self._pool.keyring.credentials) != before:
            for session in self._executor.sessions.values():
                session.retry_now()
        sweep = getattr(request, "sweep", None)
        if sweep and sweep not in self._scheduler.sweeps:
            return r.refusal(ClusterToolError(f"The supervisor knows no sweep `{sweep}`."))
        match request:
            case r.Submit():
                return r.answer(request, self._submit(request))
            case r.GetProgress():
                sessions = self._executor.sessions if self._executor else {}
                doing = {name: status.slow_step(session.step) for name, session in sessions.items()}
                return r.answer(
                    request, wait_status(self._scheduler, request.sweep, self._clock.now(), doing)
                )
            case r.GetNodes():
                return r.answer(
                    request, [self._readiness(node.name) for node in self._deployment.nodes]
                )
            case r.Membership():
                self._take_membership(request)
            case r.Announce():
                self._notifier.announce(request.events)
                return r.answer(request, self._notifier.holds_up_shutdown)
            case r.Retire():
                self._is_retired = self._scheduler.is_retired = True
            case r.Cancel():
                self._decide(e.SweepCancelled(request.sweep, request.trials, request.reason))
            case r.Resume():
                self._search_workers.forget(request.sweep)
                self._decide(
                    e.SweepResumed(request.sweep, request.trials, request.code, request.afresh)
                )
            case r.ReadAgain():
                record = self._scheduler.sweeps[request.sweep].record
                self._store.read_again(record, request.metric, request.rows)
                self._search_workers.forget(request.sweep)
                self._decide(e.Remeasured(request.sweep))
            case r.Kill():
                self._decide(e.NodesKilled(request.nodes, request.signalled))
        return r.Reply()

    def _configure(self, keeps_agents: bool = False) -> None:
        before, deployment = self._deployment, self._read_deployment()
        self._deployment = deployment
        self._notifier.configure(deployment.config)
        kept: dict[str, NodeSession] = {}
        if self._executor:
            is_same = keeps_agents and before.config == deployment.config
            known = self._scheduler.nodes
            ready = [n for n in deployment.nodes if n.name in known and not known[n.name].problem]
            kept = self._executor.stop(but=ready if is_same else [])
        timeouts = deployment.config.timeouts
        self._pool.connect_s, self._pool.silence_s = timeouts.connect_s, timeouts.silence_s
        self._pool.reread_settings()
        # For the others, what still matters is decided again as each connects.
        self._actions = [action for action in self._actions if action.node in kept]
        names = [node.name for node in deployment.nodes]
        # A node that is back just in time must not be lost to the pause before our next try.
        margin_s = longest_retry_s(timeouts.node_lost_s) + RECONNECT_S
        queues_jobs = deployment.config.capabilities.queues_jobs
        self._decide(
            e.NodesConfigured(names, timeouts.node_lost_s + margin_s, list(kept), queues_jobs)
        )
        self._executor = (SlurmExecutor if queues_jobs else AgentExecutor)(
            deployment,
            self._pool,
            self._state,
            self._open_bucket,
            self._pool.keyring.secrets,
            self._callers,
            self._store,
            self._scheduler,
            lambda session, observation: self._inbox.put((session, observation)),
            self._generation,
            kept,
        )
        if self._membership:
            self._take_membership(self._membership)

    def _take_membership(self, membership: r.Membership) -> None:
        assert self._executor
        before = self._deployment
        self._notifier.record(reclaims_of(membership, before.nodes + before.former, time.time()))
        for event in events_of(membership, before.nodes + before.former, self._scheduler):
            self._decide(event)
        if (membership.nodes, membership.leaving) != (before.nodes, before.former):
            self._store.commit()  # first: a new machine must never be asked to adopt old attempts
            self._deployment = replace(before, nodes=membership.nodes, former=membership.leaving)
            self._state.write(self._deployment)
            self._executor.follow(self._deployment)
            self._actions = [a for a in self._actions if self._is_still_meant(a)]

    def _is_still_meant(self, action: e.Action) -> bool:
        if isinstance(action, e.OnNode):
            return self._scheduler.nodes[action.node].connected
        return isinstance(action, e.Forget) or action.attempt.key in self._scheduler.attempts

    def _workload(self) -> r.Workload:
        assert self._executor
        scheduler, deployment = self._scheduler, self._deployment
        is_active = status.is_active(scheduler, deployment, self._clock.now())
        active_at = time.monotonic() if is_active else self.workload.active_at
        workload = status.workload_of(
            scheduler, deployment, active_at, self._executor.staged.is_set()
        )
        if self._membership and self._membership.plans:
            workload = status.with_demand(workload, scheduler, self._clock.now())
        outcomes = self._executor.outcomes
        return replace(
            workload,
            set_up_failures=dict(outcomes.failures),
            proven_types=outcomes.proven_types(),
            messages_sent=self._notifier.messages_sent,
            has_last_messages=self._notifier.holds_up_shutdown,
        )

    def _submit(self, request: r.Submit) -> r.Submitted:
        known = [sweep.record for sweep in self._scheduler.sweeps.values()]
        name, kin = place_in_family(
            request.family, request.plan, request.code, known, request.replace
        )
        for older in kin if request.replace else ():
            self._decide(e.SweepCancelled(older.name))
        method, sweep = request.plan.method, self._scheduler.sweeps.get(name)
        settings = request.settings
        if method.distributions:
            settings = drawn_for(method, self._store.settings(name))
        undrawn = max(0, method.run_cap * len(method.bases) - len(settings))
        had = len(sweep.trials) + sweep.record.search.undrawn if sweep else 0
        record = SweepRecord(
            name=name,
            family=request.family,
            plan=request.plan,
            code=request.code,
            storage=self._deployment.storage,
            shared=self._deployment.config.shares_storage,
            submitted=time.time(),
            hosts=request.hosts,
            output=request.output,
            search=SearchProgress(undrawn),
        )
        self._search_workers.forget(name)
        self._store.add_settings(name, settings)
        self._decide(e.SweepSubmitted(record, list(settings)))
        sweep = self._scheduler.sweeps[name]
        return r.Submitted(name, max(0, len(sweep.trials) + sweep.record.search.undrawn - had))

    def _readiness(self, name: str) -> Readiness:
        assert self._executor
        return status.readiness_of(self._scheduler.nodes[name], self._executor.sessions[name].step)

    def _read_deployment(self) -> Deployment:
        deployment = self._state.read()
        assert deployment
        return deployment


class _Clock:
    """The time of day at start-up, plus time spent watching: a laptop's sleep times nothing out."""

    def __init__(self) -> None:
        self._now, self._read_at = time.time(), time.monotonic()

    def now(self) -> float:
        read_at = time.monotonic()
        self._now += min(read_at - self._read_at, LONGEST_STEP_S)
        self._read_at = read_at
        return self._now
