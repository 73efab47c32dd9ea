"""Stores with sweeps that have run, without running them."""

import hashlib
import random
from pathlib import Path

from clustertool.config.sweep_file import read_sweep
from clustertool.model.space import Value
from clustertool.model.sweeps import (
    Attempt,
    AttemptEnd,
    Code,
    Place,
    Pulse,
    SweepRecord,
    Trial,
    TrialState,
)
from clustertool.store.records import Store

CODE = Code("s", "v")


def add_sweep(path, name, count, *, unfinished=0, tail="ValueError: bad", **keys):
    """Every tenth trial has failed, and the last `unfinished` are queued."""
    usual = {"command": "x", "metric": {"name": "loss", "goal": "minimize"}}
    plan = read_sweep(usual | {"parameters": {"seed": [0, 1, 2]}} | keys).plan
    store, chance = Store(Path(path)), random.Random(name)
    place = {"storage": "~", "shared": True, "submitted": len(store.sweeps())}
    store.record([SweepRecord(name=name, family=name, plan=plan, code=CODE, **place)])
    for n in range(count):
        trial, lr = hashlib.sha256(f"{name}{n}".encode()).hexdigest()[:12], 1e-4 * (1 + n // 3)
        setting = {"lr": Value(f"{lr:g}", float(f"{lr:g}")), "seed": Value(str(n % 3), n % 3)}
        store.add_settings(name, {trial: setting})
        if n >= count - unfinished:
            store.record([Trial(name, trial, n)])
            continue
        state = TrialState.SUCCEEDED if (n + 1) % 10 else TrialState.FAILED
        seconds = chance.uniform(100, 4000)
        attempt = Attempt(
            sweep=name,
            trial=trial,
            number=1,
            places=(Place(f"worker-{n % 8 + 1}", (0,), None),),
            folder="f",
            code=CODE,
            started=n,
            end=AttemptEnd(exit=int(state is TrialState.FAILED), tail=tail),
            pulse=Pulse(),
            outcome=str(state),
            seconds=seconds,
        )
        store.record([Trial(name, trial, n, state, attempts=1), attempt])
        values = {"epoch": 9, "loss": round(chance.random(), 6), "acc": round(chance.random(), 4)}
        store.add_points(attempt.key, [(1, {"seconds": round(seconds, 2), "values": values})], 1)
    store.commit()
    store.close()
    return path
