"""What a sweep's results mean: which settings to stop, which to try next, and when to end.

It holds nothing that the store does not, so a new one can be shown the trials and go on.
Optuna is imported only by the sweeps that need it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from clustertool.model.plan import SweepPlan
from clustertool.model.search_method import EarlyStopping
from clustertool.model.space import Setting, trial_id
from clustertool.model.sweeps import SkipCause, Trial, TrialState
from clustertool.scheduler.events import SearchUpdated
from clustertool.search.hyperband import Band

if TYPE_CHECKING:
    from clustertool.search.pruner import Rung
    from clustertool.search.samplers import Observation

MOST_DRAWS = {"random": 500, "bayes": 8}  # at a time, so that pruning does not wait behind them
_ENDED_BY_ITSELF = (
    TrialState.SUCCEEDED,
    TrialState.FAILED,
    TrialState.DIVERGED,
    TrialState.STALLED,
)


@dataclass
class _SettingState:
    """A setting, with its trial for each value of `repeat_over`."""

    setting: Setting
    trials: dict[str, Trial] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)  # of those that succeeded
    crashed: set[str] = field(default_factory=set)  # those whose scores may be owed to a crash
    rungs: tuple[float | None, ...] = ()
    pruned: str = ""  # why

    @property
    def score(self) -> float | None:
        # Divided first, since the values of a run that blew up may be too large to add.
        shares = [score / len(self.scores) for score in self.scores.values()]
        return math.fsum(shares) if shares else None

    @property
    def may_be_pruned(self) -> bool:
        """Not once a repeat has finished: the mean would be of only some of them."""
        return all(trial.state is not TrialState.SUCCEEDED for trial in self.trials.values())


class Study:
    def __init__(self, plan: SweepPlan) -> None:
        self._plan, self._method = plan, plan.method
        self._sign = -1 if plan.metric and plan.metric.goal == "maximize" else 1
        self._candidates: dict[str, _SettingState] = {}
        self._by_trial: dict[str, _SettingState] = {}
        self._changed: dict[str, _SettingState] = {}
        self._incomplete: dict[str, _SettingState] = {}  # they may lack a repeat
        self._rungs: dict[int, Rung] = {}
        self._bands: dict[int, Band] = {}  # in place of those, by W&B's rule
        self._points: Iterator[Setting] | None = None
        self._has_reached_target = False

    def observe(
        self, trial: Trial, setting: Setting, score: float | None, has_crash: bool = False
    ) -> None:
        """A trial is new or has changed. Lower scores are better."""
        key = self._key(setting)
        candidate = self._candidates.setdefault(key, _SettingState(setting))
        self._by_trial[trial.id] = self._changed[key] = candidate
        if self._method.distributions and trial.id not in candidate.trials:
            self._incomplete[key] = candidate
        candidate.trials[trial.id] = trial
        candidate.scores.pop(trial.id, None)
        candidate.crashed.discard(trial.id)
        if has_crash:
            candidate.crashed.add(trial.id)
        if score is not None and trial.state is TrialState.SUCCEEDED:
            candidate.scores[trial.id] = score
        if trial.state is TrialState.PRUNED and trial.skipped is not SkipCause.TARGET_REACHED:
            candidate.pruned = candidate.pruned or f"like its repeat {trial.id}"
        for level in range(len(candidate.rungs), len(trial.rungs)):
            is_wandb = self._method.halving and self._method.halving.is_wandb
            rung = self._band(level) if is_wandb else self._rung(level)
            rung.add(self._score_of(trial.rungs[level]))
        candidate.rungs = max(candidate.rungs, trial.rungs, key=len)

    def has_rungs_ahead(self, trial: str) -> bool:
        candidate, halving = self._by_trial[trial], self._method.halving
        if not halving or len(candidate.rungs) >= len(halving.rungs):
            return False
        return halving.is_wandb or not candidate.pruned  # W&B counts all that a run reported

    def decide(self, update: SearchUpdated, curves: dict[str, list[float]], wanted: int) -> None:
        """Fill in the update. `curves` are the metric's reports, by trial, where there are new."""
        changed, self._changed = self._changed.values(), {}
        self._prune(update, curves)
        self._look_for_target(update, changed)
        if wanted and not self._has_reached_target:
            self._draw(update, wanted)
        for candidate in (c for c in changed if c.pruned and self._method.halving):
            update.pruned |= dict.fromkeys(_unfinished(candidate), candidate.pruned)

    def _prune(self, update: SearchUpdated, curves: dict[str, list[float]]) -> None:
        halving, metric = self._method.halving, self._plan.metric
        if not (halving and metric):
            return
        if halving.is_wandb:
            self._prune_as_wandb(update, curves, halving, metric.name)
            return
        for level, count in enumerate(halving.rungs):
            arrivals: dict[int, tuple[_SettingState, list[float]]] = {}
            for trial, curve in curves.items():
                candidate = self._by_trial[trial]
                if len(candidate.rungs) == level and len(curve) >= count and not candidate.pruned:
                    seen = curve[count - 1 : count] if halving.strict else curve[:count]
                    _, scores = arrivals.setdefault(id(candidate), (candidate, []))
                    scores.append(min(map(self._score_of, seen)))
            means = [(sum(scores) / len(scores), one) for one, scores in arrivals.values()]
            # The best first, so that those that arrive together are compared with each other.
            for score, candidate in sorted(means, key=lambda pair: pair[0]):
                value = self._sign * score
                candidate.rungs += (value if math.isfinite(value) else None,)
                update.rungs |= dict.fromkeys(candidate.trials, candidate.rungs)
                rung = self._rung(level)
                if not rung.admits(score) and candidate.may_be_pruned and _unfinished(candidate):
                    shown = f"{value:.6g}" if math.isfinite(value) else "not finite"
                    candidate.pruned = (
                        f"{metric.name} was {shown} at report {count}, "
                        f"not in the best 1/{rung.eta} so far"
                    )
                    update.pruned |= dict.fromkeys(_unfinished(candidate), candidate.pruned)

    def _prune_as_wandb(
        self,
        update: SearchUpdated,
        curves: dict[str, list[float]],
        halving: EarlyStopping,
        metric: str,
    ) -> None:
        """All arrivals count before any is pruned, and each is compared at its latest rung only."""
        histories: dict[int, tuple[_SettingState, list[list[float]]]] = {}
        for trial, curve in curves.items():
            candidate = self._by_trial[trial]
            _, repeats = histories.setdefault(id(candidate), (candidate, []))
            repeats.append([self._sign * value for value in curve if math.isfinite(value)])
        arrivals: dict[int, tuple[_SettingState, float]] = {}
        for key, (candidate, repeats) in histories.items():
            for count in halving.rungs[len(candidate.rungs) :]:
                if not (there := [scores for scores in repeats if len(scores) >= count]):
                    break
                score = sum(scores[count - 1] / len(there) for scores in there)
                self._band(len(candidate.rungs)).add(score)
                candidate.rungs += (self._sign * score,)
                update.rungs |= dict.fromkeys(candidate.trials, candidate.rungs)
                best = sum(min(scores) / len(there) for scores in there)
                arrivals[key] = candidate, score if halving.strict else best
        for candidate, score in arrivals.values():
            level = len(candidate.rungs) - 1
            is_open = not candidate.pruned and candidate.may_be_pruned and _unfinished(candidate)
            if is_open and score > self._band(level).threshold:
                candidate.pruned = (
                    f"{metric} was {self._sign * score:.6g} at report {halving.rungs[level]}, "
                    f"not in the best 1/{halving.eta:g} so far"
                )
                update.pruned |= dict.fromkeys(_unfinished(candidate), candidate.pruned)

    def _look_for_target(self, update: SearchUpdated, changed: Iterable[_SettingState]) -> None:
        metric = self._plan.metric
        if not metric or metric.target is None or self._has_reached_target:
            return
        for candidate in (c for c in changed if metric.allow_crashes or not c.crashed):
            is_whole = len(candidate.scores) >= max(len(candidate.trials), len(self._method.bases))
            score = candidate.score
            if is_whole and score is not None and score <= self._sign * metric.target:
                first, *others = candidate.trials
                who = f"trial {first}" + " and its repeats" * bool(others)
                value = f"{metric.name} = {self._sign * score:.6g}"
                update.target = f"{who} reached the target of {metric.target:g}, with {value}"
                update.needed = [
                    trial
                    for other in self._candidates.values()
                    if any(trial.attempts for trial in other.trials.values())
                    for trial in _unfinished(other)
                ]
                self._has_reached_target = True
                return

    def _draw(self, update: SearchUpdated, wanted: int) -> None:
        method = self._method
        for _ in range(MOST_DRAWS[method.name]):
            candidate = self._next_incomplete() or self._new_candidate()
            if not candidate:
                update.is_exhausted = True
                return
            for trial, setting in self._lacking(candidate).items():
                update.drawn[trial] = setting
                candidate.trials[trial] = Trial(update.sweep, trial, 0)
                if candidate.pruned and method.halving:
                    update.pruned[trial] = candidate.pruned
            if len(update.drawn) >= wanted:
                return

    def _next_incomplete(self) -> _SettingState | None:
        while self._incomplete:
            _, candidate = self._incomplete.popitem()
            if self._lacking(candidate):
                return candidate
        return None

    def _lacking(self, candidate: _SettingState) -> dict[str, Setting]:
        settings = (self._point(candidate) | base for base in self._method.bases)
        return {t: one for one in settings if (t := trial_id(one)) not in candidate.trials}

    def _new_candidate(self) -> _SettingState | None:
        from clustertool.search import samplers

        method = self._method
        observations = self._observations() if method.name == "bayes" else []
        self._points = self._points or samplers.random_points(method)
        sources = [self._points]
        if samplers.is_modelled(method, observations):
            sources.insert(0, samplers.suggestions(method, observations))
        for point in (point for source in sources for point in source):
            setting = point | method.bases[0]
            if (key := self._key(setting)) not in self._candidates:
                return self._candidates.setdefault(key, _SettingState(setting))
        return None

    def _observations(self) -> list[Observation]:
        from clustertool.search.samplers import Observation

        def observation(candidate: _SettingState) -> Observation:
            point, trials = self._point(candidate), candidate.trials.values()
            score, rungs = candidate.score, tuple(map(self._score_of, candidate.rungs))
            # Before `pruned`: the decision may have come too late to stop any of them.
            if all(trial.state in _ENDED_BY_ITSELF for trial in trials):
                if score is None or len(candidate.scores) == len(trials):
                    return Observation(point, score)
                # The mean of the repeats that survived flatters it, so it ranks as if pruned last.
                return Observation(point, rungs=(*rungs, score))
            if candidate.pruned:
                return Observation(point, rungs=rungs)
            return Observation(point, is_pending=True)

        return [observation(candidate) for candidate in self._candidates.values()]

    def _point(self, candidate: _SettingState) -> Setting:
        return {name: candidate.setting[name] for name in self._method.distributions}

    def _key(self, setting: Setting) -> str:
        return trial_id({n: value for n, value in setting.items() if n != self._plan.repeat_over})

    def _score_of(self, value: float | None) -> float:
        return self._sign * value if value is not None and math.isfinite(value) else math.inf

    def _band(self, level: int) -> Band:
        assert self._method.halving
        return self._bands.setdefault(level, Band(self._method.halving))

    def _rung(self, level: int) -> Rung:
        from clustertool.search.pruner import Rung

        assert self._method.halving
        if level not in self._rungs:
            self._rungs[level] = Rung(self._method.halving)
        return self._rungs[level]


def _unfinished(candidate: _SettingState) -> list[str]:
    states = (TrialState.QUEUED, TrialState.RUNNING)
    return [trial.id for trial in candidate.trials.values() if trial.state in states]
