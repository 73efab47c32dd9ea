"""Trials' results, ranked."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, overload

from msgspec import Struct

from clustertool.model.plan import Metric
from clustertool.model.space import Setting, constants_of, texts, typed
from clustertool.model.sweeps import RAN_WELL, Attempt, Pulse, SlurmJob, Trial, TrialState
from clustertool.results.lineage import superseded_attempts
from clustertool.results.series import full_name
from clustertool.results.series_choice import (
    Candidate,
    candidates_of,
    ranked_alike,
    ranked_in,
    tier_of,
)
from clustertool.results.summary import MetricSummary, MetricValue, fields_of, last_values_of
from clustertool.results.warnings import (
    choice_text,
    crashed_leader_text,
    no_winner_text,
    ranking_warnings,
)


class AttemptSummary(Struct, frozen=True):
    number: int
    node: str
    seconds: float | None
    checkpoint: str  # what it resumed from, within the trial's folder; empty for a fresh start
    outcome: str  # why it ended, or "running"
    notes: tuple[str, ...]
    nodes: tuple[str, ...] = ()  # by rank; `node` is the first
    job: str | None = None  # Slurm's id


class TrialResult(Struct, frozen=True, kw_only=True):
    trial: str
    setting: Setting
    state: TrialState
    attempts: int
    node: str | None
    metrics: dict[str, float]  # the last values, across attempts that resumed
    reason: str = ""
    seconds: float | None = None
    code: str | None = None
    earlier_code: tuple[str, ...] = ()  # other versions, whose training it went on from
    log_tail: str = ""
    log_rank: int = 0  # whose log that is the end of
    history: list[AttemptSummary] = []
    quiet_since: float | None = None  # set while it runs and is unusually quiet
    reading: MetricValue | None = None  # of the sweep's metric: its last or its best value
    candidates: tuple[Candidate, ...] = ()  # the series that its name may stand for, best first
    series: tuple[str, ...] = ()  # the one that ranks it; or several, if nothing tells which
    metric: str = ""  # that name
    kinds: tuple[str, ...] = ()  # of the lines that the first release read as one series
    job: SlurmJob | None = None  # on Slurm, while it runs or waits
    is_waiting: bool = False  # its state is `running`, but that job has not started
    unread: str = ""  # why some of what it reported is not known
    doubted_crash: str = ""  # it succeeded, but a part of it crashed, which may have gone unhandled

    @classmethod
    def blank(cls) -> TrialResult:
        return cls(trial="", setting={}, state=TrialState.QUEUED, attempts=0, node=None, metrics={})

    @property
    def params(self) -> dict[str, Any]:
        return typed(self.setting)

    @property
    def all_code(self) -> str:
        """Each version that had a part in its value, in order."""
        return "+".join([*self.earlier_code, self.code or ""])

    def ranked(self, metric: Metric | None) -> MetricValue | None:
        """The value that ranks it under its sweep's metric, and the step that this comes from."""
        if not metric or metric.name not in self.metrics:
            return None
        return self.reading or MetricValue(self.metrics[metric.name])

    def score(self, metric: Metric | None) -> float | None:
        """Lower is better; None if the metric is missing or is not a finite number."""
        reading = self.ranked(metric)
        if not (metric and reading and math.isfinite(reading.value)):
            return None
        return reading.value if metric.goal == "minimize" else -reading.value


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


def result_of(
    trial: Trial,
    setting: Setting,
    attempts: list[tuple[Attempt, MetricSummary]],
    metric: Metric | None,
) -> TrialResult:
    """From its attempts, in order."""
    summaries: list[MetricSummary] = []  # since it last started afresh
    history = []
    aside = superseded_attempts([attempt for attempt, _ in attempts]) if attempts[2:] else set()
    line = [attempt for attempt, _ in attempts if attempt.number not in aside]
    for attempt, summary in attempts:
        pulse = attempt.pulse or Pulse()
        has_part = (
            summary.series or summary.drafts or (attempt.pulse and attempt is attempts[-1][0])
        )
        if has_part and attempt.number not in aside:
            if attempt.pulse and not pulse.stamp:
                summaries = []
            summaries.append(summary)
        seconds = None if attempt.seconds is None else round(attempt.seconds, 3)
        outcome = attempt.outcome or ("waiting" if attempt.is_waiting else "running")
        history.append(
            AttemptSummary(
                attempt.number,
                attempt.hosts[0],
                seconds,
                pulse.checkpoint,
                outcome,
                pulse.notes,
                tuple(attempt.hosts),
                (attempt.job and attempt.job.id) or None,
            )
        )
    last = attempts[-1][0] if attempts else None
    is_running = trial.state is TrialState.RUNNING
    unread = next((summary.unread for _, summary in attempts if summary.unread), "")
    metrics, kinds = last_values_of(summaries), []
    candidates: tuple[Candidate, ...] = ()
    if metric and any(summary.is_stale(metric) for summary in summaries):
        metrics.pop(metric.name, None)  # what the old pattern matched must not pass for it
        unread = "the sweep's `metric` has changed, and its log has not been read again"
    elif metric:
        candidates = candidates_of(summaries, metric)
        kinds = [kind for summary in summaries for kind in summary.kinds(metric.name)]
    result = TrialResult(
        trial=trial.id,
        setting=setting,
        state=trial.state,
        attempts=trial.attempts,
        node=last.hosts[0] if last and not last.is_waiting else None,
        metrics=metrics,
        reason=trial.reason,
        log_rank=last.end.rank if last and last.end else 0,
        seconds=round(sum(a.seconds or 0 for a in history), 3) if last and not is_running else None,
        code=last.code.version if last else None,
        earlier_code=_earlier_code(line) if line[1:] else (),
        log_tail=last.end.tail if last and last.end else "",
        history=history,
        quiet_since=last.pulse.quiet_since if last and last.pulse and is_running else None,
        candidates=candidates,
        metric=metric.name if metric else "",
        kinds=tuple(dict.fromkeys(kinds)),
        job=last.job if last and is_running else None,
        is_waiting=bool(last and is_running and last.is_waiting),
        unread=unread,
        doubted_crash=last.end.doubted_crash if last and last.end else "",
    )
    return ranked_in(result, tier_of([result]))


def _earlier_code(attempts: list[Attempt]) -> tuple[str, ...]:
    """An attempt had a part in the result if the next one resumed from a newer save than it did."""
    begun = [(attempt.code.version, attempt.pulse.stamp) for attempt in attempts if attempt.pulse]
    versions: list[str] = []
    for (version, own_stamp), (_, stamp) in itertools.pairwise(begun):
        versions = (versions + [version] * (stamp != own_stamp)) if stamp else []
    return tuple(one for one in dict.fromkeys(versions) if one != attempts[-1].code.version)


def _groups(ranked: list[TrialResult], metric: Metric | None, repeat_over: str) -> list[Group]:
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
        trials = ranked_alike(trials)
        self._no_winner = no_winner_text(self.address, metric, trials)

        def rank(result: TrialResult) -> tuple[bool, bool, float]:
            # A run that broke off never outranks one that finished.
            score = result.score(metric)
            return score is None, result.state is not TrialState.SUCCEEDED, score or 0

        self._trials = list(trials) if self.no_winner else sorted(trials, key=rank)
        self.groups = _groups(self._trials, metric, repeat_over) if repeat_over else []
        if not self.no_winner:
            self.groups.sort(key=lambda group: _group_rank(group, metric))
            leaders = self.groups[0].trials if self.groups else self._trials[:1]
            self._no_winner = crashed_leader_text(self.address, metric, leaders)
            if self.no_winner:
                self._trials = list(trials)
                self.groups = _groups(self._trials, metric, repeat_over) if repeat_over else []
        self._has_candidates = any(result.candidates[1:] for result in trials)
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
        if self._has_candidates:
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
