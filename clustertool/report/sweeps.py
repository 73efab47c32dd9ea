"""A sweep's progress, its trials' histories and the next steps, as text."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

from clustertool.model.host_ranges import fold
from clustertool.model.outcomes import Stale
from clustertool.model.plan import Metric
from clustertool.model.sweeps import RAN_WELL, RESUMABLE, JournalEntry, TrialState
from clustertool.model.text import counted, duration, indented, number, paragraph, plain
from clustertool.report.ranking import parameter_cell
from clustertool.results.advice import Advice, NextStep
from clustertool.results.ranking import Results
from clustertool.results.series import MARK
from clustertool.results.status import SweepStatus
from clustertool.results.summary import COUNTERS
from clustertool.results.trial_result import TrialResult

SHOWN_TAIL_LINES = 8
SHOWN_HISTORIES = 10


def histories(sweep: str, results: Iterable[TrialResult], every: bool = False) -> str:
    """Where each attempt ran, what it resumed from and why it ended."""
    told = [result for result in results if result.history and (every or _had_trouble(result))]
    lines = []
    for result in told[:SHOWN_HISTORIES]:
        lines.append(f"trial {result.trial}, {'waiting' if result.is_waiting else result.state}:")
        for attempt in result.history:
            start = f"from {attempt.checkpoint}" if attempt.checkpoint else "from the start"
            took = "" if attempt.seconds is None else f", {duration(attempt.seconds)}"
            where = fold(attempt.nodes or [attempt.node])
            lines.append(f"  {attempt.number}. {where}, {start}{took}: {attempt.outcome}")
            lines += [f"     {note}" for note in attempt.notes]
    if more := len(told[SHOWN_HISTORIES:]):
        lines.append(f"… and {more:,} more: fab results --name {sweep} --trial ID, or --json")
    return "\n".join(map(plain, lines))


def quiet_text(result: TrialResult, lead: str = "unusually quiet") -> str:
    if result.quiet_since is None:
        return ""
    return f"{lead}: no progress for {duration(time.time() - result.quiet_since)}"


def setting_text(result: TrialResult) -> str:
    return plain(
        " ".join(f"{name}={parameter_cell(result.setting, name)}" for name in result.setting)
    )


def latest_metrics(result: TrialResult, metric: Metric | None) -> str:
    others = [name for name in result.metrics if name not in COUNTERS and MARK not in name][-1:]
    names = [*COUNTERS, *([metric.name] if metric and metric.name in result.metrics else others)]
    values, reading = result.metrics, result.reading
    if metric and reading and reading.at and reading.value == values.get(metric.name):
        # The last epoch or step that the log names may be another line's, such as the best one's.
        values = {**reading.at, metric.name: reading.value}
    return plain(" ".join(f"{n}={number(values[n])}" for n in names if n in values))


def counts_text(status: SweepStatus) -> str:
    parts: dict[str, int] = {}
    for state, count in status.counts.items():
        waiting = sum(one.is_waiting for one in status.running) * (state is TrialState.RUNNING)
        parts |= {str(state): max(0, count - waiting)} if count > waiting or not waiting else {}
        parts |= {"waiting in Slurm": waiting} if waiting else {}
    counts = ", ".join(f"{count:,} {state}" for state, count in parts.items())
    return f"{status.name}: {counts}"


def status_text(status: SweepStatus) -> str:
    lines = [counts_text(status)]
    if status.paused:
        resume = f" To go on: fab resume --name {status.address}" * (not status.advice)
        lines.append(f"  paused: {status.paused}.{resume}")
        lines += [f"  {line}" for line in advice_lines(status, status.advice)]
    lead = "stuck: " if status.stuck else "waiting for "
    lines += [indented(lead + obstacle) for obstacle in status.waiting_for]
    lines += [f"  {plain(text)}" for text in job_lines(status)]
    quiet = [result for result in status.running if result.quiet_since is not None]
    lines += [f"  {result.node}: trial {result.trial} is {quiet_text(result)}" for result in quiet]
    lines += map(indented, status.hook_failures)
    lines += [f"  the search ended: {plain(status.search_ended)}"] * bool(status.search_ended)
    lines += [f"  warning: {plain(warning)}" for warning in status.warnings]
    lines += [f"  {line}" for line in histories(status.address, status.eventful).splitlines()]
    return "\n".join(lines)


def job_lines(status: SweepStatus) -> list[str]:
    """Slurm's jobs: each that runs, then those that wait, by their reason."""
    lines: list[str] = []
    waiting: dict[tuple[bool, str], list[str]] = {}
    for result in status.running:
        if (job := result.job) and result.is_waiting:
            waiting.setdefault((bool(job.id), job.note), []).append(job.id)
        elif job:
            remark = f" ({job.note})" * bool(job.note)
            lines.append(f"job {job.id} runs trial {result.trial} on {job.hosts}{remark}")
    for (is_submitted, note), ids in waiting.items():
        many = len(ids) > 1
        jobs = f"job{'s' * many} {', '.join(ids)} wait{'s' * (not many)}"
        subject = jobs if is_submitted else f"{counted(len(ids), 'job')} to submit"
        lines.append(f"{subject}: {note}".removesuffix(": "))
    return lines


def stale_text(stale: Stale) -> str:
    if stale.is_ranking_final:
        rest = f", as are {counted(stale.unlisted, 'trial')} that rank low" * bool(stale.unlisted)
        return (
            f"{paragraph(stale.cause)}\nThe ranking is final. Logs, curves and files are on the "
            f"shared storage{rest}. To rent the master for them: add --collect to `results`, "
            "`logs`, `report` or `fetch`."
        )
    advice = " To bring them: fab results --collect" if stale.can_collect else ""
    warning = "The local copy of the results is stale: it may lack the last trials."
    return f"{paragraph(stale.cause)}\n{warning}{advice}"


def change_line(note: JournalEntry, result: TrialResult, metric: Metric | None) -> str:
    head = f"{note.node}: trial {note.trial}"
    if note.state is TrialState.RUNNING and note.reason:
        return plain(f"{head}: {note.reason}")
    if note.state is TrialState.RUNNING:
        again = f" (attempt {note.attempt})" if note.attempt > 1 else ""
        nodes = next((a.nodes for a in result.history if a.number == note.attempt), ())
        again += f" with {fold(nodes[1:])}" if nodes[1:] else ""
        return f"{head} started{again}: {setting_text(result)}".removesuffix(": ")
    if note.state is TrialState.SUCCEEDED:
        text = (
            f"{head} succeeded after {duration(result.seconds)}: {latest_metrics(result, metric)}"
        )
        return text.removesuffix(": ")
    verb = "is queued again" if note.state is TrialState.QUEUED else note.state
    return plain(f"{head} {verb}: {note.reason.removeprefix(f'it {verb}: ')}")


def failure_detail(sweep: str, result: TrialResult) -> str:
    tail = indented(result.log_tail, SHOWN_TAIL_LINES) or "  (it printed nothing)"
    rank = f" --rank {result.log_rank}" * bool(result.log_rank)
    return f"{tail}\nFull log: fab logs --name {sweep} --trial {result.trial}{rank}"


def next_commands(sweep: str, is_paused: bool, submission: str = "") -> dict[NextStep, str]:
    """`submission` is the command that runs the sweep, if we know one that can be pasted."""
    resume = f"fab resume --name {sweep}"
    again = submission or "run the sweep again"
    steps = {
        NextStep.RESUME: resume,
        NextStep.NEW_CODE: f"{resume} --new-code",
        NextStep.SUBMIT: again,
        NextStep.SUBMIT_AND_RESUME: f"{again} --detach && {resume}"
        if submission
        else f"{again}, and then: {resume}",
    }
    if is_paused:
        replacing = f"{again} --replace" if submission else f"{again}, with --replace"
        steps |= dict.fromkeys((NextStep.SUBMIT, NextStep.SUBMIT_AND_RESUME), replacing)
    return steps


def advice_lines(status: SweepStatus, advice: Sequence[Advice], submission: str = "") -> list[str]:
    steps, lines = next_commands(status.address, bool(status.paused), submission), []
    for one in advice:
        more = f" and {len(one.trials) - 1:,} more" * (len(one.trials) > 1)
        lead = f"For trial {one.trials[0]}{more}: " * (len(advice) > 1)
        lines += [plain(lead + one.fix), plain(f"Then: {steps[one.then]}")]
    return lines


def next_steps(
    status: SweepStatus, results: Results, advice: Sequence[Advice] = (), submission: str = ""
) -> str:
    name = f"--name {status.address}"
    failed = [result for result in results if result.state is TrialState.FAILED]
    lines = [counts_text(status) + "."]
    lines += [f"The search ended: {plain(status.search_ended)}."] * bool(status.search_ended)
    if status.paused:
        lines.append(f"The sweep is paused, because {status.paused}:")
        lines += [failure_detail(status.address, result) for result in failed[:1]]
        lines += advice_lines(status, advice, submission)
        is_offered = any(one.then is NextStep.RESUME for one in advice)
        lines += [f"To try the next trials as they are: fab resume {name}"] * (not is_offered)
    elif status.finishing:
        lines += ["`on_finish` cannot run now:", *map(indented, status.waiting_for)]
    elif status.unfinished:
        lines.append("No node can take its trials now:")
        lines += [indented(obstacle) for obstacle in status.waiting_for]
        lines.append(f"They stay queued. To go on: fab resume {name}. To stop: fab cancel {name}")
    elif again := sum(status.counts.get(state, 0) for state in RESUMABLE):
        lines += advice_lines(status, advice, submission)
        is_offered = any(one.then is NextStep.RESUME for one in advice)
        lines += [f"To run {counted(again, 'trial')} again: fab resume {name}"] * (not is_offered)
    if status.hook_failures:
        lines += map(indented, status.hook_failures)
        lines.append(f"The results are kept. To run what failed of `on_finish`: fab resume {name}")
    if status.shuts_down:
        lines.append(
            "The cluster shuts down as soon as it has no other sweep (shutdown_when_done)."
        )
    if results.best:
        lines.append(f"The best trial's files: fab fetch {name} --best")
        lines.append(f"Curves, parameters and logs in one page: fab report {name}")
    elif not results.metric and any(result.metrics for result in results):
        lines.append("To rank them, set `metric` in the sweep file. For the names: fab metrics")
        lines.append(f"Then, without running them again: fab metrics {name} --sweep FILE --apply")
    return "\n".join(lines)


def _had_trouble(result: TrialResult) -> bool:
    first = result.history[0]
    is_plain = result.state in (*RAN_WELL, TrialState.RUNNING, TrialState.CANCELLED)
    return result.attempts > 1 or not is_plain or bool(first.notes)
