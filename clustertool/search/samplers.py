"""Settings from Optuna's samplers. The same seed and results give the same settings."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Collection, Iterator

import optuna
from msgspec import Struct
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from clustertool.model.search_method import Choice, SearchMethod
from clustertool.model.space import Setting, trial_id
from clustertool.search.scales import place_of, random_value, value_at

FIRST_AT_RANDOM = 10  # settings of a `bayes` search
LEAST_EVIDENCE = 5  # results, before it models them
BEST_KEPT, LATEST_KEPT = 100, 900  # of a long history, so that a draw's cost has a bound
TRIES = 8  # for a model's suggestion that is new
_UNIT = FloatDistribution(0, 1)

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


class Observation(Struct, frozen=True):
    """What is known of a drawn setting. Lower is better."""

    point: Setting  # only the drawn parameters
    score: float | None = None
    rungs: tuple[float, ...] = ()  # all that there is of one that was pruned, or lost a repeat
    is_pending: bool = False


def first_trials(method: SearchMethod) -> dict[str, Setting]:
    """Those that depend on no result."""
    count = min(method.run_cap, FIRST_AT_RANDOM) if method.name == "bayes" else method.run_cap
    points = itertools.islice(random_points(method), count)
    settings = (point | base for point in points for base in method.bases)
    return {trial_id(setting): setting for setting in settings}


def random_points(method: SearchMethod) -> Iterator[Setting]:
    """Each only once. It ends when so many draws bring nothing new that there can hardly be any."""
    sampler = optuna.samplers.RandomSampler(_seed(method))
    study, trial = optuna.create_study(), create_trial(state=TrialState.RUNNING)
    seen: set[tuple[str, ...]] = set()
    misses = 0
    # By name, so that the order of the file's lines does not matter.
    distributions = sorted(method.distributions.items())
    while misses < 2000 + 20 * len(seen):
        point = {
            name: random_value(distribution, sampler.sample_independent(study, trial, name, _UNIT))
            for name, distribution in distributions
        }
        texts = tuple(value.text for value in point.values())
        misses = misses + 1 if texts in seen else 0
        if not misses:
            seen.add(texts)
            yield {name: point[name] for name in method.distributions}


def is_modelled(method: SearchMethod, observations: Collection[Observation]) -> bool:
    scored = (f for f in observations if f.score is not None or f.rungs)
    has_evidence = len(list(itertools.islice(scored, LEAST_EVIDENCE))) == LEAST_EVIDENCE
    return method.name == "bayes" and len(observations) >= FIRST_AT_RANDOM and has_evidence


def suggestions(method: SearchMethod, observations: list[Observation]) -> Iterator[Setting]:
    """A few from a tree-structured Parzen estimator. In a small space, they may be old ones."""
    sampler = optuna.samplers.TPESampler(
        seed=_seed(method, len(observations)),
        n_startup_trials=0,
        multivariate=True,
        constant_liar=True,  # it keeps away from the settings that are running
    )
    study = optuna.create_study(sampler=sampler)
    space: dict[str, BaseDistribution] = {
        name: CategoricalDistribution(_options(d)) if isinstance(d, Choice) else _UNIT
        for name, d in sorted(method.distributions.items())
    }
    older = [
        observation for observation in observations[:-LATEST_KEPT] if observation.score is not None
    ]
    best = sorted(older, key=lambda observation: observation.score or 0)[:BEST_KEPT]
    study.add_trials(_as_trial(method, space, f) for f in [*best, *observations[-LATEST_KEPT:]])
    for _ in range(TRIES):
        params = study.ask(space).params
        yield {
            name: next(value for value in d.values if value.text == params[name])
            if isinstance(d, Choice)
            else value_at(d, params[name])
            for name, d in method.distributions.items()
        }


def _as_trial(
    method: SearchMethod, space: dict[str, BaseDistribution], observation: Observation
) -> FrozenTrial:
    params = {
        name: observation.point[name].text
        if isinstance(d, Choice)
        else place_of(d, observation.point[name])
        for name, d in method.distributions.items()
    }
    # Not FAIL, which the sampler ignores: it would go back to where the program crashes.
    state = TrialState.PRUNED if observation.score is None else TrialState.COMPLETE
    return create_trial(
        state=TrialState.RUNNING if observation.is_pending else state,
        params=params,
        distributions=space,
        value=None if observation.is_pending else observation.score,
        intermediate_values=dict(enumerate(observation.rungs)),
    )


def _options(choice: Choice) -> list[str]:
    chances = choice.probabilities or [1] * len(choice.values)
    return [value.text for value, chance in zip(choice.values, chances, strict=True) if chance]


def _seed(method: SearchMethod, draw: int = 0) -> int:
    return (method.seed + 1_000_003 * draw) % 2**32
