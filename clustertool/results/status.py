"""A sweep, or the whole cluster, at one moment: what `status` and the live view show."""

from __future__ import annotations

from msgspec import Struct, field

from clustertool.model.cluster_events import DeliveryProblem
from clustertool.model.cost import Cost
from clustertool.model.node import NodeStatus
from clustertool.model.outcomes import Stale
from clustertool.model.plan import Metric
from clustertool.model.scaling import ScalingStatus
from clustertool.model.sweeps import (
    UNFINISHED,
    JournalEntry,
    TrialState,
)
from clustertool.results.advice import Advice
from clustertool.results.eta import Forecast
from clustertool.results.news import News
from clustertool.results.trial_result import TrialResult


class SweepStatus(Struct, frozen=True):
    name: str
    counts: dict[TrialState, int]
    running: list[TrialResult]
    paused: str = ""  # why
    waiting_for: list[str] = []
    passing: list[str] = []  # those of `waiting_for` that are only nodes on their way up
    stuck: bool = False  # nothing runs, and nothing will start until the user acts
    finishing: bool = False  # its `on_finish` is under way
    hook_failures: list[str] = []
    shuts_down: bool = False  # it has asked for the cluster's shutdown
    eventful: list[TrialResult] = []  # with `history`: those that run, or had trouble
    warnings: list[str] = []  # with `history`: why its ranking may be wrong
    search_ended: str = ""  # why it needs no more trials
    advice: list[Advice] = []  # with `history`, while it is paused
    address: str = ""  # what `--name` takes for this version

    @property
    def goes_on(self) -> bool:
        return bool(self.unfinished or self.finishing) and not self.stuck

    @property
    def unfinished(self) -> int:
        return sum(self.counts.get(state, 0) for state in UNFINISHED)


class SweepUpdate(Struct, frozen=True):
    status: SweepStatus
    changes: list[tuple[JournalEntry, TrialResult]]  # since the last update
    warnings: list[str] = []  # about the metric; each comes once


class SweepView(Struct, frozen=True):
    status: SweepStatus
    metric: Metric | None = None
    forecast: Forecast = Forecast()
    elapsed: dict[str, float] = {}  # by running trial, earlier attempts included


class ClusterView(Struct, frozen=True):
    cluster: str
    provider: str
    sweeps: list[SweepView]
    nodes: list[NodeStatus] | None = None  # None until they have been looked at
    cost: Cost | None = None
    problems: list[str] = []
    is_at_rest: bool = False  # the nodes are not looked at again until a trial runs


class ClusterStatus(Struct, frozen=True, kw_only=True):
    name: str
    provider: str
    launched: bool
    nodes: list[NodeStatus]
    missing: dict[str, str]  # the nodes that are wanted but cannot be used yet, and why
    scaling: ScalingStatus = field(default_factory=ScalingStatus)
    sweeps: list[SweepStatus]
    cost: Cost | None  # None where nothing is rented, or with `cost_error`
    cost_error: str
    stale: Stale | None
    news: News = field(default_factory=News)  # since the last look; false if there is none
    notify: list[DeliveryProblem] = []  # the addresses that do not take their messages
