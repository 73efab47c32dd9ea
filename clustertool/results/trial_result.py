"""One trial's result: its state, its attempts, and the value that ranks it."""

from __future__ import annotations

import math
from typing import Any

from msgspec import Struct

from clustertool.model.plan import Metric
from clustertool.model.space import Setting, typed
from clustertool.model.sweeps import SlurmJob, TrialState
from clustertool.results.series import (
    SeriesOption,
)
from clustertool.results.summary import MetricValue


class Candidate(Struct, frozen=True):
    """A series that the metric's name may stand for, in one trial."""

    option: SeriesOption
    last: float
    reading: MetricValue | None  # None while a bar has only a draft of it
    nulls: int = 0  # the closing ones that void it

    @property
    def series(self) -> str:
        return self.option.series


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
