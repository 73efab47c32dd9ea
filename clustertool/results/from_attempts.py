"""Make a trial's result from its attempts and what they reported."""

from __future__ import annotations

import itertools

from clustertool.model.plan import Metric
from clustertool.model.space import Setting
from clustertool.model.sweeps import Attempt, Pulse, Trial, TrialState
from clustertool.results.lineage import superseded_attempts
from clustertool.results.series_choice import candidates_of, ranked_in, tier_of
from clustertool.results.summary import MetricSummary, last_values_of
from clustertool.results.trial_result import AttemptSummary, Candidate, TrialResult


def result_of(
    trial: Trial,
    setting: Setting,
    attempts: list[tuple[Attempt, MetricSummary]],
    metric: Metric | None,
) -> TrialResult:
    """From its attempts, in order."""
    summaries: list[MetricSummary] = []  # since it last started afresh
    history = []
    aside = superseded_attempts([attempt for attempt, _ in attempts]) if attempts[2:] else set()
    line = [attempt for attempt, _ in attempts if attempt.number not in aside]
    for attempt, summary in attempts:
        pulse = attempt.pulse or Pulse()
        has_part = (
            summary.series or summary.drafts or (attempt.pulse and attempt is attempts[-1][0])
        )
        if has_part and attempt.number not in aside:
            if attempt.pulse and not pulse.stamp:
                summaries = []
            summaries.append(summary)
        seconds = None if attempt.seconds is None else round(attempt.seconds, 3)
        outcome = attempt.outcome or ("waiting" if attempt.is_waiting else "running")
        history.append(
            AttemptSummary(
                attempt.number,
                attempt.hosts[0],
                seconds,
                pulse.checkpoint,
                outcome,
                pulse.notes,
                tuple(attempt.hosts),
                (attempt.job and attempt.job.id) or None,
            )
        )
    last = attempts[-1][0] if attempts else None
    is_running = trial.state is TrialState.RUNNING
    unread = next((summary.unread for _, summary in attempts if summary.unread), "")
    metrics, kinds = last_values_of(summaries), []
    candidates: tuple[Candidate, ...] = ()
    if metric and any(summary.is_stale(metric) for summary in summaries):
        metrics.pop(metric.name, None)  # what the old pattern matched must not pass for it
        unread = "the sweep's `metric` has changed, and its log has not been read again"
    elif metric:
        candidates = candidates_of(summaries, metric)
        kinds = [kind for summary in summaries for kind in summary.kinds(metric.name)]
    result = TrialResult(
        trial=trial.id,
        setting=setting,
        state=trial.state,
        attempts=trial.attempts,
        node=last.hosts[0] if last and not last.is_waiting else None,
        metrics=metrics,
        reason=trial.reason,
        log_rank=last.end.rank if last and last.end else 0,
        seconds=round(sum(a.seconds or 0 for a in history), 3) if last and not is_running else None,
        code=last.code.version if last else None,
        earlier_code=_earlier_code(line) if line[1:] else (),
        log_tail=last.end.tail if last and last.end else "",
        history=history,
        quiet_since=last.pulse.quiet_since if last and last.pulse and is_running else None,
        candidates=candidates,
        metric=metric.name if metric else "",
        kinds=tuple(dict.fromkeys(kinds)),
        job=last.job if last and is_running else None,
        is_waiting=bool(last and is_running and last.is_waiting),
        unread=unread,
        doubted_crash=last.end.doubted_crash if last and last.end else "",
    )
    return ranked_in(result, tier_of([result]))


def _earlier_code(attempts: list[Attempt]) -> tuple[str, ...]:
    """An attempt had a part in the result if the next one resumed from a newer save than it did."""
    begun = [(attempt.code.version, attempt.pulse.stamp) for attempt in attempts if attempt.pulse]
    versions: list[str] = []
    for (version, own_stamp), (_, stamp) in itertools.pairwise(begun):
        versions = (versions + [version] * (stamp != own_stamp)) if stamp else []
    return tuple(one for one in dict.fromkeys(versions) if one != attempts[-1].code.version)
