"""All the parameters of a sweep, as its file, an earlier search and `--set` leave them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from clustertool.config.item import Item
from clustertool.config.parameters import Parameter
from clustertool.model.search_method import Choice
from clustertool.model.space import Setting, Space, constants_of


@dataclass(frozen=True)
class ParameterSet:
    listed: list[Setting]
    by_name: dict[str, Parameter]
    replaced: tuple[Parameter, ...] = ()  # by winners, which keep their nesting and their marks

    @property
    def names(self) -> list[str]:
        return Space(self.listed, {name: [] for name in self.by_name}).names

    @property
    def paths(self) -> dict[str, tuple[str, ...]]:
        return {".".join(p.path): p.path for p in self._all if len(p.path) > 1}

    @property
    def marks(self) -> tuple[tuple[str, str], ...]:
        return tuple((".".join(p.path), p.mark) for p in self._all if p.mark)

    @property
    def _all(self) -> tuple[Parameter, ...]:
        return (*self.replaced, *self.by_name.values())

    def starting_from(
        self, winners: list[Setting], inherited: Setting, repeated: str
    ) -> ParameterSet:
        """Put `winners` in place of our settings, and keep what they leave open."""
        if repeated in self.by_name:
            winners = [{n: v for n, v in winner.items() if n != repeated} for winner in winners]
        taken = set(Space(winners, {}).names)
        constants = {
            name: Parameter(Item("", "--best-of", name), Choice((value,)), (name,))
            for name, value in {**inherited, **constants_of(self.listed)}.items()
        }
        kept = {n: p for n, p in {**constants, **self.by_name}.items() if n not in taken}
        return ParameterSet(winners, kept, tuple(p for n, p in self.by_name.items() if n in taken))

    def changed(self, changes: dict[str, Parameter], removals: Collection[str]) -> ParameterSet:
        """To set or remove a group of nested parameters does so with all that it holds."""
        paths = self.paths
        groups = {
            ".".join(path[:n]): path[:n] for path in paths.values() for n in range(1, len(path))
        }
        gone = {*removals, *(changes.keys() & groups.keys())}
        within = (*(f"{name}." for name in removals if name not in self.names),)

        def stays(name: str) -> bool:
            path = paths.get(name, ())
            in_group = any(".".join(path[:n]) in gone for n in range(1, len(path)))
            return name not in gone and not in_group and not name.startswith(within)

        parameters = {name: p for name, p in self.by_name.items() if stays(name)}
        for name, change in changes.items():
            group = max((g for g in groups if name.startswith(f"{g}.")), key=len, default="")
            path = (*groups[group], name[len(group) + 1 :]) if group else (name,)
            if old := self.by_name.get(name):
                change = replace(change, mark=change.mark or old.mark)
                path = old.path
            parameters[name] = replace(change, path=path)
        listed = [
            {n: v for n, v in s.items() if stays(n) and n not in changes} for s in self.listed
        ]
        return ParameterSet(listed, parameters, self.replaced)

    def check(self) -> None:
        """No name has two sources, and none is both a value and a group."""
        in_trials = set(Space(self.listed, {}).names)
        paths = {(name,) for name in in_trials} | {p.path for p in self.by_name.values()}
        for name, parameter in self.by_name.items():
            if name in in_trials:
                raise parameter.item.error(f"`{name}` is in `trials` too. Keep one.")
            for n in range(1, len(parameter.path)):
                if parameter.path[:n] in paths:
                    group = ".".join(parameter.path[:n])
                    raise parameter.item.error(f"`{group}` has a value, and holds `{name}` too.")
