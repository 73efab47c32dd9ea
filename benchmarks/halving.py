"""What early stopping saves and costs on the example: python -m benchmarks.halving

Run it in the repository's root. It runs configs/early-stopping.yaml on a `local` cluster, with and
without `early_terminate`. Since the outcome depends on the order of the settings, it then replays
the full curves through the pruner in many other orders.
"""

import math
import random
import statistics
from pathlib import Path

from ruamel.yaml import YAML

import clustertool
from clustertool.config.sweep_file import read_sweep
from clustertool.search.pruner import Rung

FILE = Path("configs/early-stopping.yaml")
ORDERS = 1000


def run(cluster, keys):
    sweep = cluster.submit(keys)
    results = sweep.wait()
    curves = {curve.result.trial: curve.series("val_loss", None)[1] for curve in sweep.curves()}
    best, epochs = results.best, sum(map(len, curves.values()))
    seconds = sum(result.seconds or 0 for result in results)
    counts = ", ".join(f"{count} {state}" for state, count in sweep.status().counts.items())
    print(f"{sweep.name}: {counts}; {epochs} epochs in {seconds:.0f} s of slots")
    print(f"  best: {best.params} {best.metrics}", flush=True)
    return list(curves.values())


def replay(curves, halving):
    """One trial after another, each stopped at once. Returns the epochs and the best last loss."""
    rungs = {count: Rung(halving) for count in halving.rungs}
    epochs, best = 0, math.inf
    for curve in curves:
        reached = (count for count in rungs if count <= len(curve))
        stop = next((count for count in reached if not rungs[count].admits(curve[count - 1])), 0)
        epochs += stop or len(curve)
        best = best if stop else min(best, curve[-1])
    return epochs, best


def main():
    keys = YAML(typ="safe").load(FILE)
    whole = {key: value for key, value in keys.items() if key != "early_terminate"}
    cluster = clustertool.Cluster.load()
    try:
        curves = run(cluster, whole | {"name": "whole"})
        run(cluster, keys)
    finally:
        cluster.shutdown()
    halving, chance = read_sweep(FILE).plan.method.halving, random.Random(0)
    replays = [replay(chance.sample(curves, len(curves)), halving) for _ in range(ORDERS)]
    epochs, losses = zip(*replays, strict=True)
    lasts = sorted(curve[-1] for curve in curves if math.isfinite(curve[-1]))
    print(f"In {ORDERS} other orders: a median of {statistics.median(epochs):.0f} epochs")
    for loss in sorted(set(losses)):
        print(f"  {losses.count(loss)} times, number {lasts.index(loss) + 1} wins, with {loss:.4f}")


if __name__ == "__main__":
    main()
