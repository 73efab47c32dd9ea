"""What a job's end means for its attempt. No I/O."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, cast

from ..attempt.records import StopRequest
from .commands import Job, words_of

if TYPE_CHECKING:
    from ..protocol import AttemptEnd

MADE_WAY = "had to make way"

# Slurm forgets a job after some minutes, but its last words stay in the job's output.
_LAST_WORDS = (
    (r"oom.kill|Out Of Memory|[Ee]xceeded (job |virtual )?memory limit", "OUT_OF_MEMORY"),
    (r"DUE TO (PREEMPTION|JOB REQUEUE)", "PREEMPTED"),
    (r"DUE TO TIME LIMIT", "TIMEOUT"),
    (r"DUE TO NODE FAILURE|Node failure on", "NODE_FAIL"),
    (r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (DUE to SIGNAL \w+ )?\*\*\*", "CANCELLED"),
)
_STOPS = {
    "TIMEOUT": ("sliced", "reached its time limit"),
    "DEADLINE": ("sliced", "reached its deadline"),
    "PREEMPTED": ("preempted", MADE_WAY),
    "CANCELLED": ("cancelled", "was ended by someone's scancel"),
}
_SPECIFIC = {"OUT_OF_MEMORY", "NODE_FAIL", *_STOPS}
# Only an administrator, or another job, gets past these.
_HOPELESS = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|DependencyNeverSatisfied|(QOS|Account)NotAllowed"
    r"|(QOS|Assoc)Max\w+Per(Job\w*|Node)|QOSMin\w+|MaxMemPerLimit"
)
_FACTS = ("exit", "survivors", "seconds", "tail", "origin")
# Why a job may ask its own runner to stop: codes, and their words.
JOB_CAUSES = {
    "warned": "neared its time limit",
    "terminated": "was told to end",
    "unmet": "its nodes did not meet",
}


def is_hopeless(job: Job) -> bool:
    """Among several partitions, the reason is that of whichever Slurm tried last."""
    has_choice = "," in job.partitions
    return job.state == "PENDING" and not has_choice and bool(_HOPELESS.fullmatch(job.reason))


def is_plain(end: AttemptEnd | None) -> bool:
    """It succeeded or was stopped. A failure may be for want of memory, which only Slurm knows."""
    return bool(end and not end.get("survivors") and (end.get("exit") == 0 or end.get("stopped")))


def final_state_of(job: Job, output: str) -> str:
    """Its state, which is empty if Slurm has forgotten it and left no word."""
    said = next((state for words, state in _LAST_WORDS if re.search(words, output)), "")
    if job.is_preempted and said != "OUT_OF_MEMORY":
        return "PREEMPTED"
    return job.state if said in ("", "CANCELLED") and job.state in _SPECIFIC else said or job.state


def final_end_of(
    job: Job, output: str, end: AttemptEnd | None, request: StopRequest | None
) -> AttemptEnd:
    """For a job that took the spec. `end` is its runner's, and `request` why it was to stop."""
    state, name = final_state_of(job, output), f"job {job.id}"
    # Without the runner's word its processes may live on, on a node that Slurm cannot reach.
    end = end or {"survivors": True, "lost": f"{name} {ending_text(job, output)}"}
    facts = cast("AttemptEnd", {key: value for key, value in end.items() if key in _FACTS})
    reason, detail = (request["reason"], request["detail"]) if request else ("", "")
    is_ours = bool(request and reason != "peer" and not request["job_cause"])
    has_succeeded = end.get("exit") == 0 and not end.get("stopped")

    if is_ours and end.get("stopped"):
        return end
    if state == "OUT_OF_MEMORY" and not has_succeeded:
        return {**facts, "error": f"{name} ran out of memory. Raise `slurm.memory`"}
    if state == "NODE_FAIL":
        return {**facts, "lost": f"a node of {name} failed", "survivors": True}
    if state in _STOPS and not is_ours:
        # Slurm's TERM reaches the program as soon as it does the runner, so even 0 proves nothing.
        cause, what = _STOPS[state]
        return {**facts, "stopped": True, "cause": cause, "detail": f"{name} {what}"}
    if is_ours and (state in _STOPS or "lost" in end):
        return {**facts, "stopped": True, "cause": reason, "detail": detail}
    return end


def ending_text(job: Job, output: str) -> str:
    ending = f"ended as {job.state}" if job.state else "left Slurm's queue"
    remarks = "; ".join(filter(None, [job.reason, words_of(output)]))
    return f"{ending} ({remarks})" if remarks else ending
