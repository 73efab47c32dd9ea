"""One step's changes to trials and attempts: they begin, stop and end here."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from clustertool.model.sweeps import (
    RAN_WELL,
    REASON_TEXT,
    TRANSITIONS,
    UNFINISHED,
    Attempt,
    AttemptEnd,
    JournalEntry,
    Place,
    Pulse,
    SkipCause,
    SlurmJob,
    StopReason,
    SweepStage,
    Trial,
    TrialState,
    folder_of,
    skip_cause_of,
)
from clustertool.scheduler import events as e
from clustertool.scheduler import node_health
from clustertool.scheduler.retries import failure_signature, is_own_failure, next_state, stop_reason
from clustertool.scheduler.state import NodePhase, NodeState, SchedulerState, SweepState


class Transitions:
    def __init__(self, scheduler: SchedulerState, now: float) -> None:
        self.scheduler = scheduler
        self.now = now
        self.outcome = e.StepResult()
        self.has_requeued = False

    def record(self, *changes: e.Change) -> None:
        self.outcome.changes += changes

    def act(self, action: e.Action) -> None:
        self.outcome.actions.append(action)

    def move(
        self,
        trial: Trial,
        state: TrialState,
        reason: str,
        node: str = "",
        skipped: SkipCause = SkipCause.NONE,
    ) -> None:
        if (trial.state, state) not in TRANSITIONS:
            raise AssertionError(f"trial {trial.id} cannot go from {trial.state} to {state}")
        trial.state, trial.reason, trial.skipped = state, reason, skipped
        sweep = self.scheduler.sweeps[trial.sweep]
        if state is TrialState.QUEUED:
            self.enqueue(sweep, trial)
        else:
            sweep.queue.pop(trial.id, None)
            self.record(trial)
        if node:
            self.record(JournalEntry(trial.sweep, trial.id, state, node, reason, trial.attempts))

    def cancel(self, trial: Trial, reason: StopReason) -> None:
        self.move(trial, TrialState.CANCELLED, REASON_TEXT[reason], skipped=skip_cause_of(reason))

    def enqueue(self, sweep: SweepState, trial: Trial) -> None:
        """At the back, so that a setting that always fails cannot keep the others waiting."""
        trial.position = sweep.next_position
        sweep.next_position += 1
        sweep.queue[trial.id] = None
        self.has_requeued = True
        self.record(trial)

    def add_trial(self, sweep: SweepState, trial_id: str) -> None:
        trial = sweep.trials[trial_id] = Trial(sweep.record.name, trial_id, 0)
        self.enqueue(sweep, trial)

    def start(
        self, sweep: SweepState, trial: Trial, booked: list[tuple[NodeState, list[int]]]
    ) -> None:
        """On the first node. The others follow when that one invites them."""

        def place(node: NodeState, slots: list[int]) -> Place:
            gpus = dict.fromkeys((node.slots or [])[slot].gpu for slot in slots)
            found = tuple(gpu for gpu in gpus if gpu is not None)
            return Place(node.name, tuple(slots), (found or None) if sweep.record.plan.gpus else ())

        self.scheduler.turns = sweep.last_turn = self.scheduler.turns + 1
        attempt = Attempt(
            sweep=sweep.record.name,
            trial=trial.id,
            number=trial.attempts + 1,
            places=tuple(place(*one) for one in booked),
            folder=folder_of(sweep.record, trial.id, trial.fence),
            fence=trial.fence,
            code=sweep.record.code,
            started=self.now,
            job=SlurmJob() if sweep.takes_jobs else None,
        )
        self._open(trial, attempt)
        self.act(e.Start(attempt))

    def adopt(self, node: NodeState, attempt: Attempt) -> bool:
        """One that an earlier supervisor started after this store was copied. False if too late."""
        sweep = self.scheduler.sweeps.get(attempt.sweep)
        if len(attempt.places) > 1:  # the other nodes may have dropped it. It resumes instead.
            return False
        if sweep and attempt.setting and attempt.trial not in sweep.trials and sweep.undrawn:
            self.add_trial(sweep, attempt.trial)
            sweep.record.search.undrawn -= 1
            self.record(sweep.record)
        attempt = replace(attempt, setting=None)
        trial = sweep.trials.get(attempt.trial) if sweep else None
        if not (sweep and trial and trial.state in UNFINISHED and trial.attempts < attempt.number):
            return False
        if earlier := sweep.running.get(trial.id):
            self._give_up(
                earlier, AttemptEnd(lost="a later attempt had begun already", is_blameless=True)
            )
            self._stop_everywhere(earlier, but=node.name)
        if trial.state is not TrialState.QUEUED:
            return False
        # It may share its folder with one that was started here in ignorance of it.
        is_clear = all(
            other.folder != attempt.folder or other.started <= attempt.started
            for other in self.scheduler.attempts.values()
        )
        if is_clear and attempt.fence >= trial.fence:
            trial.fence = attempt.fence
            self._open(trial, attempt)
        return trial.state is not TrialState.QUEUED

    def take_pulse(self, attempt: Attempt, pulse: Pulse) -> None:
        known = attempt.pulse.notes if attempt.pulse else ()
        news = [note for note in pulse.notes if note not in known]
        if pulse.checkpoint and not (attempt.pulse and attempt.pulse.checkpoint):
            news.append(f"resumes from {pulse.checkpoint}")
        is_inviting = pulse.calls_others and not (attempt.pulse and attempt.pulse.calls_others)
        if attempt.is_waiting:
            attempt.started = min(self.now, max(attempt.started, pulse.began))
            news.insert(0, "")  # it has started
        attempt.pulse = pulse
        self.record(attempt)
        for place, name in enumerate(attempt.nodes) if is_inviting else ():
            if place and self.scheduler.nodes[name].connected:
                self.resend_action(attempt, name)
        for text in news:
            self._add_to_journal(attempt, attempt.hosts[0], text)

    def take_job(self, attempt: Attempt, job: SlurmJob) -> None:
        if job.id and not (attempt.job and attempt.job.id == job.id):
            self._add_to_journal(attempt, attempt.node, f"submitted as job {job.id}")
        attempt.job = job
        self.record(attempt)

    def resend_action(self, attempt: Attempt, node: str) -> None:
        """Tell the node what it should be doing about the attempt."""
        place = attempt.nodes.index(node)
        if not attempt.runs_at(place):
            return
        # The lead stops the others, in the order that its launcher needs.
        if attempt.is_over or (attempt.stopping and not place):
            self.act(e.Stop(attempt, place))
        elif not place or (attempt.pulse and attempt.pulse.calls_others):
            self.act(e.Start(attempt, place))

    def stop(self, attempt: Attempt, reason: StopReason, detail: str = "") -> None:
        if attempt.stopping in (None, StopReason.MOVED):
            attempt.stopping, attempt.stop_detail = reason, detail
        self.record(attempt)
        nodes = [self.scheduler.nodes[name] for name in attempt.nodes]
        if nodes[0].connected and attempt.runs_at(0):
            self.act(e.Stop(attempt))
        for node in nodes:
            if not node.connected and node.phase is not NodePhase.CONNECTING:
                self.abandon(node, [attempt])

    def abandon(self, node: NodeState, attempts: Iterable[Attempt]) -> None:
        """Go on without them. They may be alive, so their trials never reuse their folders."""
        for attempt in [a for a in attempts if a.runs_at(a.nodes.index(node.name))]:
            if not attempt.is_over:
                what = "'s shared storage" if node.connected else ""
                end = AttemptEnd(
                    lost=f"{node.name}{what} stopped answering",
                    survivors=True,
                    is_blameless=node.connected or bool(node.notice),
                    node=node.name,
                )
                self._give_up(attempt, end)
                self._stop_everywhere(attempt)

    def close(self, attempt: Attempt, node: str, end: AttemptEnd) -> None:
        """It has ended on that node."""
        place, was_over = attempt.nodes.index(node), attempt.is_over
        if not attempt.runs_at(place):
            return
        if place:
            attempt.gone += (place,)
        else:
            attempt.end = end
        self.record(attempt)
        self._vacate(attempt)
        if was_over:
            return
        if not place:
            self._stop_everywhere(attempt)
            if end.origin:  # it ran before this store knew of it
                attempt.folder, attempt.fence = end.origin.folder, end.origin.fence
                if len(attempt.places) == 1:
                    attempt.places = (replace(attempt.places[0], node=end.origin.node),)
            self._conclude(attempt, end)
        elif end.lost or end.fault or end.error or end.stopped:  # of which the lead knows nothing
            self._give_up(attempt, replace(end, survivors=True, node=node))
            self._stop_everywhere(attempt)

    def set_aside_faulty_nodes(self, sweep: SweepState) -> None:
        """Set aside each node that is to blame, and give back what it cost."""
        record = sweep.record
        for name in [
            n for n in record.streaks if node_health.is_at_fault(self.scheduler, sweep, n)
        ]:
            streak = record.streaks[name]
            for trial in (sweep.trials[trial] for trial in streak.owed):
                trial.failures, trial.rejected, trial.refunds = 0, (), trial.refunds + 1
                self.record(trial)
                if trial.state is TrialState.FAILED:
                    self.move(trial, TrialState.QUEUED, f"{name} fails every trial", name)
            streak.owed, streak.aside_at = [], self.now
            self.record(record)

    def end_early_failure_check(self, sweep: SweepState) -> None:
        sweep.record.early_failures = None
        self.record(sweep.record)

    def _open(self, trial: Trial, attempt: Attempt) -> None:
        trial.attempts = attempt.number
        self.scheduler.add(attempt)
        self.move(trial, TrialState.RUNNING, "", "" if attempt.is_waiting else attempt.node)
        self.record(attempt)

    def _add_to_journal(self, attempt: Attempt, node: str, text: str) -> None:
        if not attempt.abandoned:
            state = TrialState.RUNNING
            self.record(
                JournalEntry(attempt.sweep, attempt.trial, state, node, text, attempt.number)
            )

    def _give_up(self, attempt: Attempt, end: AttemptEnd) -> None:
        attempt.abandoned = True
        self.record(attempt)
        self._vacate(attempt)
        self._conclude(attempt, end)

    def _vacate(self, attempt: Attempt) -> None:
        for place in self.scheduler.vacate(attempt):
            self.act(e.Forget(attempt, place))

    def _stop_everywhere(self, attempt: Attempt, but: str = "") -> None:
        for place, name in enumerate(attempt.nodes):
            if attempt.runs_at(place) and name != but and self.scheduler.nodes[name].connected:
                self.act(e.Stop(attempt, place))

    def _conclude(self, attempt: Attempt, end: AttemptEnd) -> None:
        sweep = self.scheduler.sweeps[attempt.sweep]
        record, trial = sweep.record, sweep.trials[attempt.trial]
        node = self.scheduler.nodes.get(attempt.node if attempt.job else end.node or attempt.node)
        del sweep.running[trial.id]
        last_seen = self.now if not node or node.silent_since is None else node.silent_since
        has_run = end.lost and attempt.pulse
        attempt.seconds = end.seconds or (max(0, last_seen - attempt.started) if has_run else 0)
        if end.fault and node and not end.origin:  # or it would fail one trial after another
            node.prepared[attempt.sweep] = end.fault
        state, reason = next_state(trial, attempt, end, record.plan)
        attempt.outcome = reason or str(state)
        cancelled_by = stop_reason(attempt, end) if state is TrialState.CANCELLED else None
        self.move(trial, state, reason, attempt.hosts[0], skip_cause_of(cancelled_by))
        failed = is_own_failure(attempt, end)
        sweep.successes += state is TrialState.SUCCEEDED
        if state in RAN_WELL or (end.cause is StopReason.SLICED):
            sweep.proven.update(attempt.nodes)
            if [name for name in attempt.nodes if record.streaks.pop(name, None)]:
                self.record(record)
        elif failed:
            blamed = attempt.node
            if len(attempt.places) > 1:
                blamed = trial.avoid = end.node or blamed
            node_health.note_failure(sweep, blamed, trial, failure_signature(end))
            self.record(trial, record)
        if record.early_failures is not None:
            self._check_early_failures(sweep, trial, end if failed else None)
        self.set_aside_faulty_nodes(sweep)
        if state is TrialState.KILLED and not sweep.is_unfinished:
            # No hooks: whoever killed it is there, and may want it back.
            record.ending.stage = SweepStage.OVER
            self.record(record)

    def _check_early_failures(
        self, sweep: SweepState, trial: Trial, failure: AttemptEnd | None
    ) -> None:
        record = sweep.record
        failures = dict(record.early_failures or {})
        if failure:
            failures[trial.id] = failure_signature(failure)
        if sweep.proven or len(set(failures.values())) > 1:
            self.end_early_failure_check(sweep)
            return
        record.early_failures = failures
        if sweep.fails_from_the_start and not sweep.running and sweep.waiting:
            record.paused = f"its first {len(failures)} trials all failed in the same way"
        elif sweep.fails_from_the_start and not sweep.running:
            record.early_failures = {}  # there is no queue to save
        self.record(record)
