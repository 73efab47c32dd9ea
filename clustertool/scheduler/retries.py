"""What an attempt's end means for its trial, and for its sweep."""

from __future__ import annotations

import signal

from clustertool.model.plan import SweepPlan
from clustertool.model.sweeps import (
    REASON_TEXT,
    STATE_AFTER_STOP,
    Attempt,
    AttemptEnd,
    Pulse,
    StopReason,
    Trial,
    TrialState,
)
from clustertool.model.text import without_numbers

MAX_LOSSES_SINCE_SAVE = 5
MAX_LOSSES = 20
MAX_REJECTED = 3
STALL_RETRIES = 3  # where `retries` names no number
MAX_SLICES = 100  # and this where `max_slices` names none
MAX_SLICES_SINCE_SAVE = 2
AT_ONCE_S = 60  # long enough for heavy imports on a slow network disk

# By the codes of agent/checkpoints/failures.py: failures that are not the checkpoint's.
RESUME_FAULTS = {
    "arguments": "the program refused its arguments; check `resume_args`",
    "weights_only": "torch.load refused it under `weights_only`; let the script allow its classes",
    "code": "a module, a name or a command is missing; check `setup` and the script",
    "node": "the node lacked memory, a device, a port or disk space",
}

NextState = tuple[TrialState, str]


def is_own_failure(attempt: Attempt, end: AttemptEnd) -> bool:
    is_ours = attempt.stopping or end.stopped or end.cause
    return not (is_ours or end.lost or end.fault or _succeeded(end))


def next_state(trial: Trial, attempt: Attempt, end: AttemptEnd, plan: SweepPlan) -> NextState:
    """Count the attempt to the trial. Returns the trial's next state, and the reason."""
    pulse = attempt.pulse or Pulse()
    trial.fence = max(trial.fence, attempt.fence + end.survivors)
    trial.seconds += attempt.seconds or 0
    trial.has_reported |= pulse.has_reported
    trial.avoid = ""
    if attempt.pulse:
        trial.last_node = attempt.node
    if pulse.has_saved or pulse.stamp:
        trial.home = attempt.node
    elif end.lost and not end.is_blameless:  # it may have saved, and had no time to say so
        trial.home = trial.home or attempt.node
    if pulse.has_saved:
        trial.losses_since_save, trial.slices_since_save, trial.rejected = 0, 0, ()
    if _succeeded(end) and not (end.stopped or end.cause):
        return TrialState.SUCCEEDED, ""
    if attempt.stopping or end.stopped or end.cause:
        return _after_stop(trial, attempt, end, plan)
    if end.fault:
        return TrialState.QUEUED, _with_node(end.fault, attempt, end)
    if end.lost:
        return _after_loss(trial, end, _with_node(end.lost, attempt, end))
    source = end.crashed and f" from {end.crashed}"
    cause = end.error or f"{_exit_text(end.exit)} after {end.seconds:.0f}s{source}"
    cause = _failed_rank(attempt, end) + cause
    if pulse.stamp and not pulse.is_under_way and not end.error:
        cause += f", on resuming from {pulse.checkpoint}"
        if (stamp := _checkpoint_to_reject(trial, pulse, end)) is not None:
            trial.rejected, trial.avoid = (*trial.rejected, stamp), attempt.node
            return TrialState.QUEUED, cause
        why = RESUME_FAULTS.get(end.resume_fault, "check `resume_args` against the log")
        cause += f", which is kept: {why}"
    trial.failures += 1
    state = TrialState.QUEUED if trial.failures <= plan.retries else TrialState.FAILED
    return state, f"{cause} (try {trial.failures} of {plan.retries + 1})"


def _checkpoint_to_reject(trial: Trial, pulse: Pulse, end: AttemptEnd) -> str | None:
    """The stamp to hold against a checkpoint, "" for a try with the same, or None for no free try.

    A second mark on an only checkpoint makes the trial start over, so that takes signs of damage.
    """
    if end.resume_fault in RESUME_FAULTS:
        may_be_the_node = end.resume_fault in ("code", "node")
        return "" if may_be_the_node and not trial.rejected else None
    if len(trial.rejected) >= MAX_REJECTED:
        return None
    return pulse.stamp if end.resume_fault == "damage" or pulse.stamp not in trial.rejected else ""


def stop_reason(attempt: Attempt, end: AttemptEnd) -> StopReason:
    """For one that was stopped."""
    asked = attempt.stopping
    # With no record on either side, the stop came from a kill-python that ran without us.
    return (end.cause if asked in (None, StopReason.MOVED) else None) or asked or StopReason.KILLED


def _after_stop(trial: Trial, attempt: Attempt, end: AttemptEnd, plan: SweepPlan) -> NextState:
    reason = stop_reason(attempt, end)
    detail = (end.detail if reason is end.cause else "") or attempt.stop_detail
    text = REASON_TEXT[reason] + (f": {detail}" if detail else "")
    if end.node and reason is end.cause and reason in (StopReason.STALLED, StopReason.NOTICED):
        text += f" ({_failed_rank(attempt, end).removesuffix(': ')})"
    clocks = plan.clocks
    if reason is StopReason.STALLED and clocks.on_stall == "retry":
        trial.stalls += 1
        most = plan.retries or STALL_RETRIES
        state = TrialState.QUEUED if trial.stalls <= most else TrialState.STALLED
        return state, f"{text} (try {trial.stalls} of {most + 1})"
    if reason in (StopReason.SLICED, StopReason.PREEMPTED):
        trial.slices += 1
        has_saved = attempt.pulse and attempt.pulse.has_saved
        trial.slices_since_save += reason is StopReason.SLICED and not has_saved
        if trial.slices >= (clocks.max_slices or MAX_SLICES):
            return TrialState.FAILED, f"it is unfinished after {trial.slices} slices (`max_slices`)"
        if trial.slices_since_save >= MAX_SLICES_SINCE_SAVE and not clocks.max_slices:
            unsaved = f"{trial.slices_since_save} slices running left no new checkpoint"
            limit = "slurm.time" if attempt.job and end.detail else "time_slice"
            return TrialState.FAILED, f"{unsaved}. Save more often, or lengthen `{limit}`"
    return STATE_AFTER_STOP[reason], text


def _after_loss(trial: Trial, end: AttemptEnd, how: str) -> NextState:
    if not end.is_blameless:
        trial.losses += 1
        trial.losses_since_save += 1
    if trial.losses_since_save >= MAX_LOSSES_SINCE_SAVE or trial.losses >= MAX_LOSSES:
        blame = "so it may be what takes nodes down"
        return TrialState.FAILED, f"lost {trial.losses} times, {blame}; the last time, {how}"
    return TrialState.QUEUED, how


def failure_signature(end: AttemptEnd) -> str:
    """Equal for failures of the same kind."""
    last_line = end.error or end.tail.rpartition("\n")[2]
    return f"{end.exit} {without_numbers(last_line)}"


def _failed_rank(attempt: Attempt, end: AttemptEnd) -> str:
    has_ranks = attempt.pulse and attempt.pulse.ranks
    return end.node and (f"rank {end.rank} on {end.node}: " if has_ranks else f"{end.node}: ")


def _with_node(text: str, attempt: Attempt, end: AttemptEnd) -> str:
    """It is shown under the first node's name, so it must say if it happened on another."""
    is_plain = end.node in ("", attempt.hosts[0]) or text.startswith(end.node)
    return text if is_plain else f"{end.node}: {text}"


def _succeeded(end: AttemptEnd) -> bool:
    return end.exit == 0 and not end.error


def _exit_text(status: int | None) -> str:
    names = {128 + number: number.name for number in signal.Signals if number <= signal.SIGTERM}
    if status in names:
        hint = ", often out of memory" if status == 128 + signal.SIGKILL else ""
        return f"exit {status} ({names[status]}{hint})"
    return f"exit {status}"
