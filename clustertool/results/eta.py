"""How a sweep stands while it runs: its best so far, and the time left. No I/O, no clock."""

from __future__ import annotations

import statistics

from msgspec import Struct

from clustertool.model.sweeps import TrialState
from clustertool.results.ranking import Group, Results
from clustertool.results.trial_result import TrialResult

OVERDUE = 1.5  # times the longest trial so far; after that, nothing says when one will end


class Forecast(Struct, frozen=True):
    best: TrialResult | None = None
    group: Group | None = None  # the best's, with `repeat_over`
    mean_s: float | None = None  # of the trials that have ended
    longest_s: float = 0
    no_winner: str = ""

    def time_left_s(self, queued: int, elapsed: list[float]) -> float | None:
        """If trials go on taking as long, and as many run at once. `elapsed` is of those."""
        if self.mean_s is None or not elapsed:
            return None
        if not queued and max(elapsed) > OVERDUE * self.longest_s + 1:
            return None
        rests = sorted(max(0, self.mean_s - seconds) for seconds in elapsed)
        rounds, extra = divmod(queued, len(rests))  # the slots that come free first take the extra
        last = max(rests[-1], rests[extra - 1] + self.mean_s if extra else 0)
        return last + rounds * self.mean_s


def forecast_of(ended: Results) -> Forecast:
    # Failures alone come early, and say nothing of how long a trial takes.
    is_telling = any(r.state in (TrialState.SUCCEEDED, TrialState.PRUNED) for r in ended)
    times = [r.seconds for r in ended if r.seconds] if is_telling else []
    # One lucky repeat must not lead, while other settings have had all of theirs.
    groups = [group for group in ended.groups if group.has_succeeded and not ended.no_winner]
    group = max(groups, key=lambda group: group.count, default=None)
    best = group.trials[0] if group else ended.best
    mean_s = statistics.fmean(times) if times else None
    return Forecast(best, group, mean_s, max(times, default=0), ended.no_winner)
