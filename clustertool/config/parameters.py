"""A sweep's parameters: values, lists of them, and Weights & Biases' distributions."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from clustertool.config.file_keys import sweep_keys
from clustertool.config.item import NO_COMMA, Item
from clustertool.errors import InputError, suggest
from clustertool.model.search_method import Beta, Choice, Distribution, Normal, Uniform
from clustertool.model.space import Setting, Value, trial_id

MAX_VALUE_CHARACTERS = 20_000
MAX_PARAMETERS = 2_000
MAX_EXPONENT = 700  # e to a higher power is no float

Spelling = Callable[[Item], Value]

# With `/` and `@` for Hydra's config groups. Nothing in it is special to bash within quotes.
NAME = re.compile(r"[A-Za-z_](?:[\w./@-]*\w)?")
_WANDB_NAME = re.compile(r"\w(?:[\w./@ -]*\w)?")  # `learning rate`, for `wandb.config`
_MARK = re.compile(r"\+{0,2}")
_SEVERAL_NUMBERS = re.compile(r"[-+.\d][-+.\de]*(,? +[-+.\d][-+.\de]*)+")
_ONE_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_NO_LIST = re.compile(r"^[-+]?0,|,0[0-9]|[eE]")  # as `128,256` may well be
_REMARKS = ("desc", "description")
_BOUNDS, _BELL = ("min", "max"), ("mu", "sigma")
_KEYS_OF = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    **dict.fromkeys(("int_uniform", "uniform", "log_uniform", "log_uniform_values"), _BOUNDS),
    **dict.fromkeys(("inv_log_uniform", "inv_log_uniform_values"), _BOUNDS),
    **dict.fromkeys(("q_uniform", "q_log_uniform", "q_log_uniform_values"), (*_BOUNDS, "q")),
    **dict.fromkeys(("normal", "log_normal"), _BELL),
    **dict.fromkeys(("q_normal", "q_log_normal"), (*_BELL, "q")),
    "beta": ("a", "b"),
    "q_beta": ("a", "b", "q"),
}


@dataclass(frozen=True)
class Parameter:
    item: Item
    distribution: Distribution
    path: tuple[str, ...]  # several names, if it is nested
    mark: str = ""  # Hydra's `+` or `++`


def as_written(item: Item) -> Value:
    if isinstance(item.value, str):
        return Value(item.text(default=item.value), item.typed())
    return Value(item.source or json.dumps(item.typed()), item.typed())


@dataclass
class ParameterReader:
    spell: Spelling = as_written
    is_lenient: bool = False  # it takes what W&B takes, with a notice where we would refuse
    notices: list[str] = field(default_factory=list)

    def parameters(self, entries: dict[str, Item]) -> dict[str, Parameter]:
        """By dotted name."""
        found: dict[str, Parameter] = {}
        for mark, path, item in _leaves(entries, "", (), _WANDB_NAME if self.is_lenient else NAME):
            name = ".".join(path)
            if name in found:
                raise item.error(f"`{name}` is given twice. Keep one of them.")
            found[name] = Parameter(item, self._distribution(name, item), path, mark)
        return found

    def listed(self, item: Item) -> list[Setting]:
        if item and not item.members():
            raise item.wrong("a list of settings, such as [{lr: 0.1}, {lr: 0.01}]")
        settings: dict[str, Setting] = {}
        for member in item.members():
            read = _cell if member.is_row else self._value
            setting = {_checked(n, v): read(n, v) for n, v in member.entries().items()}
            if settings.setdefault(trial_id(setting), setting) is not setting:
                raise member.error("this setting is listed twice. Keep one, or add a `seed`.")
        return list(settings.values())

    def tolerate(self, refusal: InputError) -> None:
        if not self.is_lenient:
            raise refusal
        self.notices.append(str(refusal))

    def _distribution(self, name: str, item: Item) -> Distribution:
        if not isinstance(item.value, dict):
            return self._choice(name, item, Item("", item.where))
        item.with_keys(*sweep_keys("parameters.*"))
        kind = _kind(item)
        for key in item.entries().keys() - {"distribution", *_REMARKS, *_KEYS_OF[kind]}:
            self.tolerate(item.get(key).error(f"`{key}` does nothing for `{name}`, a `{kind}`."))
        if kind == "constant":
            if "value" not in item.entries():
                item.require("value", "0.1")
            return Choice((self._value(name, item.get("value")),))
        if kind.startswith("categorical"):
            return self._choice(name, item.require("values", "[1, 2]"), item.get("probabilities"))
        q = _positive(item.get("q"), 1) if kind.startswith("q_") else 0
        if kind.endswith("beta"):
            return Beta(_positive(item.get("a"), 1), _positive(item.get("b"), 1), q)
        if kind.endswith("normal"):
            mu, sigma = item.get("mu").number(0), _positive(item.get("sigma"), 1)
            if "log" in kind and abs(mu) + 10 * sigma > MAX_EXPONENT:
                raise item.error(f"`mu` and `sigma` are those of the logarithm of `{name}`.")
            return Normal(mu, sigma, "log" in kind, q)
        return self._uniform(name, item, kind, q)

    def _uniform(self, name: str, item: Item, kind: str, q: float) -> Distribution:
        lowest, highest = item.require("min", "0.001"), item.require("max", "0.1")
        low, high = lowest.number(0), highest.number(0)
        if low > high:
            raise lowest.error(f"`min` of `{name}` is above its `max`. Swap them.")
        if kind == "int_uniform" and not (low.is_integer() and high.is_integer()):
            raise item.error(f"`int_uniform` needs whole bounds. For `{name}`, use `uniform`.")
        if kind.endswith("_values") and low <= 0:
            raise lowest.wrong("above zero, on a logarithmic scale")
        if kind.endswith("log_uniform"):
            advice = f"For values from {low:g} to {high:g}, use `{kind}_values`."
            if max(abs(low), abs(high)) > MAX_EXPONENT:
                raise item.error(f"the bounds of `{kind}` are powers of e. {advice}")
            seems_mistaken = low > 0 and (high <= 1 or high > 20)
            low, high = sorted(math.exp(-n if "inv" in kind else n) for n in (low, high))
            if seems_mistaken:
                drawn = f"`{name}` is drawn from {low:.4g} to {high:.4g}"
                problem = f"{drawn}, since the bounds of `{kind}` are powers of e. {advice}"
                self.notices.append(str(item.error(problem)))
        if low == high:
            only = int(low) if low.is_integer() else low
            return Choice((Value(str(only), only),))
        return Uniform(low, high, "log" in kind, kind == "int_uniform", q)

    def _choice(self, name: str, item: Item, probabilities: Item) -> Choice:
        if item.value == []:
            raise item.error(f"`{name}` has no values. Give a list of values, such as [0.1, 0.01].")
        if isinstance(item.value, dict) or (item.value == "" and not item.quoted):
            raise item.wrong("a value or a list of values, such as [0.1, 0.01]")
        members = item.value if isinstance(item.value, list) else [item]
        values: dict[str, Value] = {}
        weights: dict[str, float] = {}
        for member, weight in zip(members, _weights(probabilities, len(members)), strict=True):
            value = self._value(name, member)
            if value.text in values:
                self.tolerate(
                    member.error(f"`{name}` lists {value.text} twice, but it runs only once.")
                )
            if weight:
                values.setdefault(value.text, value)
                weights[value.text] = weights.get(value.text, 0) + weight
        are_equal = len(set(weights.values())) == 1
        return Choice(tuple(values.values()), () if are_equal else tuple(weights.values()))

    def _value(self, name: str, item: Item) -> Value:
        value = _bounded(name, item, self.spell(item))
        if not item.quoted and _SEVERAL_NUMBERS.fullmatch(value.text):
            advice = "Write [a, b], or put it in quotes."
            self.tolerate(item.error(f"`{value.text}` is one value of `{name}`. {advice}"))
        elif not item.quoted and _ONE_COMMA.fullmatch(value.text):
            warning = item.error(
                f"`{value.text}` is one value of `{name}`, and no number. {NO_COMMA} For two "
                "values, write [a, b]. For this text, put it in quotes."
            )
            if _NO_LIST.search(value.text):
                self.tolerate(warning)
            else:
                self.notices.append(str(warning))
        return value


def _cell(name: str, item: Item) -> Value:
    return _bounded(name, item, as_written(item))


def _bounded(name: str, item: Item, value: Value) -> Value:
    if len(value.text) > MAX_VALUE_CHARACTERS:
        raise item.error(
            f"a value of `{name}` is too long: {MAX_VALUE_CHARACTERS:,} characters is the most. "
            "Put it in a file, and pass the path."
        )
    return value


def _leaves(
    entries: dict[str, Item], outer_mark: str, parents: tuple[str, ...], form: re.Pattern[str]
) -> Iterator[tuple[str, tuple[str, ...], Item]]:
    for key, item in entries.items():
        name = _MARK.sub("", key, count=1)
        mark, path = key.removesuffix(name) or outer_mark, (*parents, name)
        _checked(".".join(path), item, form)
        if isinstance(item.value, dict) and "parameters" in item.value:
            item.with_keys("parameters", *_REMARKS)
            yield from _leaves(item.get("parameters").entries(), mark, path, form)
        else:
            yield mark, path, item


def _checked(name: str, item: Item, form: re.Pattern[str] = NAME) -> str:
    if not form.fullmatch(name):
        item = replace(item, where=item.key_where or item.where)
        raise item.error(f"`{name}` cannot name a parameter. Use letters, digits, `_`, `.`, `-`.")
    return name


def _kind(item: Item) -> str:
    entries = item.entries()
    if named := item.get("distribution"):
        if (kind := named.text().strip().lower()) not in _KEYS_OF:
            raise named.error(f"there is no distribution `{kind}`. {suggest(kind, _KEYS_OF)}")
        return kind
    if "value" in entries and "values" in entries:
        raise item.error(f"`{item.key}` has both `value` and `values`. Keep one of them.")
    if "value" in entries or "values" in entries:
        return "constant" if "value" in entries else "categorical"
    if not (item.get("min") and item.get("max")):
        raise item.error(
            f"`{item.key}` needs a list of values, or `values`, `value`, `min` and `max`, or a "
            "`distribution`."
        )
    are_whole = all(type(replace(entries[key], quoted=False).typed()) is int for key in _BOUNDS)
    return "int_uniform" if are_whole else "uniform"


def _positive(item: Item, default: float) -> float:
    if (number := item.number(default)) <= 0:
        raise item.wrong("a number above zero")
    return number


def _weights(item: Item, count: int) -> list[float]:
    if not item:
        return [1 / count] * count
    weights = [member.number(0) for member in item.members()]
    if len(weights) != count:
        raise item.error(f"there are {len(weights)} `probabilities` for {count} `values`.")
    if min(weights) < 0 or not math.isclose(sum(weights), 1, abs_tol=0.02):
        raise item.error("`probabilities` must add up to 1, and none may be negative.")
    return [weight / sum(weights) for weight in weights]
