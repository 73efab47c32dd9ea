"""A submitted sweep, as the library shows it."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from clustertool.api import trial_files
from clustertool.api.versions import freeze
from clustertool.errors import ClusterToolError, InputError, suggest
from clustertool.model.plan import Metric, SweepPlan
from clustertool.model.sweep_names import address_of
from clustertool.model.sweep_versions import code_changes, with_added_data, with_known_version
from clustertool.model.sweeps import (
    FINAL,
    RESUMABLE,
    UNFINISHED,
    Attempt,
    SweepRecord,
    SweepStage,
    TrialState,
)
from clustertool.nodes.trial_files import Fetched, LogChunk
from clustertool.providers.base import Provider
from clustertool.providers.save_results import folder_here
from clustertool.results.advice import Advice
from clustertool.results.curves import Curve, Stretch
from clustertool.results.lineage import by_trial
from clustertool.results.ranking import Results, TrialResult, flatten
from clustertool.results.status import SweepStatus, SweepUpdate
from clustertool.results.warnings import ranking_warnings
from clustertool.scheduler.retries import is_own_failure
from clustertool.scheduler.wait_reasons import WaitStatus
from clustertool.store.cluster_state import RESULTS_FOLDER
from clustertool.store.records import Store
from clustertool.supervisor import protocol as r
from clustertool.supervisor.client import NotLaunchedError

FOLLOW_S = 0.2
WARNED_OF = 300  # trials of each state that `status` looks at; `results` looks at all


class Sweep:
    """Get one from `Cluster.submit` or `Cluster.sweep`."""

    def __init__(self, provider: Provider, name: str, journal_start: int | None = None) -> None:
        self.name = name
        self.notices: list[str] = []  # what submitting it did, and what looks wrong
        context = provider.context
        self._provider, self._context = provider, context
        self._journal_start = journal_start
        self._tried: set[str] = set()  # attempts that it has tried to read again

    def __repr__(self) -> str:
        return f"<Sweep {self.name}>"

    @property
    def address(self) -> str:
        """What to give as `--name` for this version alone: `b@1`, once there is a `b-2`."""
        self._context.hosting.refresh()
        with self._context.store() as store:
            return store.address(self.name)

    @property
    def plan(self) -> SweepPlan:
        """How its trials are chosen, run and judged."""
        self._context.hosting.refresh()
        return self._record().plan

    @property
    def metric(self) -> Metric | None:
        return self.plan.metric

    def status(self, history: bool = False) -> SweepStatus:
        self._context.hosting.refresh()
        status = self._stored_status(False)
        if not (status.goes_on or status.shuts_down):
            return self._stored_status(True) if history else status
        try:
            progress = self._context.hosting.client.ask(r.GetProgress(self.name), WaitStatus)
        except NotLaunchedError as error:
            progress = WaitStatus("", [str(error)], stuck=True)
        except ClusterToolError:
            if status.goes_on:  # else it is only shutting down
                raise
            return self._stored_status(True) if history else status
        self._context.hosting.refresh()  # again, so that a replica is no older than that answer
        status = self._stored_status(history)
        if not status.goes_on:
            return status
        advice = self._advice() if history and progress.paused else []
        return replace(status, **asdict(progress), advice=advice)

    def advice(self) -> list[Advice]:
        """What to do about the trials that failed, for each of the commonest causes."""
        self._context.hosting.refresh()
        return self._advice()

    def _advice(self) -> list[Advice]:
        from clustertool.api.advice import advise

        with self._context.store() as store:
            failed = store.results(self.name, state=TrialState.FAILED)
        last = self._last_attempts() if failed else []
        ends = {one.trial: one.end for one in last if one.end and is_own_failure(one, one.end)}
        own = [(result, ends[result.trial]) for result in failed if result.trial in ends]
        return advise(self._context.config, self._record().plan, own)

    def follow(self) -> Iterator[SweepUpdate]:
        """Updates, until the sweep ends or can go no further by itself."""
        self.read_again()
        metric, said = self._record().plan.metric, set[str]()
        with self._context.store() as store:
            position = store.journal_end() if self._journal_start is None else self._journal_start
            while True:
                status = self.status()
                notes = store.notes(self.name, position)
                position = self._journal_start = notes[-1][0] if notes else position
                trials = dict.fromkeys(note.trial for _, note in notes)
                results = {trial: store.results(self.name, trial)[0] for trial in trials}
                if any(one.unread and one.state not in UNFINISHED for one in results.values()):
                    results = {one.trial: one for one in self.results() if one.trial in trials}
                found = ranking_warnings(status.address, metric, list(results.values()))
                warnings = [text for kind, text in found.items() if kind not in said]
                said.update(found)
                yield SweepUpdate(
                    status, [(note, results[note.trial]) for _, note in notes], warnings
                )
                if not status.goes_on:
                    return
                time.sleep(FOLLOW_S)

    def wait(self, timeout_s: float | None = None) -> Results:
        """Returns when it ends or can go no further; `ok` tells whether every trial succeeded."""
        began = time.monotonic()
        while (status := self.status()).goes_on:
            if timeout_s is not None and time.monotonic() - began > timeout_s:
                raise TimeoutError(f"{self.name} has {status.unfinished} unfinished trials")
            time.sleep(FOLLOW_S)
        return self.results()

    def results(self, trial: str | None = None) -> Results:
        self.read_again()
        with self._context.store() as store:
            chosen = self._find(trial)
            results = store.ranking(self.name)
        return results.only(chosen) if chosen else results

    def set_metric(self, metric: Metric) -> Results:
        """Rank by this from now on, also after shutdown. Logs are read again where need be."""
        from clustertool.api import metrics

        self._tried.clear()
        self._context.hosting.refresh()
        metrics.set_metric(self._provider, self._record(), metric)
        results = self.results()
        trial_files.rewrite_tables(self._context, self._record(), results)
        return results

    def curves(self) -> list[Curve]:
        """What each trial reported, joined across its attempts, best trial first."""
        return list(self._curves(self.results()))

    def history(self) -> list[dict[str, Any]]:
        """A flat row for each line of metrics, with its trial and parameters."""
        return [
            flatten({"trial": curve.result.trial, "seconds": seconds}, curve.result.params, values)
            for curve in self.curves()
            for seconds, values in curve.points
        ]

    def folder(self, root: str | os.PathLike[str] = RESULTS_FOLDER) -> Path:
        """Its own folder under `root`, which is made: `SWEEP`, unless another cluster has that."""
        self._context.hosting.refresh()
        return folder_here(self._context, self._record(), Path(root).expanduser())

    def plot(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Draw the loss curves to a PNG."""
        from clustertool.report.plot import draw_curves

        target = Path(path or self.folder() / "loss-curve.png")
        draw_curves(self.name, self.curves(), self._record().plan, target)
        return target

    def report(self, output: str | os.PathLike[str] | None = None) -> Path:
        """Write one HTML file that works offline. `output` is an .html file, or its folder."""
        from clustertool.api.report import target_of, write_page

        target, results = target_of(self.folder() if output is None else output), self.results()
        write_page(self._provider, self._record(), results, self._curves(results), target)
        return target

    def logs(
        self, trial: str | None = None, follow: bool = False, rank: int = 0
    ) -> Iterator[LogChunk]:
        self._context.hosting.refresh()
        chosen = self._find(trial)
        if rank:
            self._check_rank(rank)

        def goes_on() -> bool:
            if not follow:
                return False
            status = self.status()
            if rank:  # its ranks are known only once it has begun
                self._check_rank(rank)
            if status.stuck:
                return False
            return bool(self._count(chosen, *UNFINISHED) if chosen else status.unfinished)

        return trial_files.read_logs(self._provider, self._record(), chosen, rank, goes_on)

    def fetch(
        self,
        trial: str | None = None,
        best: bool = False,
        output: str | os.PathLike[str] | None = None,
    ) -> list[Fetched]:
        """Bring trials' files into a folder each, under `output`."""
        if best and trial:
            raise InputError("--best and --trial are both given. Keep one of them.")
        if not best:
            self._context.hosting.refresh()
        chosen = self._best().trial if best else self._find(trial)
        folder = Path(output).expanduser() if output else None
        return trial_files.fetch(self._provider, self._record(), chosen, folder)

    def cancel(self, trial: str | None = None) -> int:
        """Stop what runs and drop what is queued. Returns how many trials that was."""
        self._context.hosting.refresh()
        chosen = self._find(trial)
        count = self._count(chosen, *UNFINISHED)
        if count:
            self._context.hosting.client.tell(r.Cancel(self.name, [chosen] if chosen else None))
            left = self._context.wait_until_stopped(
                lambda attempt: attempt.sweep == self.name and chosen in (None, attempt.trial)
            )
            if left:
                raise ClusterToolError(
                    f"{left[0].node}: trial {left[0].trial} has not stopped yet. See: fab status"
                )
        return count

    def resume(
        self, trial: str | None = None, new_code: bool = False, rerun_old_code: bool = False
    ) -> int:
        """Queue the unsuccessful trials and failed hooks again, and lift any pause or hold.

        With `rerun_old_code`, those in which other code than the sweep's had a part start over.
        """
        self._context.hosting.refresh()
        provider, context, chosen = self._provider, self._context, self._find(trial)
        count = self._count(chosen, *RESUMABLE)
        status = self.status()
        has_work = count or status.unfinished or status.finishing or status.hook_failures
        if not (has_work or rerun_old_code):
            return 0
        files = provider.check_inputs()
        with context.state.locked():
            record = self._record()
            with context.store() as store:
                settings = [*record.plan.method.bases, *store.settings(self.name).values()]
            frozen = freeze(provider, files, record.plan, settings)
            file_changes = functools.cache(lambda old: context.hosting.differences(old, frozen))
            today = with_known_version(frozen, [record], file_changes)
            code = today if new_code else with_added_data(record.code, today.data or ())
            with context.store() as store:
                self._journal_start = store.journal_end()
                ended = store.results(self.name, chosen) if rerun_old_code else []
            old = [t for t in ended if t.all_code not in ("", code.version)]
            afresh = [t.trial for t in old if t.state not in UNFINISHED]
            changed = code if new_code or code != record.code else None
            request = r.Resume(self.name, [chosen] if chosen else None, changed, afresh)
            context.hosting.client.tell(request)
        if not new_code and code_changes(replace(record, code=code), today, file_changes):
            self.notices = [
                "It keeps the code and data that it was submitted with. To use today's: --new-code"
            ]
        provider.log_in_where_needed()
        return count + sum(t.state in FINAL for t in old)

    def read_again(self) -> None:
        """The logs that were read for another `metric`. `results` and `follow` do this first."""
        self._context.hosting.refresh()
        with self._context.store() as store:
            stale = {attempt.key for attempts in store.stale(self.name) for attempt in attempts}
        if stale - self._tried:
            from clustertool.api import metrics

            problems = metrics.read_again(self._provider, self._record(), self._tried)
            self.notices += [f"A log could not be read again: {text}" for text in problems]

    def read_trial(self, trial: str | None, metric: Metric | None) -> tuple[str, list[Stretch]]:
        """What would be read of a trial: by default, of the best that has started."""
        from clustertool.api import metrics

        chosen = next((result.trial for result in self.results(trial) if result.attempts), None)
        if not chosen:
            raise ClusterToolError("There is no log to read yet.")
        return chosen, metrics.read_trial(self._provider, self._record(), chosen, metric)

    def _curves(self, results: Results) -> Iterator[Curve]:
        """Of the trials that have started, one at a time."""
        with self._context.store() as store:
            yield from (store.curve(self.name, result) for result in results if result.attempts)

    def _stored_status(self, history: bool) -> SweepStatus:
        with self._context.store() as store:
            # In this order, since the last trial's end is what makes the hooks due.
            counts = store.counts(self.name)
            known = store.sweeps()
            record = next(sweep for sweep in known if sweep.name == self.name)
            ending = record.ending
            return SweepStatus(
                self.name,
                counts,
                store.results(self.name, state=TrialState.RUNNING),
                finishing=ending.stage is SweepStage.HOOKS,
                hook_failures=list(dict.fromkeys(ending.failures.values())),
                shuts_down=ending.shuts_down,
                eventful=store.results(self.name, eventful=True) if history else [],
                warnings=_warnings(store, record, counts) if history else [],
                search_ended=record.search.ended,
                address=address_of(self.name, known),
            )

    def _record(self) -> SweepRecord:
        with self._context.store() as store:
            return next(sweep for sweep in store.sweeps() if sweep.name == self.name)

    def _last_attempts(self) -> list[Attempt]:
        with self._context.store() as store:
            return [attempts[-1] for attempts in by_trial(store.attempts(self.name)).values()]

    def _count(self, trial: str | None, *states: TrialState) -> int:
        with self._context.store() as store:
            if trial:
                return int(store.results(self.name, trial)[0].state in states)
            counts = store.counts(self.name)
        return sum(counts.get(state, 0) for state in states)

    def _check_rank(self, rank: int) -> None:
        with self._context.store() as store:
            counts = [sum(a.pulse.ranks) for a in store.attempts(self.name) if a.pulse]
        most = max(counts, default=0) if self._record().plan.gang else 1
        if rank < 0 or 0 < most <= rank:
            raise InputError(f"--rank: {self.name} has no rank {rank}. Its last is {most - 1}.")

    def _best(self) -> TrialResult:
        results = self.results()
        if not results.metric:
            raise InputError(f"{self.name} has no `metric`, so no trial is best. Use --trial.")
        if results.no_winner:
            raise ClusterToolError(results.no_winner)
        if not results.best:
            name = results.metric.name
            raise ClusterToolError(f"No trial of {self.name} has succeeded and reported `{name}`.")
        return results.best

    def _find(self, prefix: str | None) -> str | None:
        if prefix is None:
            return None
        with self._context.store() as store:
            known = store.trial_ids(self.name)
        found = [trial for trial in known if prefix and trial.startswith(prefix)]
        if len(found) > 1:
            raise InputError(f"`{prefix}` starts {len(found)} trials' ids. Give more of the id.")
        if not found:
            raise InputError(f"{self.name} has no trial `{prefix}`. {suggest(prefix, known)}")
        return found[0]


def _warnings(store: Store, sweep: SweepRecord, counts: dict[TrialState, int]) -> list[str]:
    states = [state for state in counts if state is not TrialState.QUEUED and sweep.plan.metric]
    some = [t for state in states for t in store.results(sweep.name, state=state, limit=WARNED_OF)]
    lead = "among its first trials, " * any(counts[state] > WARNED_OF for state in states)
    found = ranking_warnings(store.address(sweep.name), sweep.plan.metric, some)
    return [lead + text for text in found.values()]
