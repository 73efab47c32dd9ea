"""Checks that a sweep's settings and its command fit each other, and our limits."""

from __future__ import annotations

import json
from collections.abc import Iterator

from clustertool.config.all_parameters import ParameterSet
from clustertool.config.item import MAX_VARIABLE_BYTES, Item
from clustertool.errors import InputError, nearest
from clustertool.model.command.arguments import truth_of, words_of
from clustertool.model.command.template import (
    WORD_LISTS,
)
from clustertool.model.plan import SweepPlan
from clustertool.model.search_method import Choice, SearchMethod
from clustertool.model.space import Space, Value, texts

MAX_SETTINGS_BYTES = 1_000_000_000
MAX_WORDS = 1_000  # of one list, so that the command stays within Linux's limit on an argument
_TAKE_ALL = {*WORD_LISTS, "args_json", "args_json_file"}


def unused_parameters(plan: SweepPlan, parameters: ParameterSet, known: list[str]) -> Iterator[str]:
    used = plan.names
    if (used - set(parameters.names)) & _TAKE_ALL:
        return
    for name in (name for name in parameters.names if name not in used):
        is_slip = name not in known and not parameters.by_name[name].mark
        if is_slip and (near := nearest(name, known)):
            raise InputError(f"--set: nothing uses `{name}`. Did you mean `{near}`?")
        if not plan.formats.is_wandb:  # where `wandb.config` has it
            yield f"The command does not use {{{{{name}}}}}; it is only in $CLUSTERTOOL_PARAMS."


def check_forms(root: Item, plan: SweepPlan, parameters: ParameterSet) -> None:
    """Every value suits the `?` or `...` that passes it."""
    for place in (plan.resuming.command or plan.command).placeholders:
        is_all = place.name == "flags" and place.name not in parameters.names
        for name in (
            parameters.names if is_all else [place.name] * bool(place.is_list or place.switch)
        ):
            values = [setting[name] for setting in parameters.listed if name in setting]
            item, drawn = root.get("trials"), None
            if parameter := parameters.by_name.get(name):
                item, drawn = parameter.item, parameter.distribution
                values += drawn.values if isinstance(drawn, Choice) else ()
            if place.switch and drawn and not isinstance(drawn, Choice):
                raise item.error(f"`{name}` turns a flag on or off. List [true, false] for it.")
            for value in values:
                if place.switch and truth_of(value.text) is None:
                    raise item.error(
                        f"`{name}` turns a flag on or off, so it cannot be `{value.text[:80]}`. "
                        "Use true or false."
                    )
                is_spread = place.is_list or isinstance(value.typed, list)
                if is_spread and len(words_of(value.text, value.typed)) > MAX_WORDS:
                    raise item.error(
                        f"a list of `{name}` has more than {MAX_WORDS:,} members. Put it in a file."
                    )


def check_size(root: Item, method: SearchMethod, space: Space) -> None:
    """A setting must fit in $CLUSTERTOOL_PARAMS, and a grid's settings in memory."""

    def size(name: str, value: Value) -> int:
        return len(json.dumps([name, value.text]))

    drawn = {n: d.values for n, d in method.distributions.items() if isinstance(d, Choice)}
    largest = sum(
        size(name, max(values, key=lambda value: len(value.text.encode(errors="replace"))))
        for name, values in {**space.axes, **drawn}.items()
    ) + max((len(json.dumps(texts(setting))) for setting in space.listed), default=0)
    item = root.get("parameters") or root.get("trials")
    if largest > MAX_VARIABLE_BYTES:
        raise item.error(
            f"one setting has more than {MAX_VARIABLE_BYTES:,} bytes. Put long values in files, "
            "and pass their paths."
        )
    if largest * space.size > MAX_SETTINGS_BYTES:
        raise item.error(
            f"{space.size:,} settings of up to {largest:,} bytes make more than "
            f"{MAX_SETTINGS_BYTES // 10**9} GB. Move what is constant into `command`, or a file."
        )


def check_complete(root: Item, plan: SweepPlan, parameters: ParameterSet) -> None:
    """Every listed setting gives what the command needs."""
    needed = (plan.names & set(parameters.names)) - parameters.by_name.keys()
    for member, setting in zip(root.get("trials").members(), parameters.listed, strict=False):
        for name in sorted(needed - setting.keys()):
            raise member.error(f"this setting lacks `{name}`, which the command uses. Add it.")
