"""The settings that `--best-of` takes from a finished sweep."""

from __future__ import annotations

from collections.abc import Collection

from msgspec import Struct

from clustertool.errors import ClusterToolError, InputError, suggest
from clustertool.model.space import Setting, constants_of
from clustertool.results.ranking import Results


class Winners(Struct, frozen=True):
    settings: list[Setting]  # only the parameters that were searched
    inherited: Setting  # the others, such as a short `epochs`, which the new sweep may change
    notices: list[str]


def winners_of(results: Results, drawn: Collection[str], per: str | None) -> Winners:
    """The best setting, or the best for each value of `per`.

    The parameters in `drawn` count as searched even if they came out alike by chance.
    """
    results.check_whole("--best-of")
    if per is not None and per not in results.parameter_names():
        hint = suggest(per, results.parameter_names())
        raise InputError(f"--per: {results.sweep} has no parameter `{per}`. {hint}")
    if undecided := results.no_winner_per(per) if per else results.no_winner:
        raise ClusterToolError(undecided)
    if not results.best:
        raise ClusterToolError(f"No trial of {results.sweep} has succeeded and reported a metric.")
    best_by_value = results.best_per(per) if per else {}
    best = list(best_by_value.values()) if per else [results.best]
    searched = {*results.varying_parameters(), *drawn, per} - ({results.repeat_over} - {per})
    settings = [{n: v for n, v in result.setting.items() if n in searched} for result in best]
    inherited = constants_of([t.setting for t in results])
    inherited |= {n: v for n, v in results.best.setting.items() if n == results.repeat_over}
    tried = dict.fromkeys(t.setting[per].text for t in results if per and per in t.setting)
    notices = [
        f"{per}={value} is left out: none of its trials succeeded and reported the metric."
        for value in tried
        if value not in best_by_value
    ]
    return Winners(settings, inherited, notices)
