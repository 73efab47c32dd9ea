"""Successive halving by Optuna's pruner: a setting goes on only if it is among a rung's best."""

from __future__ import annotations

import collections
import math

import optuna

from clustertool.model.search_method import EarlyStopping

KEPT_SCORES = (
    300  # a decision reads every score, so a rung keeps only its latest: 1 to 2 times this
)

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Rung:
    """A study of its own, since the pruner knows only rungs that are powers of `eta`."""

    def __init__(self, halving: EarlyStopping) -> None:
        self.eta = max(2, round(halving.eta))
        self._latest = collections.deque[float](maxlen=KEPT_SCORES)
        self._study: optuna.Study | None = None

    def add(self, score: float) -> None:
        """Of a setting that reached the rung earlier."""
        self._latest.append(score)
        self._study = None

    def admits(self, score: float) -> bool:
        """Lower is better."""
        if not self._study:
            pruner = optuna.pruners.SuccessiveHalvingPruner(1, self.eta)
            self._study = optuna.create_study(pruner=pruner)
            for earlier in self._latest:
                _arrive(self._study, earlier)
        number, is_pruned = _arrive(self._study, score)
        self._latest.append(score)
        if number >= 2 * KEPT_SCORES:
            self._study = None
        return not is_pruned and math.isfinite(score)


def _arrive(study: optuna.Study, score: float) -> tuple[int, bool]:
    trial = study.ask()
    trial.report(score, step=1)
    return trial.number, trial.should_prune()
