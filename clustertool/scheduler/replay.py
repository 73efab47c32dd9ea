"""Take in attempts that a store has not heard of, or not heard the end of. No I/O."""

from __future__ import annotations

from clustertool.model.sweeps import FINAL, Attempt, AttemptEnd, Pulse, TrialState
from clustertool.scheduler.state import NodeState
from clustertool.scheduler.transitions import Transitions


class Replay(Transitions):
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
