"""The sweep file's keys for how settings are chosen: `method`, `run_cap`, `early_terminate`."""

from __future__ import annotations

import itertools
import math
from decimal import Decimal

from msgspec import structs

from clustertool.config.file_keys import sweep_keys
from clustertool.config.item import MAX_VALUES, Item
from clustertool.config.parameters import Parameter
from clustertool.errors import suggest
from clustertool.model.search_method import Choice, EarlyStopping, SearchMethod, Uniform
from clustertool.model.space import Space, Value, trial_id

MAX_TRIALS = 1_000_000
MAX_RUNGS = 100
MAX_REPORTS = 1_000_000_000

_METHODS = ("grid", "random", "bayes")


def read_method(root: Item, is_wandb: bool) -> SearchMethod:
    """All but its distributions."""
    item = root.get("method")
    if item.text().lower() == "custom":
        raise item.error("a `custom` method needs W&B's own scheduler. Use `random` or `bayes`.")
    name = item.choice(_METHODS, "grid")
    if name == "bayes" and not root.get("metric"):
        raise item.error("`bayes` learns from a metric. Add `metric`, or --metric and --goal.")
    if root.get("seed") and not isinstance(root.get("seed").value, str):
        raise root.get("seed").wrong("one number, for the search. Yours go under `parameters`")
    return SearchMethod(
        name,
        run_cap=root.get("run_cap").integer(least=1, most=MAX_TRIALS),
        seed=root.get("seed").integer(most=2**32 - 1),
        halving=_halving(root, is_wandb),
    )


def split_drawn_and_listed(
    root: Item, method: SearchMethod, parameters: dict[str, Parameter]
) -> tuple[SearchMethod, dict[str, list[Value]]]:
    """The method with what it draws, and the axes that are tried in full."""
    repeated = root.get("repeat_over").text()
    drawn = {
        name: parameter.distribution
        for name, parameter in parameters.items()
        if method.name != "grid" and name != repeated and not _is_constant(parameter)
    }
    counts = {n: _count(n, p, n == repeated) for n, p in parameters.items() if n not in drawn}
    if not method.run_cap and not drawn:
        check_count(root.get("parameters"), math.prod(counts.values()))
    if sum(counts.values()) > MAX_VALUES:
        raise root.get("parameters").error(f"that makes over {MAX_VALUES:,} values. List fewer.")
    axes = {name: _axis(parameters[name], count) for name, count in counts.items()}
    if drawn and not method.run_cap:
        raise root.get("method").error(
            f"a `{method.name}` search never ends by itself. Add `run_cap: 20` to the file, or "
            "pass --trials 20."
        )
    name = method.name if drawn else "grid"
    return structs.replace(method, name=name, distributions=drawn), axes


def capped(root: Item, method: SearchMethod, space: Space) -> Space:
    """A grid's first `run_cap` settings, each with all of its repeats."""
    item = root.get("repeat_over")
    repeated = item.text()
    if item and repeated not in space.names:
        names = [*space.names, *method.distributions]
        raise item.error(f"`repeat_over`: `{repeated}` is no parameter. {suggest(repeated, names)}")
    repeats = {name: values for name, values in space.axes.items() if name == repeated}
    others = Space(space.listed, {n: v for n, v in space.axes.items() if n != repeated})
    is_cut = not method.distributions and 0 < method.run_cap < others.size
    count = method.run_cap if is_cut or method.distributions else others.size
    check_count(root.get("parameters"), count * Space([], repeats).size)
    if not is_cut:
        return space
    first = {trial_id(s): s for s in itertools.islice(others.combinations(), count)}
    return Space(list(first.values()), repeats)


def check_count(item: Item, trials: int) -> None:
    if trials > MAX_TRIALS:
        count = f"{trials:,}" if trials < 10**18 else f"about 1e{math.log10(trials):.0f}"
        raise item.error(
            f"that makes {count} trials, and {MAX_TRIALS:,} is the most. List fewer values."
        )


def _is_constant(parameter: Parameter) -> bool:
    return isinstance(parameter.distribution, Choice) and len(parameter.distribution.values) == 1


def _count(name: str, parameter: Parameter, is_repeated: bool) -> int:
    spread = parameter.distribution
    if isinstance(spread, Choice):
        return len(spread.values)
    if not isinstance(spread, Uniform) or spread.is_log or not (spread.is_integer or spread.q):
        raise parameter.item.error(
            f"`{name}` is drawn from a distribution, but `repeat_over` needs a list of values."
            if is_repeated
            else f"a grid cannot try every value of `{name}`. List its values, or search with "
            "`method: random` or `bayes` (--method)."
        )
    # As in W&B's grids, `int_uniform` includes its `max` and `q_uniform` does not.
    low, high, step = (Decimal(repr(n)) for n in (spread.low, spread.high, spread.q or 1))
    count = math.ceil((high - low) / step) + spread.is_integer
    if count > MAX_TRIALS:
        raise parameter.item.error(f"`{name}` has {count:,} values, too many for a grid.")
    return count


def _axis(parameter: Parameter, count: int) -> list[Value]:
    spread = parameter.distribution
    if isinstance(spread, Choice):
        return list(spread.values)
    assert isinstance(spread, Uniform)
    low, step = (Decimal(repr(n)) for n in (spread.low, spread.q or 1))
    kind = int if low == int(low) and step == int(step) else float
    return [Value(str(n), n) for n in (kind(low + step * i) for i in range(count))]


def _halving(root: Item, is_wandb: bool) -> EarlyStopping | None:
    item = root.get("early_terminate")
    if not item:
        return None
    if not isinstance(item.value, dict):
        raise item.wrong("a mapping, such as {type: hyperband, min_iter: 3}")
    item.get("type").choice(("hyperband",), "hyperband")
    item.with_keys(*sweep_keys("early_terminate"))
    if not root.get("metric"):
        raise item.error("`early_terminate` compares a metric. Add `metric`, or --metric.")
    if (eta := item.get("eta").number(3)) <= 1:
        raise item.get("eta").wrong("a number above 1")
    first, last = (item.get(k).integer(0, 1, MAX_REPORTS) for k in ("min_iter", "max_iter"))
    brackets = item.get("s").integer(0, 1, MAX_RUNGS)
    if not (first or (last and brackets)):
        raise item.error("`early_terminate` needs `min_iter`, or `max_iter` and `s`. Add that.")
    # Step by step, as W&B does: powers of `eta` would round another way.
    if last and brackets:
        bands = [*itertools.accumulate([eta] * brackets, float.__truediv__, initial=last * 1.0)][1:]
    else:
        bands = [*itertools.accumulate([eta] * (MAX_RUNGS - 1), float.__mul__, initial=first * 1.0)]
    rungs = sorted({int(band) for band in bands if 1 <= band < (last or MAX_REPORTS)})
    if not rungs:
        raise item.error("`max_iter` leaves no point at which to compare trials. Raise it.")
    is_strict = not item.get("strict") or item.get("strict").boolean()
    return EarlyStopping(tuple(rungs), eta, is_strict, is_wandb)
