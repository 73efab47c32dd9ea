"""A submitted sweep, as the library shows it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clustertool.api import lookup, trial_files
from clustertool.api.resume import resume
from clustertool.api.status import advice_for, sweep_status
from clustertool.errors import ClusterToolError, InputError
from clustertool.model.plan import Metric, SweepPlan
from clustertool.model.sweeps import UNFINISHED, SweepRecord, TrialState
from clustertool.nodes.trial_files import Fetched, LogChunk
from clustertool.providers.base import Provider
from clustertool.providers.save_results import folder_here
from clustertool.results.advice import Advice
from clustertool.results.curves import AttemptRows, Curve
from clustertool.results.ranking import Results, flatten
from clustertool.results.status import SweepStatus, SweepUpdate
from clustertool.results.warnings import ranking_warnings
from clustertool.store.cluster_state import RESULTS_FOLDER
from clustertool.supervisor import protocol as r

FOLLOW_S = 0.2


class Sweep:
    """Get one from `Cluster.submit` or `Cluster.sweep`."""

    def __init__(self, provider: Provider, name: str, journal_start: int | None = None) -> None:
        self.name = name
        self.notices: list[str] = []  # what submitting it did, and what looks wrong
        self._provider, self._context = provider, provider.context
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

    @property
    def awake_notice(self) -> str:
        """That it stalls while this machine sleeps, and the way out. Empty if it would not."""
        deployment, can = self._context.state.read(), self._context.config.capabilities
        if not deployment or deployment.supervisor_node or can.rents_nodes:
            return ""
        if can.on_this_machine:
            return "Keep this machine awake: the trials run on it."
        return "Keep this machine awake, or set `supervisor: master` and run: fab launch"

    def status(self, history: bool = False) -> SweepStatus:
        return sweep_status(self._context, self.name, history)

    def advice(self) -> list[Advice]:
        """What to do about the trials that failed, for each of the commonest causes."""
        self._context.hosting.refresh()
        return advice_for(self._context, self.name)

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
            lookup.check_rank(self._context, self.name, rank)

        def goes_on() -> bool:
            if not follow:
                return False
            status = self.status()
            if rank:  # its ranks are known only once it has begun
                lookup.check_rank(self._context, self.name, rank)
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
        chosen = lookup.best_trial(self.name, self.results()).trial if best else self._find(trial)
        folder = Path(output).expanduser() if output else None
        return trial_files.fetch(self._provider, self._record(), chosen, folder)

    def cancel(self, trial: str | None = None) -> int:
        """Stop what runs and drop what is queued. Returns how many trials that was."""
        self._context.hosting.refresh()
        chosen = self._find(trial)
        count = self._count(chosen, *UNFINISHED)
        if count:
            self._context.hosting.client.ask(r.Cancel(self.name, [chosen] if chosen else None))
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
        resumed = resume(self._provider, self.name, self._find(trial), new_code, rerun_old_code)
        if not resumed:
            return 0
        self._journal_start = resumed.journal_start
        if resumed.keeps_older_code:
            self.notices = [
                "It keeps the code and data that it was submitted with. To use today's: --new-code"
            ]
        return resumed.trials

    def read_again(self) -> None:
        """The logs that were read for another `metric`. `results` and `follow` do this first."""
        self._context.hosting.refresh()
        with self._context.store() as store:
            stale = {attempt.key for attempts in store.stale(self.name) for attempt in attempts}
        if stale - self._tried:
            from clustertool.api import metrics

            problems = metrics.read_again(self._provider, self._record(), self._tried)
            self.notices += [f"A log could not be read again: {text}" for text in problems]

    def read_trial(self, trial: str | None, metric: Metric | None) -> tuple[str, list[AttemptRows]]:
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

    def _record(self) -> SweepRecord:
        return lookup.sweep_record(self._context, self.name)

    def _count(self, trial: str | None, *states: TrialState) -> int:
        return lookup.count_trials(self._context, self.name, trial, *states)

    def _find(self, prefix: str | None) -> str | None:
        return lookup.find_trial(self._context, self.name, prefix)
