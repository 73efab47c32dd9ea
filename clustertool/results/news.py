"""What has happened since the user last looked. No I/O, no clock.

A look is remembered by what it showed, and not by a time or a position in the store. So clocks
need not agree, a store may be restored or moved, and what a stale replica lacked is still news.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from clustertool.model.cluster_events import ClusterEvent, EventKind
from clustertool.model.cost import Cost
from clustertool.model.sweeps import UNFINISHED, SweepRecord, SweepStage, TrialState
from clustertool.results.advice import Advice
from clustertool.results.ranking import Results
from clustertool.results.troubles import Failures, Interruption, InterruptionKind, Troubles

SAME_SHUTDOWN_S = 3600  # from its beginning to the master's last word, both by the master's clock
# Of the others, the sweeps' own state tells, also in a store that has no events.
ANNOUNCED = (
    EventKind.SHUTDOWN,
    EventKind.BUDGET,
    EventKind.NEEDS_LOGIN,
    EventKind.STALLED,
    EventKind.PAUSED,
    EventKind.RECLAIMED,
)


class SeenSweep(Struct, frozen=True):
    version: str = ""  # while that stays, it has no news
    marks: frozenset[str] = frozenset()


class Look(Struct, frozen=True):
    """What has been shown."""

    at: float | None = None  # by this machine's clock, and only ever printed
    sweeps: dict[str, SeenSweep] = {}
    events: frozenset[str] = frozenset()

    def joined(self, later: Look) -> Look:
        sweeps = {
            key: SeenSweep(one.version, one.marks | self.sweeps.get(key, one).marks)
            for key, one in later.sweeps.items()
        }
        return Look(later.at or self.at, self.sweeps | sweeps, self.events | later.events)


class Winner(Struct, frozen=True):
    trial: str
    params: dict[str, Any]
    varied: dict[str, str]  # the parameters that set it apart, as they were written
    metric: str
    value: float
    mean: float | None = None  # with `repeat_over`: of its setting, which is what ranks it
    repeats: int | None = None


class Outcome(Struct, frozen=True):
    """Of a sweep that has ended."""

    best: Winner | None
    no_winner: str
    warnings: list[str] = []


class FailureNews(Struct, frozen=True):
    state: TrialState
    cause: str
    count: int  # all that have ended so, also before the last look
    trial: str  # an example
    advice: Advice | None = None


class SweepNews(Struct, frozen=True, kw_only=True):
    name: str
    address: str  # what `--name` takes for this version
    counts: dict[TrialState, int]
    ended: bool
    paused: str = ""  # why
    failures: list[FailureNews] = []
    hook_failures: list[str] = []
    # Once it has ended:
    best: Winner | None = None
    no_winner: str = ""  # why
    warnings: list[str] = []  # why the ranking may be wrong


class InterruptionNews(Struct, frozen=True):
    kind: InterruptionKind
    nodes: list[str]
    trials: int
    cause: str  # of the last one


class News(Struct, frozen=True, kw_only=True):
    """False if nothing has happened."""

    since: float | None = None  # None if this machine has never looked
    sweeps: list[SweepNews] = []  # the latest last
    interruptions: list[InterruptionNews] = []
    masters_reclaimed: int = 0
    events: list[ClusterEvent] = []  # shutdowns, the budget, refused logins, stalls and pauses
    spent_usd: float | None = None  # since launch
    on_demand_usd: float | None = None
    look: Look = field(default_factory=Look)  # what `mark_seen` remembers

    def __bool__(self) -> bool:
        return bool(self.sweeps or self.interruptions or self.masters_reclaimed or self.events)


class SweepChanges(Struct, frozen=True):
    """What of one sweep's present state the user has not been shown."""

    has_ended: bool
    is_worth_telling: bool
    failures: list[Failures]
    interruptions: list[Interruption]
    seen: SeenSweep  # once it has been shown


def key_of(sweep: SweepRecord) -> str:
    """Another cluster of the same name may have had a sweep of the same name."""
    return f"{sweep.name} {sweep.submitted!r}"


def version_of(sweep: SweepRecord, progress: str) -> str:
    ending, search = sweep.ending, sweep.search
    facts = (bool(sweep.paused), ending.round, ending.stage.value, search.undrawn, search.state)
    return " ".join([progress, *map(str, facts)])


def changes_of(
    sweep: SweepRecord,
    counts: dict[TrialState, int],
    progress: str,
    troubles: Troubles,
    seen: SeenSweep,
) -> SweepChanges:
    has_ended = not any(counts.get(state) for state in UNFINISHED)
    turns = (
        {f"ended {progress}"} if has_ended else {f"paused {progress}"} if sweep.paused else set()
    )
    if sweep.ending.failures and sweep.ending.stage is SweepStage.OVER:
        turns.add(f"hooks {sweep.ending.round}")
    has_turned = bool(turns - seen.marks)
    # Its end, or its pause, comes with every cause, so that the counts add up.
    failures = [one for one in troubles.failures if has_turned or set(one.latest) - seen.marks]
    cut_short = {f"{one.trial}.{one.attempt} cut": one for one in troubles.interruptions}
    marks = turns.union(cut_short, *(one.latest for one in troubles.failures))
    return SweepChanges(
        has_ended,
        has_turned or bool(failures),
        failures,
        [one for mark, one in cut_short.items() if mark not in seen.marks],
        SeenSweep(version_of(sweep, progress), frozenset(marks)),
    )


def outcome_of(results: Results) -> Outcome:
    best, why = winner_of(results)
    return Outcome(best, why, [text for text in results.warnings() if text != why])


def winner_of(results: Results) -> tuple[Winner | None, str]:
    """Or else why there is none."""
    best, metric = results.best, results.metric
    if not metric:
        return None, "It has no `metric` to rank by."
    if not (best and (reading := best.ranked(metric))):
        return None, results.no_winner or f"No trial succeeded and reported `{metric.name}`."
    names = [name for name in results.varying_parameters() if name != results.repeat_over]
    varied = {name: best.setting[name].text for name in names if name in best.setting}
    group = results.group_of(best)
    mean, repeats = (group.mean, group.count) if group else (None, None)
    return Winner(best.trial, best.params, varied, metric.name, reading.value, mean, repeats), ""


def summed_up(cut_short: list[tuple[str, Interruption]]) -> list[InterruptionNews]:
    """Each comes with its sweep's name."""
    found = []
    for kind in InterruptionKind:
        if alike := [(sweep, one) for sweep, one in cut_short if one.kind is kind]:
            nodes = list(dict.fromkeys(one.node for _, one in alike))
            trials = len({(sweep, one.trial) for sweep, one in alike})
            found.append(InterruptionNews(kind, nodes, trials, alike[-1][1].cause))
    return found


def with_reclaims(known: list[InterruptionNews], nodes: list[str]) -> list[InterruptionNews]:
    """Those nodes were reclaimed, whether or not that interrupted a trial."""
    if not nodes:
        return known
    kind = InterruptionKind.RECLAIMED
    busy = next((one for one in known if one.kind is kind), InterruptionNews(kind, [], 0, ""))
    reclaims = replace(busy, nodes=list(dict.fromkeys(busy.nodes + nodes)))
    return [reclaims, *(one for one in known if one is not busy)]


def announced(events: Iterable[ClusterEvent]) -> list[ClusterEvent]:
    return [
        # Without the end of the log, which the sweep's failures quote.
        replace(event, cause=event.cause.partition("\n")[0]) if is_pause else event
        for event in events
        for is_pause in [event.kind is EventKind.PAUSED]
        if event.kind in ANNOUNCED and (is_pause or not event.trial)
        if not (event.kind is EventKind.BUDGET and event.ends_cluster)  # its shutdown says so
    ]


def with_own_shutdown(events: list[ClusterEvent], cost: Cost | None) -> list[ClusterEvent]:
    """The cloud knows of it even where the master's last events are out of reach."""
    if not (cost and cost.stopped and (at := cost.stopped_at)):
        return events
    if any(e.kind is EventKind.SHUTDOWN and 0 <= at - e.at < SAME_SHUTDOWN_S for e in events):
        return events
    stop = ClusterEvent(key=f"stopped {at!r}", kind=EventKind.SHUTDOWN, at=at, cause=cost.stopped)
    return [*events, stop]
