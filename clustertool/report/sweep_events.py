"""The lines that are printed while a sweep is followed."""

from __future__ import annotations

from collections.abc import Iterator

from clustertool.model.plan import Metric
from clustertool.model.sweeps import TrialState
from clustertool.model.text import indented, plain, without_numbers
from clustertool.report.sweeps import change_line, failure_detail
from clustertool.results.status import SweepUpdate


class EventLog:
    """Says each thing once: one error that fifty trials share is shown for the first only."""

    def __init__(self, metric: Metric | None, has_live_view: bool) -> None:
        self._metric = metric
        self._live = has_live_view  # which shows what runs and what waits
        self._errors: set[str] = set()
        self._causes = set[str]()

    def lines(self, update: SweepUpdate) -> Iterator[str]:
        for entry, result in update.changes:
            if entry.reason or not (self._live and entry.state is TrialState.RUNNING):
                yield change_line(entry, result, self._metric)
            error = without_numbers(result.log_tail.rpartition("\n")[2])
            if entry.state is TrialState.FAILED and error not in self._errors:
                self._errors.add(error)
                yield failure_detail(update.status.address, result)
        for warning in update.warnings:
            yield plain(f"Warning: {warning}")
        for job in () if self._live else filter(None, (one.job for one in update.status.running)):
            if job.note and job.note not in self._causes:
                self._causes.add(job.note)
                yield plain(f"{f'job {job.id}' if job.id else 'a job'} waits: {job.note}")
        # When it is stuck, the closing words give the causes.
        for obstacle in () if update.status.stuck else update.status.waiting_for:
            cause = obstacle.partition(": ")[2].partition("\n")[0]
            is_new = cause not in self._causes and obstacle not in update.status.passing
            if is_new and (not self._live or "\n" in obstacle):
                self._causes.add(cause)
                yield indented(f"waiting for {obstacle}").lstrip()
