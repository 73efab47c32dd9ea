"""A W&B file's `early_terminate` stops only what W&B's rule stops."""

import math

import pytest

from tests.support.search_rig import LOSS


def stopped(searcher, curves, metric=LOSS, **keys):
    """The places of the runs that are stopped, when each reports its curve in turn."""
    rig = searcher(a=len(curves))
    halving = {"type": "hyperband", "min_iter": 2, "eta": 2} | keys
    parameters = {"x": list(range(len(curves)))}
    rig.search(project="p", parameters=parameters, early_terminate=halving, metric=metric)
    runs = list(rig.alive)
    for run, curve in zip(runs, curves, strict=True):
        rig.report(run, curve)
        rig.restart()
    return sorted({runs.index(run) for run in rig.stopped})


@pytest.mark.parametrize(
    ("curves", "keys", "expected"),
    [
        # Of n runs, floor(n / eta) + 1 go on: 2 of 2, 2 of 3, 3 of 4.
        ([[1, 1], [2, 2], [3, 3], [2.5, 2.5]], {}, [2]),
        # 3 of 5, which an `eta` of 3 would not keep; then 3 of 6, where an `eta` of 2 keeps 4.
        ([[n, n] for n in (6, 4, 2, 1, 3, 3.5)], {"eta": 2.5}, [5]),
        ([[5, 5], [5, 5], [1, 9]], {}, [2]),
        ([[5, 5], [5, 5], [1, 9]], {"strict": False}, []),
        # Its best is held against the others' values at the rung, not against their bests.
        ([[1, 5], [1, 5], [4, 6], [7, 8]], {"strict": False}, [3]),
        ([[5, 5], [5, 5], [9, 9, 1]], {"strict": False}, []),
        # Only the latest rung that it has reached counts.
        ([[1, 1], [1, 1], [9, 9, 9, 9]], {}, []),
        ([[1, 1], [1, 1], [9, math.nan], [9, math.inf, 1]], {}, []),
        ([[9, 9], [9, 9], [9, 1]], {"metric": LOSS | {"goal": "maximize"}}, [2]),
    ],
)
def test_which_runs_are_stopped(searcher, curves, keys, expected):
    assert stopped(searcher, curves, **keys) == expected
