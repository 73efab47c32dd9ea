"""The real scheduler and store on a virtual clock, with nodes that are only played.

As in the supervisor's loop, events are decided one at a time, recorded, committed in batches, and
only then acted on. It runs as a process of its own, so that its memory is the scheduler's.
"""

import collections
import heapq
import itertools
import json
import os
import random
import sqlite3
import statistics
import sys
import time
from pathlib import Path

from benchmarks.measure import megabytes, require
from benchmarks.report import figure, say, table
from clustertool.config.sweep_file import read_sweep
from clustertool.model.slots import Slot
from clustertool.model.space import Value, trial_id
from clustertool.model.sweeps import AttemptEnd, Code, SweepRecord, TrialState
from clustertool.scheduler import events as e
from clustertool.scheduler.step import step
from clustertool.store.records import Store
from clustertool.supervisor.loop import BATCH, TICK_S

CODE = Code("snapshot", "version")
SLOTS = 4
TRIAL_S = (1, 19)
ANSWER_S = 0.05
COMMIT_S = 0.02  # of virtual time: what arrives during one commit shares the next
LOSS_RATE = 0.001
LOST = AttemptEnd(lost="its runner was killed", is_blameless=True)


def scale(stage, report):
    nodes, trials = stage.options.scale_nodes, stage.options.scale_trials
    report.section(f"The scheduler and its store, with {nodes:,} nodes and {trials:,} trials")
    store = stage.folder / f"{stage.unique('scale')}.sqlite"
    command = [sys.executable, "-m", "benchmarks.scale", store, nodes, trials]
    found = json.loads(stage.run(*command, patience_s=7200).text)
    store.unlink()
    table(["", ""], [[name, figure(value) + unit] for name, value, unit in found])
    say(
        f"Each node has {SLOTS} slots, trials take {TRIAL_S[0]} to {TRIAL_S[1]} virtual seconds, "
        f"and {LOSS_RATE:.1%} of attempts are lost. No slot was booked twice, and every trial has "
        "exactly one result. SSH and the nodes' threads are not part of this."
    )


class Simulation:
    def __init__(self, path, nodes):
        self.store = Store(path)
        self.scheduler = self.store.scheduler_state(0)
        self.now = self.busy_s = 0.0
        self.ticks_s = []
        self.spent_s = collections.Counter()
        self.booked = {}  # slots, with the attempt that each runs
        self.successes = 0
        self._agenda, self._order, self._chance = [], itertools.count(), random.Random(0)
        self._slots = [Slot(gpu) for gpu in range(SLOTS)]
        names = [f"node{number}" for number in range(nodes)]
        self._turn([e.NodesConfigured(names, node_lost_s=120)])
        self._turn([event(name) for name in names for event in (e.NodeConnected, e.NodeSetUp)])

    def submit(self, count):
        plan = read_sweep({"command": "train {{n}}", "parameters": {"n": [0]}}).plan
        record = SweepRecord(
            name="s", family="s", plan=plan, code=CODE, storage="~", shared=True, submitted=0
        )
        settings = {trial_id(one): one for n in range(count) for one in [{"n": Value(str(n), n)}]}
        began = time.perf_counter()
        self.store.add_settings("s", settings)
        self._turn([e.SweepSubmitted(record, list(settings))])
        self.spent_s.clear()
        return time.perf_counter() - began

    def run(self):
        sweep, tick_at, heard_at = self.scheduler.sweeps["s"], 0.0, 0.0
        while sweep.queue or sweep.running:
            self.now = min(tick_at, self._agenda[0][0] + COMMIT_S) if self._agenda else tick_at
            batch = []
            while self._agenda and self._agenda[0][0] <= self.now and len(batch) < BATCH:
                *_, event, slots = heapq.heappop(self._agenda)
                for slot in slots:
                    del self.booked[slot]
                batch.append(event)
            heard_at = self.now if self.booked or batch else heard_at
            require(self.now - heard_at < 60, "trials are queued, and nothing starts")
            if self.now >= tick_at:
                batch.append(e.Tick())
                tick_at += TICK_S
            self._turn(batch)

    def _turn(self, events):
        actions = []
        for event in events:
            began = time.perf_counter()
            outcome = step(self.scheduler, event, self.now)
            decided = time.perf_counter()
            self.store.record(outcome.changes)
            actions += outcome.actions
            self.spent_s["store"] += time.perf_counter() - decided
            self.spent_s[type(event)] += decided - began
            if isinstance(event, e.Tick):
                self.ticks_s.append(decided - began)
        began = time.perf_counter()
        self.store.commit()
        self.spent_s["store"] += time.perf_counter() - began
        for action in actions:
            match action:
                case e.Inspect(node):
                    self._plan(ANSWER_S, e.NodeInspected(node, self._slots))
                case e.Prepare(node, sweep):
                    self._plan(ANSWER_S, e.SweepPrepared(node, sweep, CODE))
                case e.Start(attempt):
                    self._start(attempt)

    def _start(self, attempt):
        slots = [(place.node, slot) for place in attempt.places for slot in place.slots]
        for slot in slots:
            require(slot not in self.booked and slot[1] < SLOTS, f"{slot} is booked twice")
            self.booked[slot] = attempt.key
        seconds = self._chance.uniform(*TRIAL_S)
        is_lost = self._chance.random() < LOSS_RATE
        self.successes += not is_lost
        self.busy_s += seconds
        end = LOST if is_lost else AttemptEnd(exit=0, seconds=seconds)
        self._plan(seconds, e.AttemptEnded(attempt.key, end, attempt.node), slots)

    def _plan(self, after_s, event, frees=()):
        heapq.heappush(self._agenda, (self.now + after_s, next(self._order), event, frees))


def main(path, nodes, trials):
    simulation = Simulation(path, nodes)
    submit_s = simulation.submit(trials)
    simulation.run()
    peak, spent_s = megabytes(os.getpid()), simulation.spent_s
    simulation.store.close()
    simulation.scheduler = None

    began, store = time.perf_counter(), Store(path)
    counts = store.counts("s")
    count_s = time.perf_counter() - began
    store.scheduler_state(simulation.now)
    restart_s = time.perf_counter() - began - count_s
    require(counts == {TrialState.SUCCEEDED: trials}, f"the store has {counts}")
    query = (
        "SELECT count(*), count(DISTINCT trial) FROM attempts"
        " WHERE json_extract(record, '$.end.exit') = 0"
    )
    results = (*sqlite3.connect(path).execute(query).fetchone(), simulation.successes)
    require(results == (trials,) * 3, f"results, trials with one, and successes are {results}")

    deciding_s = spent_s[e.AttemptEnded]
    figures = [
        ("Submit: decide, record and commit", submit_s, " s"),
        ("A trial: deciding at its end", 1e6 * deciding_s / trials, " µs"),
        ("A trial: the store", 1e6 * spent_s["store"] / trials, " µs"),
        ("A trial: all, with ticks and inspections", 1e6 * spent_s.total() / trials, " µs"),
        ("A tick, median", 1000 * statistics.median(simulation.ticks_s), " ms"),
        ("A tick, longest", 1000 * max(simulation.ticks_s), " ms"),
        ("Virtual time", simulation.now, " s"),
        ("The loop's time, of that", 100 * spent_s.total() / simulation.now, "%"),
        ("Slots in use", 100 * simulation.busy_s / (simulation.now * nodes * SLOTS), "%"),
        ("Peak memory, with the submission's", peak, " MB"),
        ("The store", path.stat().st_size / 1e6, " MB"),
        ("Counting states, as `status` does", count_s, " s"),
        ("Loading the store, as a restart does", restart_s, " s"),
    ]
    print(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
