"""Why a ranking may be wrong, in words. No I/O."""

from __future__ import annotations

import collections
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence

from clustertool.errors import nearest
from clustertool.model.plan import Metric
from clustertool.model.sweeps import RAN_WELL, TrialState
from clustertool.results.series import Tier, base_of, full_name, is_main
from clustertool.results.series_choice import ranked_alike
from clustertool.results.summary import COUNTERS, SOURCE_TEXT
from clustertool.results.trial_result import TrialResult

LISTED_NAMES = 20
LISTED_KINDS = 5

_MEANINGS = {
    Tier.VAL: ", from validation",
    Tier.EVAL: ", from evaluation",
    Tier.TEST: ", from evaluation on the test set",
    Tier.MEANS: ", the running mean at the end of each epoch",
}
_SPLITS = ("train", "val", "test", "eval")
_NAMES_A_SPLIT = re.compile(r"(?i)(?<![a-z])(train|val|test|eval|dev)")


def ranking_warnings(
    sweep: str, metric: Metric | None, trials: Sequence[TrialResult]
) -> dict[str, str]:
    """By their kind, so that one who follows a sweep can say each once."""
    if not metric:
        return {}
    found, trials = {}, ranked_alike(trials)
    if undecided := no_winner_text(sweep, metric, trials):
        found["no winner"] = undecided
    lacking = [trial for trial in trials if metric.name not in trial.metrics and not trial.series]
    if unread := [t for t in lacking if t.unread and t.state is not TrialState.RUNNING]:
        found["unread"] = f"`{metric.name}` is unknown for {_subject(unread)}: {unread[0].unread}"
    lacking = [t for t in lacking if t.state is TrialState.SUCCEEDED and not t.unread]
    if others := [trial for trial in lacking if trial.candidates]:
        ranking = next(full_name(t.series[0]) for t in trials if t.series)
        found["other series"] = (
            f"{_subject(others)} ended without `{ranking}`, which ranks the others, and cannot be "
            f"ranked. To take another: {choosing_command(sweep, others[0].candidates[0].series)}"
        )
    if void := [t for t in trials if any(c.nulls and c.series in t.series for c in t.candidates)]:
        found["nulls"] = (
            f"`{metric.name}` turned null for good in {_subject(void)}, so it counts as NaN there."
        )
    if missing := [trial for trial in lacking if not trial.candidates]:
        seen = dict.fromkeys(name for trial in missing for name in trial.metrics)
        found["missing"] = (
            f"{_subject(missing)} ended without `{metric.name}`, and cannot be ranked. "
            f"{unseen_text(metric, seen)} "
            f"To see what is read: fab metrics --name {sweep} --trial {missing[0].trial}"
        )
    if mixed := next(filter(None, (mixed_text(metric.name, t.kinds) for t in trials)), ""):
        found["mixed"] = f"{mixed} To read the logs again: fab metrics --name {sweep} --apply"
    sources = {t.reading.source: t for t in trials if t.reading and t.state is TrialState.SUCCEEDED}
    if len(sources) > 1:
        places = ", ".join(f"{SOURCE_TEXT[source]} in {t.trial}" for source, t in sources.items())
        found["sources"] = f"`{metric.name}` does not come from one place in all trials: {places}."
    if crashed := [] if metric.allow_crashes else _with_crashes(trials):
        found["crashes"] = (
            f"A part of {_subject(crashed)} crashed ({crashed[0].doubted_crash}), and the script "
            f"may not have handled that. See: fab logs --name {sweep} --trial {crashed[0].trial}"
        )
    return found


def crashed_leader_text(
    sweep: str, metric: Metric | None, leaders: Sequence[TrialResult], among: str = ""
) -> str:
    """Empty unless the trials that would win may owe that to a crash. `among` is as `model=vit`."""
    if not metric or metric.allow_crashes:
        return ""
    crashed = [trial for trial in _with_crashes(leaders) if trial.score(metric) is not None]
    if not crashed:
        return ""
    return (
        f"{sweep} has no winner{among and f' for {among}'}, because "
        f"a part of trial {crashed[0].trial}, which leads, crashed "
        f"({crashed[0].doubted_crash}). If the script handles that, set `allow_crashes: true` "
        f"under `metric`. Then, with nothing rerun: fab metrics --name {sweep} --sweep FILE --apply"
    )


def _with_crashes(trials: Sequence[TrialResult]) -> list[TrialResult]:
    return [t for t in trials if t.doubted_crash and t.state is TrialState.SUCCEEDED]


def no_winner_text(sweep: str, metric: Metric | None, trials: Sequence[TrialResult]) -> str:
    """Why the trials' values cannot be compared, and the command that settles it. Else empty."""
    ranked = [t for t in trials if t.state in RAN_WELL and t.score(metric) is not None]
    versions = collections.Counter(trial.all_code for trial in ranked if trial.code)
    if len(versions) > 1:
        listed = ", ".join(f"{count:,} ran {code}" for code, count in versions.items())
        return (
            f"{sweep} has no winner, because its trials ran different versions of the code "
            f"({listed}). To rerun those of the older code: "
            f"fab resume --name {sweep} --rerun-old-code"
        )
    if not metric:
        return ""
    compared = [trial for trial in ranked_alike(trials) if trial.state in RAN_WELL]
    if tied := next((trial for trial in compared if trial.series[1:]), None):
        return f"{sweep} has no winner, because " + undecided_text(
            metric.name, tied, f"in trial {tied.trial}", choosing_command(sweep, tied.series[0])
        )
    newer = {name for trial in compared if not trial.kinds for name in trial.series}
    is_borrowed = any(base_of(name) != metric.name for name in newer)
    if newer - {metric.name} and any(
        trial.kinds and (is_borrowed or mixed_text(metric.name, trial.kinds)) for trial in compared
    ):
        return (
            f"{sweep} has no winner, because an older clustertool read some of its logs, and did "
            f"not keep the series of `{metric.name}` apart. To read them again, with nothing "
            f"rerun: fab metrics --name {sweep} --apply"
        )
    return ""


def undecided_text(name: str, trial: TrialResult, where: str, command: str) -> str:
    values = {c.series: c.reading.value if c.reading else c.last for c in trial.candidates}
    listed = ", ".join(f"`{full_name(one)}` ({values[one]:.6g})" for one in trial.series)
    return (
        f"`{name}` may mean any of these {where}: {listed}. "
        f"To choose one, with nothing rerun: {command}"
    )


def choosing_command(sweep: str, series: str) -> str:
    return f"fab metrics --name {sweep} --metric {shlex.quote(full_name(series))} --apply"


def choice_text(sweep: str, metric: Metric | None, trials: Sequence[TrialResult]) -> str:
    """Which series ranks, where the name may stand for several or is not the series' own."""
    for trial in trials if metric else ():
        if text := chosen_text(trial, lambda series: choosing_command(sweep, series)):
            return text
    return ""


def chosen_text(trial: TrialResult, command: Callable[[str], str]) -> str:
    if len(trial.series) != 1:
        return ""
    (chosen,) = trial.series
    others = sorted(
        (c.series for c in trial.candidates if c.series != chosen), key=lambda s: not is_main(s)
    )
    if not others:
        is_borrowed = base_of(chosen) != base_of(trial.metric)
        return f"Ranked by `{chosen}`." * is_borrowed
    listed = ", ".join(f"`{full_name(name)}`" for name in others[:LISTED_KINDS])
    more = f" and {len(others) - LISTED_KINDS} more" if others[LISTED_KINDS:] else ""
    meaning = _MEANINGS.get(next(c.option.tier for c in trial.candidates if c.series == chosen), "")
    return (
        f"Ranked by `{full_name(chosen)}`{meaning}, and not by {listed}{more}. "
        f"To take another: {command(others[0])}"
    )


def unseen_text(metric: Metric, seen: Iterable[str]) -> str:
    names = [name for name in seen if name not in COUNTERS]
    advice = "Its `pattern` matched no number." if metric.pattern else ""
    if not names:
        return f"No other name was seen. {advice or 'Give `metric` a `pattern`.'}"
    same = [name for name in names if _letters(name) == _letters(metric.name)]
    near = same[0] if same else nearest(metric.name, names)
    listed = ", ".join(f"`{name}`" for name in names[:LISTED_NAMES])
    more = f" and {len(names) - LISTED_NAMES} more" if names[LISTED_NAMES:] else ""
    advice = advice or (f"Did you mean `{near}`?" if near else "")
    return f"The names seen: {listed}{more}. {advice}".rstrip()


def mixed_text(name: str, kinds: Collection[str]) -> str:
    """What the first release took for one series."""
    if "twice" in kinds:
        return f"`{name}` is printed twice in one line, and the later value counts."
    if "meter" in kinds:
        return f"`{name}` is printed with a second number in brackets, and the first counts."
    if _NAMES_A_SPLIT.search(name):  # `val_loss` is the same on any split's line
        kinds = {"" if kind in _SPLITS else kind for kind in kinds}
    if len(kinds) < 2:
        return ""
    listed = " and ".join(kind or "other" for kind in sorted(kinds, reverse=True)[:LISTED_KINDS])
    return f"`{name}` is printed on {listed} lines, and all of them count."


def _subject(trials: list[TrialResult]) -> str:
    return f"{len(trials):,} trials" if trials[1:] else f"trial {trials[0].trial}"


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
