"""Distributions as maps between 0..1, where the samplers work, and the values that trials get."""

from __future__ import annotations

import bisect
import itertools
import math
import random
from decimal import Decimal
from statistics import NormalDist

from clustertool.model.search_method import Beta, Choice, Distribution, Normal, Uniform
from clustertool.model.space import Value

DIGITS = 6  # that tell one drawn value from another
_EDGE = 1e-9  # a normal distribution has no value at 0 or 1
_LARGEST_EXPONENT = 700

Scale = Uniform | Normal | Beta


def random_value(distribution: Distribution, chance: float) -> Value:
    """With `chance` uniform on 0..1, the values follow the distribution."""
    match distribution:
        case Choice(values, probabilities):
            totals = list(itertools.accumulate(probabilities or [1] * len(values)))
            return values[min(bisect.bisect(totals, chance * totals[-1]), len(values) - 1)]
        case Beta(a, b):
            return value_at(distribution, random.Random(chance).betavariate(a, b))
    return value_at(distribution, chance)


def value_at(scale: Scale, place: float) -> Value:
    match scale:
        case Beta():
            return _clean(place, scale.q, spread=1)
        case Normal():
            x = scale.mu + scale.sigma * NormalDist().inv_cdf(min(max(place, _EDGE), 1 - _EDGE))
            if scale.is_log:
                x = math.exp(min(x, _LARGEST_EXPONENT))
            return _clean(x, scale.q, 4 * scale.sigma * (x if scale.is_log else 1))
    low, high = _ends(scale)
    x = low + place * (high - low)
    x = math.exp(x) if scale.is_log else x
    if scale.is_integer:
        return _of(min(max(round(x), math.ceil(scale.low)), math.floor(scale.high)))
    value = _clean(x, scale.q, scale.high - scale.low)
    return value if scale.q else _of(float(min(max(value.typed, scale.low), scale.high)))


def place_of(scale: Scale, value: Value) -> float:
    x = float(value.typed)
    if not isinstance(scale, Beta) and scale.is_log:
        x = math.log(x) if x > 0 else -math.inf  # `q` may have rounded it to zero
    match scale:
        case Normal():
            x = NormalDist(scale.mu, scale.sigma).cdf(x) if scale.sigma else 0.5
        case Uniform():
            low, high = _ends(scale)
            x = (x - low) / (high - low) if high > low else 0.5
    return min(max(x, 0.0), 1.0)


def _ends(scale: Uniform) -> tuple[float, float]:
    margin = 0.5 if scale.is_integer else 0  # or the ends would come up half as often
    low, high = scale.low - margin, scale.high + margin
    return (math.log(low), math.log(high)) if scale.is_log else (low, high)


def _clean(x: float, q: float, spread: float) -> Value:
    """0.3, not 0.30000000000000004; and 64, not 64.0, where the step is whole."""
    if q:
        multiple = round(x / q) * Decimal(repr(q))
        return _of(int(multiple) if q == int(q) else float(multiple))
    shared = int(math.log10(abs(x) / spread)) if 0 < spread < abs(x) else 0  # as in 0.999…
    return _of(float(f"{x:.{DIGITS + shared}g}"))


def _of(number: float) -> Value:
    return Value(repr(number), number)
