"""Check flags' values. Fabric hands them over as text."""

from __future__ import annotations

from clustertool.config.item import Item
from clustertool.errors import InputError


def required(flag: str, value: str | None, example: str) -> str:
    if not value:
        raise InputError(f"--{flag} is needed, as in --{flag} {example}")
    return value


def or_all(hosts: str | None) -> str:
    """An empty `--hosts "$UNSET"` stays empty, and is refused."""
    return "all" if hosts is None else hosts


def whole_number(flag: str, value: object, least: int = 0, most: int = 65535) -> int | None:
    return None if value is None else _item(flag, value).integer(least=least, most=most)


def seconds(flag: str, value: object) -> float | None:
    return None if value is None else _item(flag, value).duration_s(0)


def _item(flag: str, value: object) -> Item:
    return Item(str(value), "the command line", f"--{flag}", quoted=True)
