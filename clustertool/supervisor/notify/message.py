"""A message's words and fields, from its events."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.cluster_events import ClusterEvent, EventKind
from clustertool.model.host_ranges import fold
from clustertool.model.sweeps import RESUMABLE, UNFINISHED, TrialState
from clustertool.model.text import (
    clipped,
    counted,
    indented,
    moment,
    number,
    plain,
    value_text,
    without_numbers,
)
from clustertool.results.ranking import Results
from clustertool.store.records import Store
from clustertool.supervisor.notify.events import WENT_WRONG, with_tail
from clustertool.util.masking import masked, scrubbed
from clustertool.util.redaction import redacted, secrets_among

MAX_CAUSES = 2
MAX_DETAIL = 1200  # with the rest, within the 2,000 characters that Discord takes
CAUSE_LINES = 6
LINE_WIDTH = 240
LATE_S = 600.0
# Chat services act on @everyone, <@id>, <!here>, <url|text>, [text](url).
_MARKUP = re.compile(r"@(?=[A-Za-z&!])|<(?=[@!#]|\w+:)|\](?=\()")
_ZERO_WIDTH_SPACE = "\u200b"


class Best(Struct, frozen=True, omit_defaults=True):
    trial: str
    params: dict[str, Any]
    metric: str
    value: float
    mean: float | None = None  # with `repeat_over`: of its setting, which is what won


class Message(Struct, frozen=True, kw_only=True):
    """Its fields are the JSON that a plain address gets."""

    event: str
    cluster: str
    sweep: str | None = None
    counts: dict[TrialState, int] = {}
    best: Best | None = None
    text: str  # whose first line serves as a title
    events: list[EventKind] = []  # all the kinds that it tells of
    id: str = ""  # the same if it is sent again


class SweepFacts(Struct, frozen=True):
    """As they are when the message is written."""

    address: str
    counts: dict[TrialState, int]
    env: dict[str, str]
    results: Results | None = None  # if it has ended, and has not been resumed since
    is_unread: bool = False  # `fab results` would first read some logs again


class _Trouble(NamedTuple):
    trial: str
    node: str
    verb: str
    cause: str


def read_facts(
    store: Store, events: list[ClusterEvent], config: ClusterConfig
) -> SweepFacts | None:
    if not (name := events[0].sweep):
        return None
    env = next(sweep.plan.env for sweep in store.sweeps() if sweep.name == name)
    facts = SweepFacts(store.address(name), store.counts(name), env)
    if not any(event.ends_sweep for event in events):
        return facts
    results, (logs, event_files) = store.ranking(name), store.stale(name)
    if any(result.state in UNFINISHED for result in results):
        return facts
    # The user's machine may be able to read event files that the master could not.
    is_unread = bool(results.metric and (logs or (event_files and config.supervisor != "here")))
    return replace(facts, results=results, is_unread=is_unread)


def compose(
    events: list[ClusterEvent],
    config: ClusterConfig,
    facts: SweepFacts | None,
    secrets: Mapping[str, str],
    now: float,
) -> Message:
    """`events` have one subject, in order; `facts` are given if that is a sweep."""
    main, writer = _main_event(events), _Writer(config, secrets, facts.env if facts else {})
    best = None
    if not facts:
        counts, title = {}, writer.of_cluster(main, events)
    elif main.ends_sweep:
        counts, (title, best) = main.counts, writer.of_end(main, events, facts)
    else:
        counts, title = facts.counts, writer.of_trouble(main, events, facts)
    late = [f"This was at {moment(main.at)}."] * (now - main.at > LATE_S)
    detail = clipped(masked("\n".join(writer.lines), secrets.values()), MAX_DETAIL)
    parts = [f"{config.name}: {title}", *late, detail, *writer.steps]
    return Message(
        event=str(_kind_of(main, events, config.notify.events)),
        cluster=config.name,
        sweep=main.sweep or None,
        counts=counts,
        best=best,
        text=_MARKUP.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", "\n".join(filter(None, parts))),
        events=list(dict.fromkeys(kind for event in events for kind in event.kinds)),
        id=hashlib.sha256(f"{events[-1].key} {events[-1].at}".encode()).hexdigest()[:16],
    )


def message_for_test(config: ClusterConfig) -> Message:
    text = f"{config.name}: a test from fab doctor\nThis cluster's messages will arrive here."
    return Message(event="test", cluster=config.name, text=text)


def _main_event(events: list[ClusterEvent]) -> ClusterEvent:
    """The latest of those that say most."""

    def weight(event: ClusterEvent) -> int:
        if event.ends_cluster:
            return 3 if event.kind is EventKind.BUDGET else 2
        if event.ends_sweep or event.kind is EventKind.PAUSED:
            return 2
        return int(not event.trial)

    return max(reversed(events), key=weight)


def _kind_of(
    main: ClusterEvent, events: list[ClusterEvent], wanted: tuple[EventKind, ...]
) -> EventKind:
    """A job that hung has failed, but `stalled` says more."""
    is_failed_end = main.ends_sweep and main.kind is EventKind.FAILED
    if is_failed_end and {e.kind for e in events if e is not main} == {EventKind.STALLED}:
        return EventKind.STALLED
    return next((kind for kind in main.kinds if kind in wanted), main.kind)


class _Writer:
    """Each `of_…` returns the title, and adds the lines and the next steps."""

    def __init__(
        self, config: ClusterConfig, secrets: Mapping[str, str], env: Mapping[str, str]
    ) -> None:
        self._secrets = [*secrets.values(), *secrets_among(config.env, env)]
        # As after a restart by a command that lacked them, while the trials that had them ran on.
        self._unknown = [name for name in config.secrets if name not in secrets]
        self._cluster_flag = _cluster_flag(config)
        self._is_on_master = config.supervisor == "master"
        self.lines: list[str] = []
        self.steps: list[str] = []

    def of_cluster(self, main: ClusterEvent, events: list[ClusterEvent]) -> str:
        if main.kind is EventKind.NEEDS_LOGIN:
            nodes = list(dict.fromkeys(event.node for event in events))
            self._add_cause(f"{main.node}: {main.cause}", has_log=False)
            # Any command hands its logins to a supervisor here. A master has a key of its own.
            self._step("To log in and go on", "launch" if self._is_on_master else "status")
            return f"{fold(nodes)} need{'s' * (len(nodes) == 1)} a login"
        if not main.ends_cluster:
            self.lines.append("It shuts itself down before the rest is spent.")
            self._step("To see the cost", "cost")
            self._step("To allow more, raise the budget under `limits`, then", "launch")
            return main.cause
        self._step("To see where it stands", "status")
        if main.kind is EventKind.BUDGET:
            self._step("To go on, raise the budget under `limits`, then", "launch")
        return f"shutting down, because {plain(self._hidden(main.cause))}"

    def of_end(
        self, end: ClusterEvent, events: list[ClusterEvent], facts: SweepFacts
    ) -> tuple[str, Best | None]:
        name, results, best = f"--name {facts.address}", facts.results, None
        verb = "is done" if end.kind is EventKind.DONE else "failed"
        title = f"{facts.address} {verb} ({_counts_text(end.counts)})"
        if results is None:
            self.lines.append("It has been resumed since.")
            self._step("To see where it stands", f"status {name}")
            return title, None
        if facts.is_unread:
            self.lines.append("No winner is named yet, because some logs must be read again.")
        elif end.kind is EventKind.DONE:
            best = self._add_winner(results)
        if end.kind is EventKind.DONE:
            self._step("The ranking", f"results {name}")
        if best:
            self._step("The best trial's files", f"fetch {name} --best")
        wrong = (result for result in results if result.state in WENT_WRONG)
        self._add_troubles(
            name,
            (
                _Trouble(r.trial, r.node or "", str(r.state), with_tail(r.reason, r.log_tail))
                for r in wrong
            ),
        )
        hooks = [e for e in events if e.kind is EventKind.FAILED and not (e.trial or e.ends_sweep)]
        if hooks and hooks[-1].at == end.at:
            self._add_cause(hooks[-1].cause)
            self._step("To run what failed again", f"resume {name}")
        elif again := sum(end.counts.get(state, 0) for state in RESUMABLE):
            self._step(f"To run {counted(again, 'trial')} again", f"resume {name}")
        return title, best

    def of_trouble(self, main: ClusterEvent, events: list[ClusterEvent], facts: SweepFacts) -> str:
        name, counts = f"--name {facts.address}", _counts_text(facts.counts)
        if main.kind is EventKind.PAUSED:
            why, _, tail = main.cause.partition("\n")
            self._add_cause(f"{why[:1].upper()}{why[1:]}{':' if tail else '.'}\n{tail}")
            if main.trial:
                self._step("The full log", f"logs {name} --trial {main.trial}")
            self._step("For advice", f"status {name}")
            self._step("To go on after a fix", f"resume {name} --new-code")
            return f"{facts.address} is paused ({counts})"
        if not main.trial:
            is_stuck = main.kind is EventKind.STALLED
            self._add_cause("It waits until this is fixed:\n" * is_stuck + main.cause, not is_stuck)
            self._step("To see where it stands", f"status {name}")
            self._step("To go on after a fix", f"resume {name}")
            verb = "is stuck" if is_stuck else "failed in `on_finish`"
            return f"{facts.address} {verb} ({counts})"
        troubles = {e.trial: _Trouble(e.trial, e.node, str(e.kind), e.cause) for e in events}
        self._add_troubles(name, troubles.values())
        self._step("To see where it stands", f"status {name}")
        verbs = " or ".join(dict.fromkeys(trouble.verb for trouble in troubles.values()))
        return f"{counted(len(troubles), 'trial')} of {facts.address} {verbs} (now {counts})"

    def _add_winner(self, results: Results) -> Best | None:
        metric, winner = results.metric, results.best
        if not (metric and winner and (reading := winner.ranked(metric))):
            if results.no_winner:
                self.lines.append(plain(self._redacted(results.no_winner)))
            elif metric:
                self.lines.append(f"No winner: no trial succeeded and reported {metric.name}.")
                self._add_doubts(results)
            elif len(results) > 1:
                self.lines.append("No winner: the sweep has no `metric` to rank by.")
            return None
        group, varying = results.group_of(winner), results.varying_parameters()
        shown = [name for name in varying or winner.setting if name in winner.setting]
        setting = " ".join(f"{name}={value_text(winner.setting[name])}" for name in shown)
        value = f"{metric.name} {number(reading.value)}"
        if group:
            value += f" (mean {number(group.mean)} over {group.count} of {results.repeat_over})"
        setting = clipped(self._redacted(setting), LINE_WIDTH)
        self.lines.append(plain(f"Best: trial {winner.trial}, {value}{setting and ': '}{setting}"))
        self._add_doubts(results)
        params = {name: self._hidden_value(one) for name, one in winner.params.items()}
        return Best(winner.trial, params, metric.name, reading.value, group.mean if group else None)

    def _add_doubts(self, results: Results) -> None:
        doubts = [*(f"Warning: {text}" for text in results.warnings()), *results.notes()]
        self.lines += [plain(self._redacted(text)) for text in doubts[:MAX_CAUSES]]

    def _add_troubles(self, name: str, troubles: Iterable[_Trouble]) -> None:
        """One example of each of the commonest causes."""
        alike: dict[str, list[_Trouble]] = {}
        for trouble in troubles:
            last_line = without_numbers(trouble.cause.rpartition("\n")[2])[: LINE_WIDTH // 2]
            alike.setdefault(trouble.verb + last_line, []).append(trouble)
        groups = sorted(alike.values(), key=len, reverse=True)
        for first, *others in groups[:MAX_CAUSES]:
            more = f" (and {len(others):,} alike)" * bool(others)
            cause = first.cause.removeprefix(f"it {first.verb}: ")
            self._add_cause(f"{first.node}: trial {first.trial} {first.verb}{more}: {cause}")
        if rest := sum(map(len, groups[MAX_CAUSES:])):
            self.lines.append(f"… and {rest:,} more, in other ways.")
        if groups:
            self._step("The full log", f"logs {name} --trial {groups[0][0].trial}")

    def _add_cause(self, text: str, has_log: bool = True) -> None:
        first, *rest = (clipped(line, LINE_WIDTH) for line in self._hidden(text).split("\n"))
        if has_log and rest and self._unknown:
            rest = [f"Left out: the supervisor lacks {self._unknown[0]}, so it could not hide it."]
        self.lines += filter(None, [plain(first), indented("\n".join(rest), CAUSE_LINES)])

    def _step(self, purpose: str, command: str) -> None:
        self.steps.append(f"{purpose}: fab {command}{self._cluster_flag}")

    def _hidden(self, text: str) -> str:
        """Before it is clipped, which could leave half of a secret."""
        return scrubbed(text, self._secrets)

    def _redacted(self, text: str) -> str:
        """More sparingly than in a log: a winner's `sort_key=length` is what was asked for."""
        return redacted(text, self._secrets)

    def _hidden_value(self, value: object) -> object:
        return self._redacted(value) if isinstance(value, str) else value


def _counts_text(counts: dict[TrialState, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def _cluster_flag(config: ClusterConfig) -> str:
    if not config.file or os.path.basename(config.file) == "cluster.yaml":
        return ""
    path = config.file.removeprefix(os.path.join(config.workdir, ""))
    return f" --cluster {shlex.quote(path)}"
