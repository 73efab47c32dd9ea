"""Trials' results, ranked."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, overload

from msgspec import Struct

from clustertool.errors import ClusterToolError
from clustertool.model.plan import Metric
from clustertool.model.space import Setting, constants_of, texts, typed
from clustertool.model.sweeps import RAN_WELL, TrialState
from clustertool.results.series import full_name
from clustertool.results.series_choice import ranked_alike
from clustertool.results.summary import fields_of
from clustertool.results.trial_result import TrialResult
from clustertool.results.warnings import (
    choice_text,
    crashed_leader_text,
    no_winner_text,
    ranking_warnings,
)


class Group(Struct, frozen=True):
    """The trials that differ only in the parameter of `repeat_over`."""

    setting: Setting  # without that parameter
    trials: list[TrialResult]  # best first
    count: int  # how many of them the mean is over
    mean: float | None
    spread: float | None  # the sample standard deviation
    has_succeeded: bool  # the mean is over trials that succeeded; else over those with a value

    @property
    def params(self) -> dict[str, Any]:
        return typed(self.setting)

    @property
    def is_complete(self) -> bool:
        return self.has_succeeded and self.count == len(self.trials)


def groups_of(ranked: list[TrialResult], metric: Metric | None, repeat_over: str) -> list[Group]:
    sign = -1 if metric and metric.goal == "maximize" else 1
    members: dict[frozenset[tuple[str, str]], list[TrialResult]] = {}
    for result in ranked:
        key = frozenset(item for item in texts(result.setting).items() if item[0] != repeat_over)
        members.setdefault(key, []).append(result)
    groups = []
    for trials in members.values():
        scores = [(t.state, score) for t in trials if (score := t.score(metric)) is not None]
        succeeded = [sign * score for state, score in scores if state is TrialState.SUCCEEDED]
        values = succeeded or [sign * score for _, score in scores]
        setting = {name: value for name, value in trials[0].setting.items() if name != repeat_over}
        # Divided first, since the values of a run that blew up may be too large to add.
        mean = math.fsum(value / len(values) for value in values) if values else None
        spread = _spread(values) if values[1:] else None
        groups.append(Group(setting, trials, len(values), mean, spread, bool(succeeded)))
    return groups


def _group_rank(group: Group, metric: Metric | None) -> tuple[bool, bool, bool, float]:
    mean = (-1 if metric and metric.goal == "maximize" else 1) * (group.mean or 0)
    # The mean of the repeats that survived flatters a setting.
    return group.mean is None, not group.has_succeeded, not group.is_complete, mean


def _spread(values: list[float]) -> float:
    try:
        return statistics.stdev(values)
    except OverflowError:
        return math.inf


class Results(Sequence[TrialResult]):
    """A sweep's trials, best first. With `repeat_over`, they follow the order of `groups`.

    With `no_winner`, they stay in the order of their submission.
    """

    def __init__(
        self,
        sweep: str,
        metric: Metric | None,
        trials: list[TrialResult],
        repeat_over: str = "",
        address: str = "",
    ) -> None:
        self.sweep = sweep
        self.address = address or sweep  # what `--name` takes for this version
        self.metric = metric
        self.repeat_over = repeat_over
        self.omitted = 0  # trials below the last, if only the head of the ranking is at hand
        trials = ranked_alike(trials)
        self._no_winner = no_winner_text(self.address, metric, trials)

        def rank(result: TrialResult) -> tuple[bool, bool, float]:
            # A run that broke off never outranks one that finished.
            score = result.score(metric)
            return score is None, result.state is not TrialState.SUCCEEDED, score or 0

        self._trials = list(trials) if self.no_winner else sorted(trials, key=rank)
        self.groups = groups_of(self._trials, metric, repeat_over) if repeat_over else []
        if not self.no_winner:
            self.groups.sort(key=lambda group: _group_rank(group, metric))
            leaders = self.groups[0].trials if self.groups else self._trials[:1]
            self._no_winner = crashed_leader_text(self.address, metric, leaders)
            if self.no_winner:
                self._trials = list(trials)
                self.groups = groups_of(self._trials, metric, repeat_over) if repeat_over else []
        self.has_candidates = any(result.candidates[1:] for result in trials)
        self._follow_groups()

    def _follow_groups(self) -> None:
        self._group_of = {t.trial: group for group in self.groups for t in group.trials}
        if self.groups:
            self._trials = [result for group in self.groups for result in group.trials]

    @overload
    def __getitem__(self, index: int) -> TrialResult: ...
    @overload
    def __getitem__(self, index: slice) -> list[TrialResult]: ...
    def __getitem__(self, index: int | slice) -> TrialResult | list[TrialResult]:
        return self._trials[index]

    def __len__(self) -> int:
        return len(self._trials)

    @property
    def ok(self) -> bool:
        """Not if all were pruned, which takes a metric that was never finite."""
        states = {result.state for result in self}
        return states <= set(RAN_WELL) and states != {TrialState.PRUNED}

    @property
    def best(self) -> TrialResult | None:
        """The best trial that succeeded and reported the metric; of the best group, if any."""
        return next(self._scored(), None)

    @property
    def no_winner(self) -> str:
        """Why its values cannot be compared, and the command that settles it. Else empty."""
        return self._no_winner

    def warnings(self) -> list[str]:
        """Why the ranking may be wrong."""
        found = ranking_warnings(self.address, self.metric, self._trials).values()
        return list(dict.fromkeys(filter(None, [self.no_winner, *found])))

    def contenders(self) -> list[str]:
        """The series between which nothing decides."""
        tied = (result.series for result in self if result.series[1:])
        return list(dict.fromkeys(name for names in tied for name in names))

    def notes(self) -> list[str]:
        """Which series ranks, where the metric's name stands for several, and who else is first."""
        text = "" if self.no_winner else choice_text(self.address, self.metric, self._trials)
        return list(filter(None, [text, self._tie_text()]))

    def check_whole(self, purpose: str) -> None:
        """Raises if only the head of the ranking is at hand."""
        if self.omitted:
            raise ClusterToolError(
                f"Only {len(self):,} of {len(self) + self.omitted:,} trials of {self.address} are "
                f"here, and {purpose} needs all. To rent the master for a few minutes and bring "
                f"them: fab results --name {self.address} --collect"
            )

    def partial(self) -> Results:
        """The trials at hand, for a caller who knows that `omitted` more are missing."""
        head = copy.copy(self)
        head.omitted = 0
        return head

    def group_of(self, result: TrialResult) -> Group | None:
        return self._group_of.get(result.trial)

    def only(self, trial: str) -> Results:
        """One trial, which keeps its whole group."""
        chosen = [t for t in self if t.trial == trial]
        one = Results(self.sweep, self.metric, chosen, address=self.address)
        one.repeat_over, one._group_of = self.repeat_over, self._group_of
        one._no_winner, one._trials = self.no_winner, chosen
        one.groups = [group for group in map(self.group_of, one) if group]
        return one

    def standing(self, result: TrialResult) -> dict[str, Any]:
        """What ranks it, as JSON and CSV give it."""
        fields, group = fields_of(result.ranked(self.metric)), self.group_of(result)
        if group:
            fields |= {"mean": group.mean, "spread": group.spread, "repeats": group.count}
        if self.has_candidates:
            values = {full_name(one.series): one.reading for one in result.candidates}
            fields["series"] = full_name(result.series[0]) if len(result.series) == 1 else None
            fields["candidates"] = {name: one.value for name, one in values.items() if one}
        return fields

    def best_per(self, parameter: str) -> dict[str, TrialResult]:
        """The best trial for each value of the parameter that has a winner, by the value's text."""
        leaders = self._leaders_per(parameter).items()
        return {value: best for value, best in leaders if not self._why_no_winner(best, parameter)}

    def no_winner_per(self, parameter: str) -> str:
        """Why one of the parameter's values has no winner, though it has results. Else empty."""
        found = (
            self._why_no_winner(best, parameter) for best in self._leaders_per(parameter).values()
        )
        return self.no_winner or next(filter(None, found), "")

    def _why_no_winner(self, leader: TrialResult, parameter: str) -> str:
        group, among = self.group_of(leader), f"{parameter}={leader.setting[parameter].text}"
        leaders = group.trials if group else [leader]
        return crashed_leader_text(self.address, self.metric, leaders, among)

    def _leaders_per(self, parameter: str) -> dict[str, TrialResult]:
        self.check_whole(f"the best for each `{parameter}`")
        best: dict[str, TrialResult] = {}
        for result in self._scored():
            if parameter in result.setting:
                best.setdefault(result.setting[parameter].text, result)
        return best

    def parameter_names(self) -> list[str]:
        return list(dict.fromkeys(name for result in self for name in result.setting))

    def varying_parameters(self) -> list[str]:
        constants = constants_of([result.setting for result in self])
        return [name for name in self.parameter_names() if name not in constants]

    def records(self) -> list[dict[str, Any]]:
        """Flat rows with the same keys, for a data frame or a CSV file."""
        self.check_whole("a table")
        names = self.parameter_names()
        metrics = list(dict.fromkeys(name for result in self for name in result.metrics))
        own = ("trial", "state", "attempts", "node", "seconds", "code")
        return [
            flatten(
                {key: getattr(result, key) for key in own} | {"state": str(result.state)},
                {name: result.params.get(name) for name in names},
                {name: result.metrics.get(name) for name in metrics},
                {f"ranked.{key}": v for key, v in self.standing(result).items() if self.metric},
            )
            for result in self
        ]

    def _tie_text(self) -> str:
        if not (self.metric and (best := self.best)):
            return ""
        if self.groups:
            ranks = [_group_rank(group, self.metric) for group in self.groups]
            count, who, what = ranks.count(ranks[0]), "settings", f"mean `{self.metric.name}`"
        else:
            scores = [result.score(self.metric) for result in self._scored()]
            count, who, what = scores.count(scores[0]), "trials", f"`{self.metric.name}`"
        text = f"{count:,} {who} tie for the best {what}. `--best` takes trial {best.trial}."
        return text if count > 1 else ""

    def _scored(self) -> Iterator[TrialResult]:
        compared = [] if self.no_winner else self._trials
        succeeded = (result for result in compared if result.state is TrialState.SUCCEEDED)
        return (result for result in succeeded if result.score(self.metric) is not None)


def flatten(
    own: dict[str, Any],
    params: dict[str, Any],
    metrics: dict[str, Any],
    last: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """One row. A name that is taken gets a prefix: a printed `lr` becomes `metric.lr`."""
    row, last = dict(own), last or {}
    for prefix, values in (("param", params), ("metric", metrics)):
        row |= {f"{prefix}.{n}" if n in row or n in last else n: v for n, v in values.items()}
    return row | last
