"""A Weights & Biases sweep file, put in the terms of ours."""

from __future__ import annotations

import difflib
import re
import shlex
from dataclasses import replace
from typing import Any

from clustertool.config.file_keys import sweep_keys, wandb_keys
from clustertool.config.item import Item
from clustertool.errors import suggest
from clustertool.model.command.bash_syntax import ANY_PLACEHOLDER, PLACEHOLDER
from clustertool.model.space import Value

_LAUNCH_KEYS = ("job", "image_uri", "scheduler")
_DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
_MACROS = {
    "env": "/usr/bin/env",
    "args_no_hyphens": "{{overrides}}",
    **{
        name: f"{{{{{name}}}}}"
        for name in (
            *("interpreter", "args", "args_no_equals", "args_no_boolean_flags"),
            *("args_json", "args_json_file", "args_append_hydra", "args_override_hydra"),
        )
    },
}
_MACRO = re.compile(r"\$\{(\w+)\}")
_ENVVAR = re.compile(r"\$\{envvar:([A-Za-z_][A-Za-z0-9_]*)\}")
_FILLED = re.compile(f"{_ENVVAR.pattern}|{ANY_PLACEHOLDER.pattern}")
_OLD_BOOLEANS = {
    spelling: word in ("yes", "on")
    for word in ("yes", "no", "on", "off")
    for spelling in (word, word.title(), word.upper())
}
_GOALS = {
    **dict.fromkeys(("min", "minimum", "minimise"), "minimize"),
    **dict.fromkeys(("max", "maximum", "maximise"), "maximize"),
}
_METHODS = {"bayesian": "bayes"}


def is_wandb(root: Item) -> bool:
    """By what our own files never have."""
    command = root.get("command")
    return (
        isinstance(command.value, list)
        or any(key in root.entries() for key in ("program", "entity", "project", *_LAUNCH_KEYS))
        or bool(root.get("method") and not command)
    )


def translated(root: Item) -> tuple[Item, list[str]]:
    """The file with only our keys, and notices of what was left out or assumed."""
    notices: list[str] = []
    known = (*sweep_keys(), *wandb_keys())
    if root.get("metrics") and not root.get("metric"):
        raise root.get("metrics").error("a sweep has one `metric`. Choose one of `metrics`.")
    for key, item in root.entries().items():
        if key not in known:
            at_key = replace(item, where=item.key_where or item.where)
            # W&B only warns of a key that it does not know, so files in use have them.
            if difflib.get_close_matches(key, known, cutoff=0.8):
                raise at_key.error(f"unknown key `{key}`. {suggest(key, known)}")
            notices.append(str(at_key.error(f"`{key}` is no key of a sweep, and is ignored.")))
    entries = {key: item for key, item in root.entries().items() if key in sweep_keys()}
    entries["command"] = _command(root)
    if method := root.get("method"):
        entries["method"] = _respelled(method, _METHODS)
    if name := root.get("name"):
        entries["name"] = replace(name, value=fit_name(name.text()), quoted=True)
    entries["metric"] = metric(root, notices)
    return replace(root, value=entries), notices


def metric(root: Item, notices: list[str]) -> Item:
    item = root.get("metric")
    if not isinstance(item.value, dict):
        return item
    kept = {key: value for key, value in item.value.items() if key not in wandb_keys("metric")}
    kept["goal"] = _respelled(item.get("goal"), _GOALS)
    if not kept["goal"]:
        kept["goal"] = replace(kept["goal"], value="minimize")
        notices.append(str(item.error("`metric` has no `goal`, so the lowest value wins.")))
    return replace(item, value=kept)


def fit_name(text: str) -> str:
    """A sweep's name from a title or a file's name."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:100] or "sweep"


def as_python(item: Item) -> Value:
    """W&B's agent prints values with Python, and scripts have come to depend on that."""
    typed = _typed(item)
    keeps_its_text = isinstance(typed, float | str)
    return Value(item.text() if keeps_its_text else str(typed), typed)


def _typed(item: Item) -> Any:
    if isinstance(item.value, list):
        return [_typed(member) for member in item.value]
    if isinstance(item.value, dict):
        return {key: _typed(member) for key, member in item.value.items()}
    typed = item.typed()
    if isinstance(typed, float) and "e" in item.value.lower() and typed.is_integer():
        return int(typed) if abs(typed) < 2**53 else typed  # `1e6` steps, for `type=int`
    return typed if item.quoted else _OLD_BOOLEANS.get(item.value, typed)


def _respelled(item: Item, spellings: dict[str, str]) -> Item:
    return replace(item, value=spellings.get(item.text().strip().lower(), item.value))


def _command(root: Item) -> Item:
    item = root.get("command")
    if item and isinstance(item.value, str):  # a line of ours, which may use the macros too
        line = _MACRO.sub(lambda match: _macro(match[1], root) or match[0], item.text())
        return replace(item, value=_ENVVAR.sub(r"${\1}", line))
    members = item.members() or [Item(word, item.where) for word in _DEFAULT_COMMAND]
    return replace(item, value=" ".join(_word(member, root) for member in members), source="")


def _macro(name: str, root: Item) -> str | None:
    if name != "program":
        expanded, parameters = _MACROS.get(name), root.get("parameters")
        for taken in parameters.entries().keys() & PLACEHOLDER.findall(expanded or ""):
            raise parameters.get(taken).error(f"`{taken}` would hide ${{{name}}}. Rename it.")
        return expanded
    if not (program := root.get("program")):
        raise program.error(
            "`program` is missing. Add it, as in `program: train.py`, or pass "
            "--command 'python train.py {{args}}'."
        )
    return shlex.quote(program.text())


def _word(item: Item, root: Item) -> str:
    """An item is one argument, and no shell sees it."""
    text = item.text() if isinstance(item.value, str) and item else as_python(item).text
    if macro := _MACRO.fullmatch(text):
        if (expanded := _macro(macro[1], root)) is None:
            hint = suggest(macro[1], [*_MACROS, "program"])
            variable = f"A variable is written ${{envvar:{macro[1]}}}."
            raise item.error(f"there is no macro {text}. {variable if text.isupper() else hint}")
        return expanded
    pieces, done = [], 0
    for match in _FILLED.finditer(text):
        filled = f'"${{{match[1]}?is not set on this node}}"' if match[1] else match[0]
        pieces += [_literal(text[done : match.start()]), filled]
        done = match.end()
    return "".join([*pieces, _literal(text[done:])]) or "''"


def _literal(text: str) -> str:
    return text and shlex.quote(text)
