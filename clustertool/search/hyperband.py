"""Early stopping by the rule of Weights & Biases' `hyperband`, for its sweep files."""

from __future__ import annotations

import bisect

from clustertool.model.search_method import EarlyStopping


class Band:
    """The scores that runs had at one rung. Lower is better."""

    def __init__(self, halving: EarlyStopping) -> None:
        self._share = 1.0 / halving.eta  # divided first, as in W&B: it decides the rounding
        self._scores: list[float] = []

    def add(self, score: float) -> None:
        bisect.insort(self._scores, score)

    @property
    def threshold(self) -> float:
        """The worst score that goes on. Of n runs, floor(n / eta) + 1 are at least as good."""
        return self._scores[int(self._share * len(self._scores))]
