"""Count attempts that only their records on the nodes tell of. No I/O, no clock.

On the user's own hosts, a claim's ticket is taken at its word (`TicketReplay`). On a cloud's shared
storage it is not, since trials can write there and the master holds the cloud's credentials. There,
nothing is taken that says what is to run: the code, the command and the folder are the sweep's own,
and a setting must be one that the search could draw (`take_draw`, `take_attempt`).
"""

from __future__ import annotations

import itertools
from typing import Any

from msgspec import Struct

from clustertool.model.search_method import Choice, Distribution, SearchMethod
from clustertool.model.space import Setting, Value, trial_id
from clustertool.model.sweeps import (
    FINAL,
    Attempt,
    AttemptEnd,
    Place,
    Pulse,
    SkipCause,
    StopReason,
    Trial,
    TrialState,
    folder_of,
)
from clustertool.scheduler.state import NodeState, SweepState
from clustertool.scheduler.transitions import Transitions


class RecordedAttempt(Struct, frozen=True):
    """An attempt, as its claim and its folder tell of it."""

    sweep: str
    trial: str
    number: int
    node: str
    fence: int
    version: str
    params: dict[str, Any]

    @property
    def key(self) -> str:
        return f"{self.sweep}.{self.trial}.{self.number}"


class TicketReplay(Transitions):
    def begin(self, attempt: Attempt, last_version: str) -> bool:
        """False if it is not wanted. `last_version` is the code of the trial's attempt before."""
        sweep = self.scheduler.sweeps[attempt.sweep]
        if attempt.trial not in sweep.trials:
            self.add_trial(sweep, attempt.trial)
            sweep.record.search.undrawn = max(0, sweep.record.search.undrawn - 1)
            self.record(sweep.record)
        trial = sweep.trials[attempt.trial]
        if attempt.number <= trial.attempts:
            return False
        if trial.state in FINAL:
            if attempt.code.version == last_version:
                return False  # only one result is accepted
            trial.start_over()
            trial.first_fence = attempt.fence
        if earlier := sweep.running.get(trial.id):
            self._give_up(earlier, AttemptEnd(lost="a later attempt had begun", is_blameless=True))
        for name in attempt.nodes:
            self.scheduler.nodes.setdefault(name, NodeState(name, silent_since=self.now))
        trial.state, trial.fence = TrialState.QUEUED, attempt.fence
        self._open(trial, attempt)
        return True

    def finish(self, attempt: Attempt, pulse: Pulse | None, end: AttemptEnd) -> None:
        attempt.pulse = pulse or attempt.pulse
        attempt.gone = tuple(range(1, len(attempt.places)))
        self.close(attempt, attempt.node, end)


def may_be_outdated(trial: Trial) -> bool:
    """A shutdown cancels by the store alone, which may not have known that the trial was done."""
    return trial.state in (TrialState.QUEUED, TrialState.RUNNING) or _was_shut_down(trial)


def setting_of(method: SearchMethod, trial: str, params: dict[str, Any]) -> Setting | None:
    names = list(method.distributions)
    options = [_values(method.distributions[name], params.get(name)) for name in names]
    for values, base in itertools.product(itertools.product(*options), method.bases):
        setting = dict(zip(names, values, strict=True)) | base
        if trial_id(setting) == trial:
            return setting
    return None


def take_draw(
    transitions: Transitions, sweep: SweepState, recorded: RecordedAttempt
) -> Setting | None:
    """Add its trial, if the search drew that since, and has not reached its count."""
    search = sweep.record.search
    if recorded.trial in sweep.trials or not search.undrawn:
        return None
    setting = setting_of(sweep.record.plan.method, recorded.trial, recorded.params)
    if setting:
        search.undrawn -= 1
        transitions.record(sweep.record)
        transitions.add_trial(sweep, recorded.trial)
        if search.withheld:
            transitions.cancel(sweep.trials[recorded.trial], search.withheld)
    return setting


def take_attempt(
    transitions: Transitions, recorded: RecordedAttempt, pulse: Pulse | None, end: AttemptEnd
) -> None:
    """Count it as if its node had just told of its `end`, unless the store has gone past it."""
    scheduler, sweep = transitions.scheduler, transitions.scheduler.sweeps[recorded.sweep]
    trial = sweep.trials.get(recorded.trial)
    if not trial or not may_be_outdated(trial) or recorded.number < trial.attempts:
        return
    attempt = scheduler.attempts.get(recorded.key)
    was_shut_down = _was_shut_down(trial)
    if was_shut_down:
        transitions.move(trial, TrialState.QUEUED, "")
        if attempt and not attempt.end and trial.attempts == attempt.number:
            _take_back(transitions, sweep, trial, attempt)
    if not attempt:
        attempt = Attempt(
            sweep=recorded.sweep,
            trial=recorded.trial,
            number=recorded.number,
            places=(Place(recorded.node, (), None),),
            folder=folder_of(sweep.record, recorded.trial, recorded.fence),
            fence=recorded.fence,
            code=sweep.record.code,
            started=pulse.began if pulse else transitions.now,
        )
        _begin(transitions, sweep, trial, attempt)
    taken = sweep.running.get(trial.id)
    taken = taken if taken and taken.number == recorded.number else None
    if taken:
        taken.pulse = pulse or taken.pulse
        transitions.close(taken, taken.node, end)
    if was_shut_down and trial.state is TrialState.QUEUED:
        transitions.cancel(trial, StopReason.SHUTDOWN)


def _begin(transitions: Transitions, sweep: SweepState, trial: Trial, attempt: Attempt) -> None:
    node = transitions.scheduler.nodes.setdefault(
        attempt.node, NodeState(attempt.node, transitions.now)
    )
    if trial.attempts < attempt.number:
        # It has ended, so it shares its folder with nothing, whatever the store feared.
        fence, trial.fence = trial.fence, min(trial.fence, attempt.fence)
        if earlier := sweep.running.get(trial.id):
            lost = AttemptEnd(lost="a later attempt had begun already", is_blameless=True)
            transitions.close(earlier, earlier.node, lost)
        if not transitions.adopt(node, attempt):
            trial.fence = max(trial.fence, fence)


def _take_back(transitions: Transitions, sweep: SweepState, trial: Trial, attempt: Attempt) -> None:
    """It was given up only because no supervisor was there to hear its end."""
    attempt.abandoned, attempt.stopping = False, None
    trial.fence = attempt.fence
    transitions.scheduler.add(attempt)
    transitions.move(trial, TrialState.RUNNING, "")


def _was_shut_down(trial: Trial) -> bool:
    return trial.skipped is SkipCause.SHUTDOWN


def _values(distribution: Distribution, typed: Any) -> list[Value]:
    if isinstance(distribution, Choice):
        return [value for value in distribution.values if value.typed == typed]
    return [Value(repr(typed), typed)] if type(typed) in (int, float) else []
