"""One value of a file, and the ways to read it. Each refusal says where and what to do."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clustertool.errors import InputError, suggest

MAX_VALUES = 2_000_000
MAX_VARIABLE_BYTES = 100_000  # Linux allows 128 KiB, for an argument too
MAX_DURATION_S = 1e6 * 86400
NO_COMMA = "Write numbers with a decimal point and no comma: 0.5, 1000."

_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {
    text: text.lower() == "true" for text in ("true", "True", "TRUE", "false", "False", "FALSE")
}
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,30})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_AMOUNT = r"(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_TERM = re.compile(
    rf"({_AMOUNT})\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|)\s*"
)
_UNIT_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_NUMBER = 100
_COMMA = re.compile(r"\s*[-+$]?[0-9.]+,[0-9][\w.,+-]*\s*")
_LONG_WORD = re.compile(r"(\S{80})\S{220,}")
_SWITCH = ("true", "false", "yes", "no", "on", "off")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(slots=True)
class Item:
    value: str | list[Item] | dict[str, Item]
    where: str
    key: str = ""
    quoted: bool = False
    source: str = ""  # as it was written; empty for a list or mapping without brackets
    key_where: str = ""
    is_row: bool = False  # of a table, in which quotes say nothing of a value

    def __bool__(self) -> bool:
        """False for a key that is missing or has no value."""
        return self.quoted or self.value not in _NULLS

    def error(self, problem: str, lines_down: int = 0) -> InputError:
        file, _, line = self.where.rpartition(":")
        where = f"{file}:{int(line) + lines_down}" if line.isdigit() else self.where
        return InputError(f"{where}: " + _LONG_WORD.sub(r"\1…", problem))

    def wrong(self, expected: str) -> InputError:
        kinds = {list: "a list", dict: "a mapping"}
        found = kinds.get(type(self.value), f"`{self.value}`" if self.value else "empty")
        subject = f"`{self.key}`" if self.key else "the file"
        has_comma = isinstance(self.value, str) and _COMMA.fullmatch(self.value[:_LONGEST_NUMBER])
        advice = f" {NO_COMMA}" if has_comma else ""
        return self.error(f"{subject} is {found[:80]}, but must be {expected}.{advice}")

    def entries(self) -> dict[str, Item]:
        if isinstance(self.value, dict):
            return self.value
        if self:
            raise self.wrong("a mapping, with `key: value` lines")
        return {}

    def with_keys(self, *known: str) -> Item:
        for key, item in self.entries().items():
            if key not in known:
                at_key = Item("", item.key_where or item.where)
                raise at_key.error(f"unknown key `{item.key}`. {suggest(key, known)}")
        return self

    def get(self, key: str) -> Item:
        absent = Item("", self.where, f"{self.key}.{key}" if self.key else key)
        return self.entries().get(key, absent)

    def require(self, key: str, example: str) -> Item:
        item = self.get(key)
        if not item or item.value == "":
            raise item.error(f"`{item.key}` is missing. Add it, as in `{key}: {example}`.")
        return item

    def members(self) -> list[Item]:
        """A list; one value stands for a list of one."""
        if isinstance(self.value, list):
            return self.value
        return [self] if self else []

    def text(self, default: str = "") -> str:
        if not isinstance(self.value, str):
            raise self.wrong("text (put it in quotes if it holds `: ` or starts with a bracket)")
        if "\0" in self.value:
            raise self.error(f"`{self.key}` holds a NUL character. Remove it.")
        return self.value if self else default

    def texts(self) -> tuple[str, ...]:
        return tuple(member.text() for member in self.members() if member)

    def choice(self, choices: Collection[str], default: str) -> str:
        written = self.text(default).strip()
        for choice in choices:
            if choice.lower() == written.lower():
                return choice
        raise self.error(f"`{self.key}` cannot be `{written}`. {suggest(written, choices)}")

    def integer(self, default: int = 0, least: int = 0, most: int = 1_000_000) -> int:
        if not self:
            return default
        number = self._number()
        if number is None or not least <= number <= most or not number.is_integer():
            raise self.wrong(f"a whole number from {least} to {most:,}")
        if re.search(r"\.[0-9]{3}$", self.text().strip()):  # a thousand, to half of the world
            raise self.wrong("a whole number with no point in it")
        return int(number)

    def optional_integer(self, most: int) -> int | None:
        return self.integer(most=most) if self else None

    def number(self, default: float) -> float:
        if not self:
            return float(default)
        if (number := self._number()) is None:
            raise self.wrong("a number, such as 0.5 or 1e-3")
        return number

    def boolean(self) -> bool:
        return self.choice(_SWITCH, "false") in _SWITCH[::2]

    def dollars(self) -> float | None:
        if not self:
            return None
        number = self._number("$")
        if number is None or not 0 < number < 1e9:
            raise self.wrong("an amount of US dollars above zero, such as 50 or 0.60")
        return number

    def duration_s(self, default: float) -> float:
        if not self:
            return default
        written = self._short().lower()
        terms = _TERM.findall(written)
        units = [_UNIT_S[unit[:1]] for _, unit in terms]
        # `1h30m`, but not `1h30`, whose 30 may be minutes or seconds, and not `5m5m`.
        is_clear = len(terms) == 1 or (
            all(unit for _, unit in terms) and units == sorted(set(units), reverse=True)
        )
        seconds = sum(float(amount) * _UNIT_S[unit[:1]] for amount, unit in terms)
        if _TERM.sub("", written) or not is_clear or not 0 < seconds < MAX_DURATION_S:
            raise self.wrong("a duration above zero, such as 90, 90s, 10m, 2h or 1d")
        return seconds

    def _short(self) -> str:
        is_short = isinstance(self.value, str) and len(self.value) <= _LONGEST_NUMBER
        return str(self.value).strip() if is_short else ""

    def _number(self, sign: str = "") -> float | None:
        written = re.sub("(?<=[0-9])_(?=[0-9])", "", self._short().removeprefix(sign))
        is_number = _FLOAT.fullmatch(written) and math.isfinite(float(written))
        return float(written) if is_number else None

    def path(self, folder: Path, must_exist: bool = True) -> Path:
        """On the user's machine, from the folder of the file that holds it."""
        path = Path(os.path.normpath(folder / os.path.expanduser(self.text())))
        if must_exist and not os.path.exists(path):
            raise self.error(
                f"`{self.key}`: {path} does not exist. Paths are relative to this file."
            )
        return path

    def pattern(self) -> re.Pattern[str]:
        try:
            return re.compile(self.text())
        except re.error as error:
            raise self.wrong(f"a regular expression ({error})") from None

    def variable_name(self, name: str) -> str:
        if not _VARIABLE.fullmatch(name):
            raise self.error(f"`{name}` cannot name a variable. Use letters, digits and `_`.")
        return name

    def environment(self) -> dict[str, str]:
        return {item.variable_name(name): item.argument() for name, item in self.entries().items()}

    def argument(self) -> str:
        """Text that a program is started with."""
        if len(self.text().encode(errors="replace")) > MAX_VARIABLE_BYTES:
            raise self.error(
                f"`{self.key}` has more than {MAX_VARIABLE_BYTES:,} bytes. Put it in a file."
            )
        return self.text()

    def typed(self) -> Any:
        """The value for JSON and Python. `007` and `no` stay text; `1e-5` is a number."""
        if isinstance(self.value, list):
            return [member.typed() for member in self.value]
        if isinstance(self.value, dict):
            return {key: member.typed() for key, member in self.value.items()}
        if self.quoted:
            return self.value
        if not self:
            return None
        if _INTEGER.fullmatch(self.value):
            return int(self.value)
        if _FLOAT.fullmatch(self.value) and math.isfinite(float(self.value)):
            return float(self.value)
        return _BOOLEANS.get(self.value, self.value)
