"""The sweeps' results as a master left them, to be read while its store is out of reach. No I/O."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from clustertool.model.cluster_events import ClusterEvent
from clustertool.model.command.template import Command
from clustertool.model.plan import SweepPlan
from clustertool.model.sweeps import RAN_WELL, SweepRecord, TrialState
from clustertool.results.ranking import Results, groups_of
from clustertool.results.series_choice import ranked_alike
from clustertool.results.trial_result import TrialResult
from clustertool.results.troubles import Troubles


class Verdict(Struct, frozen=True):
    """What all of a sweep's trials say, and its best ones alone might not."""

    no_winner: str
    warnings: list[str]
    notes: list[str]
    varying: list[str]
    has_candidates: bool = False


class FinalSweep(Struct, frozen=True):
    record: SweepRecord  # without its commands and variables, which may hold secrets
    counts: dict[TrialState, int]
    progress: str
    fingerprint: str  # tells whether a replica has it all
    troubles: Troubles
    trials: list[TrialResult]  # in the order of their submission; with a verdict, as ranked
    verdict: Verdict | None = None  # if it does not follow from `trials`

    @property
    def omitted(self) -> int:
        return sum(self.counts.values()) - len(self.trials) if self.verdict else 0


class FinalResults(Struct, frozen=True):
    sweeps: list[FinalSweep] = []
    events: list[ClusterEvent] = []


def bare_record(sweep: SweepRecord) -> SweepRecord:
    plan = SweepPlan(Command("", ()), sweep.plan.metric, repeat_over=sweep.plan.repeat_over)
    code = replace(sweep.code, data=None)
    return replace(sweep, plan=plan, code=code, early_failures=None, streaks={}, output="")


def ranking_of(sweep: FinalSweep, address: str = "") -> Results:
    if sweep.verdict:
        return _Leaders(sweep, sweep.verdict, address)
    plan = sweep.record.plan
    return Results(sweep.record.name, plan.metric, sweep.trials, plan.repeat_over, address)


def verdict_of(ranking: Results) -> Verdict:
    remarks = ranking.no_winner, ranking.warnings(), ranking.notes()
    return Verdict(*remarks, ranking.varying_parameters(), ranking.has_candidates)


def unless_unread(sweep: FinalSweep, address: str) -> FinalSweep:
    """For one with reports that only the user's machine can read, so that any trial may win."""
    metric = sweep.record.plan.metric
    ran_well = (trial for trial in sweep.trials if trial.state in RAN_WELL)
    if not (metric and any(trial.unread and trial.score(metric) is None for trial in ran_well)):
        return sweep
    why = (
        f"{address} has no winner yet, because some of what its trials reported has not been read. "
        f"To read it: fab results --name {address} --collect"
    )
    verdict = replace(verdict_of(ranking_of(sweep)), no_winner=why, warnings=[why], notes=[])
    return replace(sweep, trials=ranked_alike(sweep.trials), verdict=verdict)


def leaders_of(sweep: FinalSweep, ranking: Results, verdict: Verdict, count: int) -> FinalSweep:
    """With its best `count` trials. A setting's repeats stay together, since their mean ranks."""
    last = ranking.group_of(ranking[count - 1]) if count < len(ranking) else None
    while last and count < len(ranking) and ranking.group_of(ranking[count]) is last:
        count += 1
    return replace(sweep, trials=ranking[:count], verdict=verdict) if ranking[count:] else sweep


class _Leaders(Results):
    """The head of a ranking. It is not ranked again: alone, it might choose another series."""

    def __init__(self, sweep: FinalSweep, verdict: Verdict, address: str) -> None:
        plan = sweep.record.plan
        super().__init__(sweep.record.name, plan.metric, [], plan.repeat_over, address)
        self._verdict, self._counts, self.omitted = verdict, sweep.counts, sweep.omitted
        self._no_winner, self.has_candidates = verdict.no_winner, verdict.has_candidates
        self._trials = sweep.trials
        if plan.repeat_over:
            self.groups = groups_of(sweep.trials, plan.metric, plan.repeat_over)
            self._follow_groups()

    @property
    def ok(self) -> bool:
        return self._counts.keys() <= set(RAN_WELL) and TrialState.SUCCEEDED in self._counts

    def warnings(self) -> list[str]:
        return self._verdict.warnings

    def notes(self) -> list[str]:
        which = "first" if self.no_winner or not self.metric else "best"
        rest = (
            f"These are the {which} {len(self):,} of {len(self) + self.omitted:,} trials. "
            f"For all: fab results --name {self.address} --collect"
        )
        return self._verdict.notes + [rest] * bool(self.omitted)

    def varying_parameters(self) -> list[str]:
        return self._verdict.varying
