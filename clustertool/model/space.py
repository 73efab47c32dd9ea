"""The settings that a sweep tries."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Iterator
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

    def combinations(self) -> Iterator[Setting]:
        """In order: the last axis varies fastest."""
        for base in self.listed or [{}]:
            for values in itertools.product(*self.axes.values()):
                yield {**base, **dict(zip(self.axes, values, strict=True))}

    def settings(self) -> dict[str, Setting]:
        """By trial id."""
        return {trial_id(setting): setting for setting in self.combinations()}


def constants_of(settings: list[Setting]) -> Setting:
    """The parameters that have one value throughout."""
    return {
        name: value
        for name, value in (settings[0] if settings else {}).items()
        if all(name in other and other[name].text == value.text for other in settings)
    }


MAX_DEPTH = 32
