"""Stores of sweeps that never ran, of any size, for the pages and views that show them."""

import math
import random

from clustertool.config.sweep_file import read_sweep
from clustertool.model.space import Value, trial_id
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
from clustertool.store.cluster_state import StateFolder
from clustertool.store.records import Store

CODE = Code("5" * 12, "c0de" * 3, "a1" * 20 + "-dirty")
BEGAN = 1_800_000_000
RECLAIM = "{}'s machine was reclaimed"


def invent(name, runs, nodes=2, slots=1, cluster="test", **keys):
    """A run is a setting, its rows of metrics, and optionally `state`, `tail` and `reclaimed`."""
    keys = {
        "command": "python train.py {{args}}",
        "metric": {"name": "loss", "goal": "minimize"},
        **keys,
    }
    plan = read_sweep({"parameters": {"seed": [0, 1]}, **keys}).plan
    state = StateFolder.of(cluster)
    state.path.mkdir(parents=True, exist_ok=True)
    store = Store(state.store)
    place = {"storage": "~/shared", "shared": True, "submitted": BEGAN}
    store.record([SweepRecord(name=name, family=name, plan=plan, code=CODE, **place)])
    free_at = {(f"worker-{n + 1}", slot): BEGAN for n in range(nodes) for slot in range(slots)}
    for position, (params, rows, *more) in enumerate(runs):
        options = more[0] if more else {}
        setting = {key: Value(str(value), value) for key, value in params.items()}
        trial, ending = trial_id(setting), TrialState(options.get("state", "succeeded"))
        tries = 0 if ending is TrialState.QUEUED else 1 + options.get("reclaimed", 0)
        store.add_settings(name, {trial: setting})
        store.record([Trial(name, trial, position, ending, tries)])
        for number in range(1, tries + 1):
            node, slot = min(free_at, key=free_at.get)
            seconds, is_last = 10.0 * len(rows) + position % 7 * 9 + 5, number == tries
            attempt = Attempt(
                sweep=name,
                trial=trial,
                number=number,
                places=(Place(node, (slot,), None),),
                folder=f"~/shared/sweeps/{name}/{trial}",
                code=CODE,
                started=free_at[node, slot],
                pulse=Pulse(),
            )
            if not is_last:
                attempt.outcome, attempt.was_reclaimed = RECLAIM.format(node), True
                attempt.end, attempt.seconds = AttemptEnd(lost=attempt.outcome), seconds / 2
            elif ending is not TrialState.RUNNING:
                exit_status = int(ending is not TrialState.SUCCEEDED)
                attempt.outcome = "exit 1" if exit_status else "succeeded"
                attempt.end = AttemptEnd(exit_status, tail=options.get("tail", ""))
                attempt.seconds = seconds
            free_at[node, slot] += (attempt.seconds or 1e9) + (2 if is_last else 90)
            store.record([attempt])
            if is_last and rows:
                sent = [(n, {"seconds": 10 * n, "values": row}) for n, row in enumerate(rows, 1)]
                store.add_points(attempt.key, sent, len(rows))
    store.commit()
    store.close()


def random_search(count, epochs):
    draw = random.Random(0)
    for index in range(count):
        lr, decay = 10 ** draw.uniform(-5, -1), draw.uniform(0, 0.3)
        size, optimizer = draw.choice([16, 64, 256]), draw.choice(["sgd", "adam", "lion"])
        floor = 0.1 + 0.1 * (math.log10(lr) + 3) ** 2 + decay / 2 + 0.1 * (optimizer == "sgd")
        rows = [
            {"epoch": epoch, "loss": loss * draw.uniform(0.9, 1.1), "train_loss": loss - 0.05}
            for epoch in range(1, epochs + 1)
            for loss in [floor + 2 * math.exp(-5 * epoch / epochs)]
        ]
        tail = "\n".join(" ".join(f"{k}={v:.4g}" for k, v in row.items()) for row in rows[-20:])
        options = {"tail": tail, "reclaimed": int(index % 37 == 5)}
        options["state"] = "failed" if index % 29 == 7 else "succeeded"
        yield {"lr": lr, "decay": decay, "batch": size, "optimizer": optimizer}, rows, options
