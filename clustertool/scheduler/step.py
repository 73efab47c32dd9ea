"""The scheduler: an event and the time go in; changes to record and actions to take come out."""

from __future__ import annotations

import math
from collections.abc import Iterable

from msgspec.structs import replace

from clustertool.model.sweeps import AttemptEnd, StopReason, SweepStage
from clustertool.scheduler import events as e
from clustertool.scheduler.commands import apply_command
from clustertool.scheduler.fair_share import assign_slots, release_reserved
from clustertool.scheduler.gangs import reserve_nodes, use_leftovers
from clustertool.scheduler.placement import may_serve
from clustertool.scheduler.retries import AT_ONCE_S
from clustertool.scheduler.search_updates import apply_search_update, forget_rungs
from clustertool.scheduler.state import NodePhase, NodeState, SchedulerState, SweepState
from clustertool.scheduler.transitions import Transitions

INSPECT_EVERY_S = 1.5
INSPECT_FULL_S = 5.0  # a full node too, so that a freed slot never waits for a look


def step(scheduler: SchedulerState, event: e.Event, now: float) -> e.StepResult:
    """Apply the event to the scheduler's state."""
    current = _Step(scheduler, now)
    nodes = current.apply(event)
    if not (scheduler.is_retired or scheduler.is_reconciling):
        current.fill(scheduler.nodes.values() if current.has_requeued else nodes)
        current.finish_sweeps()
    return current.outcome


class _Step(Transitions):
    def apply(self, event: e.Event) -> Iterable[NodeState]:
        """Returns the nodes on which a trial may now be able to start."""
        nodes = self.scheduler.nodes
        match event:
            case e.AttemptEnded():
                attempt = self.scheduler.attempts.get(event.key)
                if not attempt or event.node not in ("", *attempt.nodes):
                    return []
                freed = [nodes[name] for name in attempt.nodes]
                self.close(attempt, event.node or attempt.node, event.end)
                return freed
            case e.AttemptPulsed():
                attempt = self.scheduler.attempts.get(event.key)
                if attempt and event.node in ("", attempt.node) and attempt.pulse != event.pulse:
                    self.take_pulse(attempt, event.pulse)
                return []
            case e.JobObserved():
                attempt = self.scheduler.attempts.get(event.key)
                if attempt and attempt.job != event.job:
                    self.take_job(attempt, event.job)
                return []
            case e.Tick():
                self._tick()
            case e.NodesConfigured():
                self._configure(event)
            case e.NodeAwaited():
                self._await(event)
            case e.NodesPlanned():
                for node in nodes.values():
                    plan = event.plans.get(node.name, e.NodePlan())
                    node.is_released, node.is_cordoned = plan.is_released, plan.is_cordoned
                    node.expect(plan.slots)
            case e.NodeRemoved():
                if event.node in nodes:
                    self._remove(nodes[event.node])
            case e.HooksRan():
                self._hooks_ran(event)
            case e.SearchUpdated():
                apply_search_update(self, event)
                self.has_requeued = False  # what it drew is for the slots that were kept
                reserved = sorted(self.scheduler.sweeps[event.sweep].reserved)
                return [nodes[name] for name in dict.fromkeys(name for name, _ in reserved)]
            case e.Remeasured():
                forget_rungs(self, self.scheduler.sweeps[event.sweep])
            case e.SweepSubmitted() | e.SweepCancelled() | e.SweepResumed() | e.NodesKilled():
                apply_command(self, event)
            case _:
                if event.node not in nodes:
                    return []
                self._observe(nodes[event.node], event)
                return [nodes[event.node]]
        return nodes.values()

    def fill(self, nodes: Iterable[NodeState]) -> None:
        """Start what can start, and ask for what is needed before more can."""
        waiting = [sweep for sweep in self.scheduler.sweeps.values() if sweep.waiting]
        is_any_reserved = any(sweep.reserved for sweep in self.scheduler.sweeps.values())
        reserved = reserve_nodes(self, waiting)
        for node in nodes if waiting or is_any_reserved else ():
            reserved_for = release_reserved(self.scheduler, node) if node.reserved else []
            if node.obstacle or node.removed:
                continue
            # At its limit, a sweep has no business on an idle node.
            sweeps = [sweep for sweep in waiting if node.attempts or not sweep.is_at_limit]
            sweeps = [sweep for sweep in sweeps if may_serve(self.scheduler, sweep, node, self.now)]
            if not sweeps or node.slots == []:
                continue
            age = self.now - node.inspected_at
            free = node.free_slots(self.now)
            self._prepare(node, sweeps if free or node.attempts else [])
            if free and node.name not in reserved:
                ready = [s for s in sweeps if node.prepared[s.record.name] == "" and not s.gang]
                assign_slots(self, node, free, ready, reserved_for)
            is_full = node.slots is not None and not node.unused_slots()
            is_due = age >= (INSPECT_FULL_S if is_full else INSPECT_EVERY_S)
            is_due = is_due or (age > 0 and any(map(node.needs_inspection, node.slots or ())))
            if is_due and not node.inspecting:
                node.inspecting = True
                self.act(e.Inspect(node.name))
        use_leftovers(self, waiting, reserved)

    def finish_sweeps(self) -> None:
        for sweep in self.scheduler.sweeps.values():
            ending, finish = sweep.record.ending, sweep.record.plan.finish
            if sweep.is_unfinished or ending.stage is SweepStage.OVER:
                continue
            if ending.stage is SweepStage.TRIALS:
                ending.stage, ending.round = SweepStage.HOOKS, ending.round + 1
                self.record(sweep.record)
            master = self.scheduler.master()
            if not finish.hooks:
                self._hooks_ran(e.HooksRan(sweep.record.name, ending.round, {}))
            elif master and not master.obstacle and sweep.record.name not in master.finishing:
                master.finishing.add(sweep.record.name)
                self.act(e.RunHooks(master.name, sweep.record.name, ending.round))

    def _hooks_ran(self, event: e.HooksRan) -> None:
        record = self.scheduler.sweeps[event.sweep].record
        for node in self.scheduler.nodes.values():
            node.finishing.discard(event.sweep)
        if (record.ending.stage, record.ending.round) == (SweepStage.HOOKS, event.round):
            record.ending.stage, record.ending.failures = SweepStage.OVER, event.failures
            record.ending.shuts_down = record.plan.finish.shutdown
            self.record(record)

    def _prepare(self, node: NodeState, sweeps: list[SweepState]) -> None:
        """Not for a node that is wholly someone else's: `before` may be heavy."""
        for sweep in sweeps:
            if sweep.record.name not in node.prepared:
                node.prepared[sweep.record.name] = None
                self.act(e.Prepare(node.name, sweep.record.name))

    def _observe(self, node: NodeState, event: e.Event) -> None:
        match event:
            case e.NodeConnected():
                self._connect(node, event)
            case e.NodeDisconnected():
                if node.connected or node.needs_user or node.awaited:
                    node.silent_since, node.awaited = self.now, False
                node.enter(NodePhase.SETTLED, event.problem)
                node.needs_user = event.needs_login
                self.abandon(node, (a for a in node.attempts.values() if a.stopping))
            case e.NodeSetUp() if node.connected:
                node.enter(NodePhase.SETTLED, event.problem)
                node.needs_user = bool(event.problem)
            case e.NodeInspected():
                node.slots, node.inspected_at, node.inspecting = event.slots, self.now, False
            case e.NodeNoticed():
                node.notice = event.text
            case e.StorageObserved():
                self._observe_storage(node, event.problem)
            case e.StrayDiscarded():
                node.strays.discard(event.key)
            case e.SweepPrepared() if event.sweep in node.prepared:
                if event.code == self.scheduler.sweeps[event.sweep].record.code:
                    node.prepared[event.sweep] = event.problem

    def _connect(self, node: NodeState, event: e.NodeConnected) -> None:
        had_network = self.scheduler.network_works()
        node.silent_since, node.inspecting, node.awaited = None, False, False
        node.has_gpus, node.is_spare = event.has_gpus, event.is_spare
        node.is_master, node.is_own_machine = event.is_master, event.is_own_machine
        node.enter(NodePhase.SETTING_UP)
        node.needs_user, node.notice = False, event.notice
        node.slots, node.inspected_at, node.hung_since = None, -math.inf, None
        node.prepared.clear()
        node.finishing.clear()
        node.strays.clear()
        latest_first = sorted(event.tickets.items(), key=lambda t: -t[1].number if t[1] else 0)
        for key, ticket in latest_first:
            is_here = ticket and ticket.node == node.name and not node.removed
            if key not in node.attempts and not (ticket and is_here and self.adopt(node, ticket)):
                node.strays.add(key)
                self.act(e.Discard(node.name, key))
        for attempt in node.attempts.values():
            self.resend_action(attempt, node.name)
        if not had_network:  # it may be our own network that was down: the others get their time
            for other in self.scheduler.nodes.values():
                other.silent_since = None if other.connected else self.now

    def _observe_storage(self, node: NodeState, problem: str) -> None:
        had_storage = self.scheduler.has_storage()
        node.hung, node.hung_since = problem, self.now if problem else None
        if not problem:  # what failed meanwhile is tried again
            node.prepared = {name: why for name, why in node.prepared.items() if not why}
        if not had_storage:  # it was the server, and its clients come back one by one
            for other in self.scheduler.nodes.values():
                other.hung_since = None if other.hung_since is None else self.now

    def _configure(self, event: e.NodesConfigured) -> None:
        self.scheduler.node_lost_s, self.scheduler.takes_jobs = event.node_lost_s, event.takes_jobs
        for sweep in self.scheduler.sweeps.values():
            sweep.takes_jobs = event.takes_jobs
        for name in event.names:
            self.scheduler.nodes.setdefault(name, NodeState(name, silent_since=self.now))
        names, kept = set(event.names), set(event.kept)
        for node in self.scheduler.nodes.values():
            if node.name in kept:
                node.enter(NodePhase.SETTING_UP)
                node.prepared = {name: None for name, why in node.prepared.items() if why is None}
                continue
            node.removed = node.awaited = False
            node.enter(NodePhase.CONNECTING)
            node.needs_user, node.silent_since = False, self.now
            if node.name not in names:
                self._remove(node)

    def _remove(self, node: NodeState) -> None:
        node.removed = True
        for attempt in list(node.attempts.values()):
            self.stop(attempt, StopReason.MOVED)

    def _await(self, event: e.NodeAwaited) -> None:
        old = self.scheduler.nodes.get(event.node)
        is_reclaimed = event.is_reclaimed or bool(old and old.notice)
        end = AttemptEnd(
            lost=f"{event.node}'s machine {'was reclaimed' if is_reclaimed else 'is gone'}",
            survivors=not event.confirmed_dead,
            is_blameless=is_reclaimed,
        )
        among_others = replace(end, survivors=True)
        for attempt in list(old.attempts.values()) if old else ():
            was_running = not (attempt.is_over or attempt.stopping)
            self.close(attempt, event.node, end if len(attempt.places) == 1 else among_others)
            if is_reclaimed and was_running and attempt.is_over:
                attempt.was_reclaimed = True
        if old:
            release_reserved(self.scheduler, old)
        node = NodeState(event.node, self.now, needs_user=event.needs_user, awaited=True)
        node.enter(NodePhase.SETTLED if event.problem else NodePhase.CONNECTING, event.problem)
        node.attempts = old.attempts if old else {}  # gangs whose part there had finished
        if old and old.expected:
            node.expect(old.expected)
            # Or it would return for a sweep whose `before` fails, and be given back, for ever.
            node.prepared = {name: why for name, why in old.prepared.items() if why}
        self.scheduler.nodes[event.node] = node
        for sweep in self.scheduler.sweeps.values():  # the next machine starts with a clean record
            sweep.proven.discard(event.node)
            if sweep.record.streaks.pop(event.node, None):
                self.record(sweep.record)

    def _tick(self) -> None:
        scheduler, nodes = self.scheduler, self.scheduler.nodes.values()
        network_works, has_storage = scheduler.network_works(), scheduler.has_storage()
        for node in nodes:
            is_cut_off = network_works and scheduler.is_lost(node, self.now)
            if is_cut_off or (has_storage and scheduler.is_hung(node, self.now)):
                self.abandon(node, node.attempts.values())
            elif node.hung_since is not None:  # it cannot write an end record
                self.abandon(node, (a for a in node.attempts.values() if a.stopping))
        if scheduler.is_reconciling and any(node.connected for node in nodes):
            scheduler.is_reconciling = not all(
                (n.connected or n.removed or n.needs_user or scheduler.is_lost(n, self.now))
                or (n.awaited and n.phase is not NodePhase.CONNECTING)  # it has no machine to ask
                for n in nodes
            )
        for sweep in scheduler.sweeps.values():
            begun = (attempt for attempt in sweep.running.values() if not attempt.is_waiting)
            lasting = [a for a in begun if self.now - a.started > AT_ONCE_S]
            sweep.proven |= {name for attempt in lasting for name in attempt.nodes}
            if sweep.record.early_failures is not None and lasting:
                self.end_early_failure_check(sweep)
            if sweep.is_unfinished:
                self.set_aside_faulty_nodes(sweep)
