"""What has happened since the user last looked, in a few lines for each sweep."""

from __future__ import annotations

from typing import Any

from clustertool.model.cluster_events import ClusterEvent, EventKind
from clustertool.model.cost import Cost
from clustertool.model.host_ranges import fold
from clustertool.model.sweeps import RESUMABLE, TrialState
from clustertool.model.text import clipped, counted, dollars, moment, number, plain
from clustertool.report.account import on_demand_line
from clustertool.report.ranking import MAX_VALUE_WIDTH
from clustertool.report.sweeps import next_commands
from clustertool.results.news import (
    ANNOUNCED,
    FailureNews,
    InterruptionNews,
    News,
    SweepNews,
    Winner,
)
from clustertool.results.troubles import InterruptionKind

IN_FULL, IN_ONE_LINE = 4, 8  # sweeps; the rest are only named
NAMED, SHOWN_CAUSES, SHOWN_PARAMETERS = 20, 3, 6
LINE_CHARACTERS = 300


def news_text(news: News) -> str:
    """Empty if nothing has happened."""
    if not news:
        return ""
    # First those that wait for the user, then the latest, then the others that went wrong.
    sweeps = sorted(news.sweeps, key=lambda one: _urgency(one, one is news.sweeps[-1]))[::-1]
    brief, rest = sweeps[IN_FULL:][:IN_ONE_LINE], sweeps[IN_FULL:][IN_ONE_LINE:]
    paused = {sweep.name for sweep in sweeps if sweep.paused}  # their own lines say so
    lines = _event_lines([event for event in news.events if event.sweep not in paused])
    for sweep in sweeps[:IN_FULL]:
        lines += [_headline(sweep), *(f"  {line}" for line in _details(sweep))]
    lines += [f"{_headline(sweep)} {_in_brief(sweep)}".rstrip() for sweep in brief]
    if rest:
        names = ", ".join(sweep.address for sweep in rest[:NAMED]) + ", …" * bool(rest[NAMED:])
        lines.append(f"Also news of {names}. For one of them: fab status --again --name NAME")
    lines += map(_interruption_line, news.interruptions)
    lines += ["The master was reclaimed, and another took over."] * bool(news.masters_reclaimed)
    if news.spent_usd:
        instead = on_demand_line(Cost(news.spent_usd, on_demand_usd=news.on_demand_usd))
        lines.append(f"It has cost {dollars(news.spent_usd)} since launch. {instead}".rstrip())
    heading = f"Since you last looked ({moment(news.since)}):" if news.since else "So far:"
    return "\n".join([heading, *(f"  {plain(line)}" for line in lines)])


def news_json(news: News) -> dict[str, Any] | None:
    fields = (name for name in news.__struct_fields__ if name != "look")
    return {name: getattr(news, name) for name in fields} if news else None


def _urgency(sweep: SweepNews, is_latest: bool) -> tuple[bool, bool, bool]:
    return bool(sweep.paused), is_latest, bool(sweep.failures or sweep.hook_failures)


def _headline(sweep: SweepNews) -> str:
    is_cut_off = sweep.counts.keys() & {TrialState.CANCELLED, TrialState.KILLED}
    how = "was stopped" if is_cut_off else "finished"
    how = how if sweep.ended else "is paused" if sweep.paused else "goes on"
    counts = ", ".join(f"{count:,} {state}" for state, count in sweep.counts.items())
    return f"{sweep.address} {how}: {counts}."


def _in_brief(sweep: SweepNews) -> str:
    if sweep.best:
        return _winner_text(sweep.best)
    return clipped(sweep.failures[0].cause if sweep.failures else sweep.no_winner, 100)


def _details(sweep: SweepNews) -> list[str]:
    name = f"--name {sweep.address}"
    lines = [f"It paused because {sweep.paused}."] if sweep.paused else []
    if sweep.best:
        lines.append(f"{_winner_text(sweep.best)} The ranking: fab results {name}")
    elif sweep.no_winner:
        lines.append(sweep.no_winner)
    lines += [f"Warning: {warning}" for warning in sweep.warnings[:1]]
    for failure in sweep.failures[:SHOWN_CAUSES]:
        lines += _failure_lines(sweep, failure)
    if others := sum(failure.count for failure in sweep.failures[SHOWN_CAUSES:]):
        lines.append(f"{others:,} more had other causes: fab results {name}")
    lines += [_first_line(text) for text in sweep.hook_failures[:SHOWN_CAUSES]]
    is_advised = any(failure.advice for failure in sweep.failures)
    can_resume = sweep.paused or sweep.hook_failures or sweep.counts.keys() & set(RESUMABLE)
    if can_resume and (not is_advised or TrialState.CANCELLED in sweep.counts):
        lines.append(f"To {'go on' if sweep.paused else 'run the rest again'}: fab resume {name}")
    return lines


def _winner_text(best: Winner) -> str:
    words = [f"{name}={clipped(text, MAX_VALUE_WIDTH)}" for name, text in best.varied.items()]
    words[SHOWN_PARAMETERS:] = ["…"] * bool(words[SHOWN_PARAMETERS:])
    value = f"{best.metric} {number(best.value)}"
    if best.repeats:
        value = f"mean {best.metric} {number(best.mean)} of {counted(best.repeats, 'run')}"
    setting = f" with {' '.join(words)}" * bool(words)
    return f"Best: trial {best.trial}, {value}{setting}."


def _failure_lines(sweep: SweepNews, failure: FailureNews) -> list[str]:
    lines = [
        f"{failure.count:,} {failure.state}: {failure.cause}",
        f"  Log: fab logs --name {sweep.address} --trial {failure.trial}",
    ]
    if advice := failure.advice:
        commands = next_commands(sweep.address, bool(sweep.paused))
        lines.append(f"  {advice.fix} Then: {commands[advice.then]}")
    return lines


def _interruption_line(news: InterruptionNews) -> str:
    nodes = clipped(fold(news.nodes), 80)
    trials = f"{counted(news.trials, 'trial')} {'was' if news.trials == 1 else 'were'} interrupted"
    if news.kind is InterruptionKind.LOST:
        because = " because" if news.trials == 1 else ", the latest because"
        cause = _first_line(news.cause).rstrip(".")
        return f"{trials} on {nodes}{because} {cause}."
    lead = "Reclaimed" if news.kind is InterruptionKind.RECLAIMED else "Preempted on"
    return f"{lead} {nodes}: {trials}." if news.trials else f"{lead} {nodes}."


def _event_lines(events: list[ClusterEvent]) -> list[str]:
    """The last of each kind."""
    lines = []
    for kind in ANNOUNCED:
        if not (alike := [event for event in events if event.kind is kind]):
            continue
        when, cause = moment(alike[-1].at), _first_line(alike[-1].cause).rstrip(".")
        nodes = clipped(fold(list(dict.fromkeys(e.node for e in alike if e.node))), 80)
        sweeps = clipped(", ".join(dict.fromkeys(e.sweep for e in alike if e.sweep)), 80)
        line = {
            EventKind.SHUTDOWN: f"The cluster shut down at {when}, because {cause}.",
            EventKind.BUDGET: f"Budget, at {when}: {cause}. See: fab cost",
            EventKind.NEEDS_LOGIN: f"{nodes} needed a login at {when}: {cause}.",
            EventKind.STALLED: f"{sweeps} could not go on at {when}: {cause}.",
            EventKind.PAUSED: f"{sweeps} paused at {when}, because {cause}.",
        }[kind]
        lines.append(line)
    return lines


def _first_line(text: str) -> str:
    return clipped(text.partition("\n")[0], LINE_CHARACTERS)
