"""The settings that a sweep tries."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from typing import Any

from msgspec import Struct


class Value(Struct, frozen=True, array_like=True):
    text: str  # what the program gets: exactly what the user wrote
    typed: Any  # what JSON and the library give


Setting = dict[str, Value]


def texts(setting: Setting) -> dict[str, str]:
    return {name: value.text for name, value in setting.items()}


def typed(setting: Setting) -> dict[str, Any]:
    return {name: value.typed for name, value in setting.items()}


def trial_id(setting: Setting) -> str:
    # Twelve digits: among a million trials, fewer would be likely to collide.
    return hashlib.sha256(json.dumps(texts(setting), sort_keys=True).encode()).hexdigest()[:12]


class Space(Struct, frozen=True):
    """Each listed setting with every combination of the axes."""

    listed: list[Setting]
    axes: dict[str, list[Value]]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.listed, self.axes)))

    @property
    def size(self) -> int:
        return max(1, len(self.listed)) * math.prod(map(len, self.axes.values()))

    def settings(self) -> dict[str, Setting]:
        """By trial id, in order: the last axis varies fastest."""
        combined = (
            {**base, **dict(zip(self.axes, values, strict=True))}
            for base in self.listed or [{}]
            for values in itertools.product(*self.axes.values())
        )
        return {trial_id(setting): setting for setting in combined}

    def overridden(self, axes: dict[str, list[Value]]) -> Space:
        listed = [{n: v for n, v in setting.items() if n not in axes} for setting in self.listed]
        return Space(listed, {**self.axes, **axes})

    def starting_from(self, winners: list[Setting], inherited: Setting) -> Space:
        """Put `winners` in place of our settings, and keep what they leave open."""
        taken = set(Space(winners, {}).names)
        constants = {**inherited, **constants_of(self.listed)}
        axes = {**{name: [value] for name, value in constants.items()}, **self.axes}
        return Space(winners, {name: values for name, values in axes.items() if name not in taken})


def constants_of(settings: list[Setting]) -> Setting:
    """The parameters that have one value throughout."""
    return {
        name: value
        for name, value in (settings[0] if settings else {}).items()
        if all(name in other and other[name].text == value.text for other in settings)
    }
