"""The real loop, store and Optuna, driven by hand."""

import collections
import contextlib
import math

import pytest

from clustertool.config.sweep_file import read_sweep
from clustertool.model.space import typed
from clustertool.model.sweeps import AttemptEnd, StopReason
from clustertool.supervisor import loop, search_worker
from clustertool.supervisor import protocol as r
from tests.support.scheduler_rig import CODE, OK, Rig

LOSS = {"name": "loss", "goal": "minimize"}
STOPPED = AttemptEnd(stopped=True, cause=StopReason.PRUNED)


class Searcher(Rig):
    """It borrows the loop's own handling of submissions and reviews."""

    _submit, _take_search_update = loop.Supervisor._submit, loop.Supervisor._take_search_update
    _keep_settings = loop.Supervisor._keep_settings
    _store = property(lambda self: self.store)
    _scheduler = property(lambda self: self.scheduler)
    _deployment = collections.namedtuple("Deployment", "storage config")(
        "~", collections.namedtuple("Config", "shares_storage")(True)
    )

    def _decide(self, event):
        self.send(event)

    def restart(self):
        self._reviews = []
        self._search_workers = search_worker.SearchWorkers(
            None, lambda *review: self._reviews.append(review)
        )
        super().restart()

    def review(self):
        """Until there is nothing more to say."""
        while True:
            self._search_workers.begin(self.scheduler)
            reviews, self._reviews = self._reviews, []
            before = self.store._db.total_changes
            for review in reviews:
                self._take_search_update(*review)
            if before == self.store._db.total_changes:
                return

    def search(self, name="s", **keys):
        config = read_sweep({"command": "x {{args}}", "metric": LOSS, **keys})
        settings = {} if config.plan.method.distributions else config.space.settings()
        reply = self._submit(r.Submit(name, config.plan, CODE, settings, None, False))
        self.review()
        return reply

    def params(self, key):
        return typed(self.store.setting(*key.split(".")[:2]))

    def report(self, key, losses, first_step=1):
        read = self.store.points_read(key)
        rows = [
            (read + n + 1, {"seconds": n, "values": {"step": first_step + n, "loss": loss}})
            for n, loss in enumerate(losses)
        ]
        self.store.add_points(key, rows, read + len(rows))
        self.review()

    def play(self, loss_of, epochs=1, trials=math.inf):
        """One trial at a time, the oldest first. Returns the number of epochs."""
        total = 0
        while self.alive and trials:
            key, trials = next(iter(self.alive)), trials - 1
            for epoch in range(1, epochs + 1):
                if key not in self.stopped:
                    self.report(key, [loss_of(**self.params(key)) + 1 / epoch - 1], epoch)
                    total += 1
            self.end(STOPPED if key in self.stopped else OK, key)
            self.review()
        return total

    def tried(self, name="s"):
        return [result.params for result in self.store.results(name)]

    @property
    def record(self):
        return self.scheduler.sweeps["s"].record


@pytest.fixture
def searcher(monkeypatch):
    def make(**slots):
        rig = Searcher(**slots)
        monkeypatch.setattr(search_worker, "opened", lambda _: contextlib.nullcontext(rig.store))
        return rig

    monkeypatch.setattr(search_worker, "in_thread", lambda work: work())
    monkeypatch.setattr(search_worker, "LEAST_PAUSE_S", 0)
    monkeypatch.setattr(search_worker, "PAUSE_FACTOR", 0)
    return make
