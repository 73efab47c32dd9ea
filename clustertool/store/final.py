"""Take the final results from a master's store, and lay them over a replica that is behind."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.model.cluster_events import ClusterEvent
from clustertool.model.plan import Metric
from clustertool.model.sweeps import RAN_WELL, Attempt, SweepRecord, TrialState
from clustertool.results.final import (
    FinalResults,
    FinalSweep,
    bare_record,
    ranking_of,
    unless_unread,
)
from clustertool.results.news import announced
from clustertool.results.ranking import Results
from clustertool.results.trial_result import TrialResult
from clustertool.results.troubles import Troubles
from clustertool.store.records import Store
from clustertool.store.schema import check_not_lost, explained

LAST_EVENTS = 500


class FinalStore(Store):
    """It reads the sweeps in `behind` from the final results, which have no curves or attempts."""

    def __init__(
        self, path: Path, final: FinalResults | None = None, behind: Collection[str] = ()
    ) -> None:
        super().__init__(path)
        self._events = final.events if final else []
        sweeps = final.sweeps if final else []
        self._records = [one.record for one in sweeps]
        self._final = {one.record.name: one for one in sweeps if one.record.name in behind}

    def take_final_results(self) -> FinalResults:
        sweeps = [self._final_sweep(record) for record in self.sweeps()]
        return FinalResults(sweeps, announced(event for _, event in self.events())[-LAST_EVENTS:])

    def sweeps_behind(self, final: FinalResults) -> list[str]:
        known = {record.name: self.fingerprint(record) for record in self.sweeps()}
        return [s.record.name for s in final.sweeps if known.get(s.record.name) != s.fingerprint]

    def sweeps(self) -> list[SweepRecord]:
        known = {record.name: record for record in super().sweeps()}
        for last in self._records:
            name, own = last.name, known.get(last.name)
            if own and name not in self._final:  # all its trials are here, and its hooks may not be
                last = replace(own, ending=last.ending)
            elif own and own.submitted == last.submitted:
                plan = replace(own.plan, metric=last.plan.metric)
                last = replace(last, plan=plan, code=own.code, files_deleted=own.files_deleted)
            known[name] = last
        return sorted(known.values(), key=lambda record: record.submitted)

    def counts(self, sweep: str) -> dict[TrialState, int]:
        return self._final[sweep].counts if sweep in self._final else super().counts(sweep)

    def unfinished(self) -> dict[str, int]:
        return {name: n for name, n in super().unfinished().items() if name not in self._final}

    def running(self) -> list[Attempt]:
        return [attempt for attempt in super().running() if attempt.sweep not in self._final]

    def trial_ids(self, sweep: str) -> list[str]:
        final = self._final.get(sweep)
        return [result.trial for result in final.trials] if final else super().trial_ids(sweep)

    def results(
        self,
        sweep: str,
        trial: str | None = None,
        state: TrialState | None = None,
        eventful: bool = False,
        limit: int | None = None,
    ) -> list[TrialResult]:
        if sweep not in self._final:
            return super().results(sweep, trial, state, eventful, limit)
        found = (
            one
            for one in self._final[sweep].trials
            if trial in (None, one.trial) and state in (None, one.state)
            if not eventful or one.attempts > (one.state in RAN_WELL)
        )
        return list(itertools.islice(found, limit))

    def ranking(self, sweep: str) -> Results:
        final = self._final.get(sweep)
        return ranking_of(final, self.address(sweep)) if final else super().ranking(sweep)

    def progress_mark(self, sweep: str) -> str:
        return self._final[sweep].progress if sweep in self._final else super().progress_mark(sweep)

    def revision(self, sweep: SweepRecord) -> str:
        final = self._final.get(sweep.name)
        return f"final {final.fingerprint}" if final else super().revision(sweep)

    def troubles(self, sweep: str) -> Troubles:
        return self._final[sweep].troubles if sweep in self._final else super().troubles(sweep)

    def stale(self, sweep: str) -> tuple[list[Attempt], list[Attempt]]:
        return ([], []) if sweep in self._final else super().stale(sweep)

    def events(self, after: int = 0, since: float = 0) -> list[tuple[int, ClusterEvent]]:
        known = super().events()
        keys = {event.key for _, event in known}
        more = enumerate((e for e in self._events if e.key not in keys), self.events_end() + 1)
        return [(place, e) for place, e in [*known, *more] if place > after and e.at >= since]

    def read_again(self, sweep: SweepRecord, metric: Metric | None, rows: dict[str, str]) -> None:
        if sweep.name in self._final:
            raise ClusterToolError(
                f"Only the ranking of {sweep.name} is here, and not what its trials reported. "
                "First: fab results --collect"
            )
        own = next(record for record in super().sweeps() if record.name == sweep.name)
        super().read_again(own, metric, rows)

    def _final_sweep(self, record: SweepRecord) -> FinalSweep:
        name, troubles = record.name, self.troubles(record.name)
        examples = {failures.trial for failures in troubles.failures}
        final = FinalSweep(
            bare_record(record),
            self.counts(name),
            self.progress_mark(name),
            self.fingerprint(record),
            troubles,
            [t if t.trial in examples else replace(t, log_tail="") for t in self.results(name)],
        )
        return unless_unread(final, self.address(name)) if any(self.stale(name)) else final


@contextlib.contextmanager
def opened_final(
    path: Path, final: FinalResults | None = None, behind: Collection[str] = ()
) -> Iterator[FinalStore]:
    """As `opened` does."""
    check_not_lost(path)
    source = path if path.exists() else Path(":memory:")
    with explained(path), contextlib.closing(FinalStore(source, final, behind)) as store:
        yield store
        store.commit()
