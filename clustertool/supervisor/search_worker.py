"""Run sweeps' searches beside the loop, which must wait for no sampler and no import."""

from __future__ import annotations

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path

from clustertool.errors import ClusterToolError
from clustertool.model.plan import SweepPlan
from clustertool.model.sweeps import TrialState
from clustertool.results.series import Tier
from clustertool.results.series_choice import ranked_in, tier_of
from clustertool.results.trial_result import TrialResult
from clustertool.scheduler.events import SearchUpdated
from clustertool.scheduler.state import SchedulerState, SweepState
from clustertool.search.study import Study
from clustertool.store.records import Store, opened
from clustertool.util import extras

LEAST_PAUSE_S = 0.1
PAUSE_FACTOR = 4  # so that reading curves takes at most a fifth of the time
MOST_CURVES = 200  # in one update

SETTLING_EPOCH = 2  # by which a script has evaluated, if it does so each epoch

log = logging.getLogger(__name__)


class SearchWorker:
    """One sweep's. It follows the store, and assumes that the loop takes each of its updates."""

    def __init__(self, sweep: str, plan: SweepPlan) -> None:
        self.is_busy = False
        self.due_at = 0.0  # for reading curves
        self._sweep, self._plan = sweep, plan
        self._study = Study(plan)
        self._position = (0, 0)
        self._unread: dict[str, bool] = {}  # curves; with whether the trial runs
        self._tier: Tier | None = None  # of the series that ranks, by all that it has seen
        self._is_settled = False  # that no evaluation is still to come
        self._judged_in: Tier | None = None

    def update(self, store: Store, successes: int, wanted: int) -> SearchUpdated:
        metric, method, study = self._plan.metric, self._plan.method, self._study
        if method.distributions or method.halving:
            extras.provide("optuna")
        is_scored = metric and (metric.target is not None or method.name == "bayes")
        self._position, changed = store.changed_trials(self._sweep, self._position)
        ended = {
            trial.id: store.results(self._sweep, trial.id)[0]
            for trial, _ in changed
            if (is_scored and trial.state is TrialState.SUCCEEDED)
            or (metric and method.halving and trial.attempts)
        }
        self._see(list(ended.values()))
        for trial, setting in changed:
            result = (
                ended.get(trial.id) if is_scored and trial.state is TrialState.SUCCEEDED else None
            )
            score = ranked_in(result, self._tier).score(metric) if result else None
            study.observe(trial, setting, score, has_crash=bool(result and result.doubted_crash))
            if result or trial.rungs:
                self._judged_in = self._judged_in or self._tier
            if trial.attempts and study.has_rungs_ahead(trial.id):
                self._unread[trial.id] = trial.state is TrialState.RUNNING
        curves = self._curves(store)
        if self._judged_in and self._judged_in is not self._tier:
            return SearchUpdated(self._sweep, is_remeasured=True)
        update = SearchUpdated(self._sweep, successes)
        study.decide(update, curves, wanted)
        if update.rungs:
            self._judged_in = self._tier
        return update

    def _see(self, results: list[TrialResult]) -> None:
        tiers = (self._tier, tier_of(result for result in results if not result.kinds))
        self._tier = min(filter(None, tiers), default=None)
        self._is_settled |= any(
            result.state is TrialState.SUCCEEDED or result.metrics.get("epoch", 0) >= SETTLING_EPOCH
            for result in results
        )

    def _curves(self, store: Store) -> dict[str, list[float]]:
        metric, began = self._plan.metric, time.monotonic()
        if not metric or began < self.due_at:
            return {}
        running_first = sorted(self._unread, key=lambda trial: not self._unread[trial])
        results = [store.results(self._sweep, trial)[0] for trial in running_first[:MOST_CURVES]]
        self._see(results)
        curves = {}
        # Training's values must not stop a trial that is about to be ranked by evaluation's.
        is_early = self._tier and self._tier.is_of_training and not self._is_settled
        for result in [] if is_early else results:
            del self._unread[result.trial]
            ranked = ranked_in(result, self._tier)
            if ranked.series and ranked.ranked(metric):  # not what an earlier `pattern` matched
                curves[result.trial] = store.reports(self._sweep, ranked)
        ended = time.monotonic()
        self.due_at = ended + max(LEAST_PAUSE_S, PAUSE_FACTOR * (ended - began))
        return curves


class SearchWorkers:
    """For the loop's thread. Each sweep has at most one update under way."""

    def __init__(self, store: Path, post: Callable[[SearchWorker, SearchUpdated], None]) -> None:
        self._store, self._post = store, post
        self._by_sweep: dict[str, SearchWorker] = {}

    def begin(self, scheduler: SchedulerState) -> None:
        """Those that are due. The store must hold all that the scheduler's state does."""
        for name, sweep in scheduler.sweeps.items():
            if not (sweep.is_unfinished and _needs_worker(sweep.record.plan)):
                self.forget(name)
            elif not (scheduler.is_retired or scheduler.is_reconciling):
                self._begin(name, sweep)

    def accepts(self, worker: SearchWorker, update: SearchUpdated) -> bool:
        """False if it is from before the sweep was changed."""
        worker.is_busy = bool(update.problem)  # it is of no more use, until `resume` replaces it
        return self._by_sweep.get(update.sweep) is worker

    def forget(self, sweep: str) -> None:
        self._by_sweep.pop(sweep, None)

    def _begin(self, name: str, sweep: SweepState) -> None:
        if name not in self._by_sweep:
            self._by_sweep[name] = SearchWorker(name, sweep.record.plan)
        worker, successes, wanted = self._by_sweep[name], sweep.successes, sweep.draws_wanted
        is_watched = sweep.running and _is_watched(sweep.record.plan)
        is_due = is_watched and time.monotonic() >= worker.due_at
        if not worker.is_busy and (wanted or sweep.awaits_target_check or is_due):
            worker.is_busy = True
            in_thread(lambda: self._post(worker, self._update(worker, name, successes, wanted)))

    def _update(
        self, worker: SearchWorker, name: str, successes: int, wanted: int
    ) -> SearchUpdated:
        try:
            with opened(self._store) as store:
                return worker.update(store, successes, wanted)
        except ImportError as error:
            install = "pip install 'clustertool[search]'"
            return SearchUpdated(
                name, problem=f"the supervisor lacks Optuna ({error}). Run: {install}"
            )
        except Exception as error:
            if not isinstance(error, ClusterToolError | sqlite3.Error):
                log.exception("%s", name)
            return SearchUpdated(name, problem=f"its search failed: {str(error) or repr(error)}")


def in_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="search", daemon=True).start()


def _needs_worker(plan: SweepPlan) -> bool:
    return bool(plan.method.distributions) or _is_watched(plan)


def _is_watched(plan: SweepPlan) -> bool:
    """Its reports matter as they come, and not only at the next draw."""
    return bool(plan.metric and (plan.method.halving or plan.metric.target is not None))
