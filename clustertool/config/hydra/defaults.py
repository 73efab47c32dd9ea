"""The keys of a Hydra program's default configuration, composed from its YAML files."""

from __future__ import annotations

import contextlib
import posixpath
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from clustertool.config.script import source_of

MANDATORY = "???"
MAX_FILES = 200
MAX_KEYS = 10_000

_HEADER = re.compile(rb"\A(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)")


def config_file(folder: Path, name: str) -> Path:
    return folder / (name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")


def composed(folder: Path, name: str) -> dict[str, object]:
    """By dotted key. A config group that must be chosen is there too, as `MANDATORY`."""
    composer = _Composer(folder)
    composer.add(name, "", is_placed=False)
    return {key: value for key, value in composer.values.items() if not key.startswith("hydra.")}


class _Composer:
    def __init__(self, folder: Path) -> None:
        self.values: dict[str, object] = {}
        self._folder = folder
        self._chosen: dict[str, object] = {}  # by `override GROUP: NAME`
        self._files = 0

    def add(self, name: str, package: str, is_placed: bool) -> None:
        """`is_placed` if the defaults list names the package, which outranks the file's header."""
        self._files += 1
        if self._files > MAX_FILES:  # the lists may form a ring
            return
        source = source_of(config_file(self._folder, name))
        content, here = _loaded(source), posixpath.dirname(name)
        if not is_placed and (header := _HEADER.match(source)):
            named = header[1].decode(errors="replace").replace("_group_", here)
            package = _within("", named.replace("_name_", posixpath.basename(name)))
        listed = content.pop("defaults", None)
        entries = list(_entries(listed if isinstance(listed, list) else []))
        for words, option in entries:
            if words[:1] == ["override"]:
                self._chosen.setdefault(_group(here, words[-1]), option)
        for words, option in entries + [([], "_self_")] * (([], "_self_") not in entries):
            if option == "_self_":
                self.values |= _flat(content, package)
            elif not words:
                path, at, place = str(option).partition("@")
                group = posixpath.dirname(path)
                self._add_option(here, group + at + place, posixpath.basename(path), package)
            elif words[0] != "override":
                option = self._chosen.get(_group(here, words[-1]), option)
                for one in option if isinstance(option, list) else [option]:
                    self._add_option(here, words[-1], one, package)

    def _add_option(self, here: str, written: str, option: object, package: str) -> None:
        group, _, place = written.partition("@")
        if option == MANDATORY:
            self.values[_group(here, written)] = MANDATORY
        elif option is not None:
            name = posixpath.join(_group(here, group), str(option))
            self.add(name, _within(package, place or group), is_placed=bool(place))


def _entries(listed: list[object]) -> Iterator[tuple[list[str], object]]:
    for entry in listed:
        if isinstance(entry, dict):
            yield from ((str(key).split(), option) for key, option in entry.items())
        else:
            yield [], entry


def _group(here: str, written: str) -> str:
    return posixpath.join(here, written).strip("/")


def _within(package: str, place: str) -> str:
    parts = re.split(r"[./]", f"{package}.{place}".rpartition("_global_")[2])
    return ".".join(part for part in parts if part not in ("", "_here_"))


def _loaded(source: bytes) -> dict[object, object]:
    with warnings.catch_warnings(), contextlib.suppress(YAMLError, ValueError, RecursionError):
        warnings.simplefilter("ignore")
        if isinstance(content := YAML(typ="safe", pure=True).load(source), dict):
            return content
    return {}


def _flat(content: dict[object, object], package: str) -> Iterator[tuple[str, object]]:
    """Breadth first and bounded, since YAML's aliases can make a tree without end."""
    waiting = [(f"{package}.{key}".lstrip("."), value) for key, value in content.items()]
    for key, value in waiting:
        if isinstance(value, dict) and value:
            waiting += [(f"{key}.{k}", v) for k, v in value.items()] * (len(waiting) < MAX_KEYS)
        else:
            yield key, value
