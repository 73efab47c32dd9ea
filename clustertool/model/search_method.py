"""How a sweep chooses its settings, and when it gives up on one."""

from __future__ import annotations

from msgspec import Struct

from clustertool.model.space import Setting, Value


class Choice(Struct, frozen=True, tag=True):
    values: tuple[Value, ...]
    probabilities: tuple[float, ...] = ()  # equal, if there are none


class Uniform(Struct, frozen=True, tag=True):
    low: float
    high: float
    is_log: bool = False  # `low` and `high` are values, not their logarithms
    is_integer: bool = False
    q: float = 0  # round to a multiple of it


class Normal(Struct, frozen=True, tag=True):
    mu: float
    sigma: float
    is_log: bool = False  # `mu` and `sigma` are those of the value's logarithm
    q: float = 0


class Beta(Struct, frozen=True, tag=True):
    a: float
    b: float
    q: float = 0


Distribution = Choice | Uniform | Normal | Beta


class EarlyStopping(Struct, frozen=True):
    """Trials are compared when they have reported the metric so many times."""

    rungs: tuple[int, ...]
    eta: float = 3  # one in so many goes on
    strict: bool = True  # by its value at the rung; else by its best so far
    is_wandb: bool = False  # by W&B's rule, which keeps more than Optuna's


class SearchMethod(Struct, frozen=True):
    name: str = "grid"  # or `random` or `bayes`, which draw from `distributions`
    distributions: dict[str, Distribution] = {}
    run_cap: int = 0  # settings; none for a whole grid
    seed: int = 0
    halving: EarlyStopping | None = None
    bases: tuple[Setting, ...] = ()  # what every drawn setting is combined with
