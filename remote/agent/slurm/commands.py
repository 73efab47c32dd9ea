"""Slurm's commands, and what their answers mean."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import subprocess
from typing import Iterable, Mapping, NamedTuple, Sequence

from .. import AgentError

ANSWER_S = 60.0
FIELDS = ("JobID", "State", "PreemptTime", "NodeList", "Partition", "Reason", "Name")

_OVER = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
# A user's defaults that would hide jobs from us, or turn one job into something else.
_MISLEADING = re.compile(r"SQUEUE_|SCANCEL_|SBATCH_(ARRAY_INX|WAIT|ERROR)$|(SLURM|SBATCH)_CLUSTERS")
_UNANSWERED = re.compile(
    r"timed out|did not answer|Zero Bytes|\((send|receive|shutdown) failure\)|Unexpected message"
    r"|Connection reset|Transport endpoint|Message (send|receive) failure|missing socket",
    re.IGNORECASE,
)
_PASSING = re.compile(
    r"SubmitJob|connect failure|standby mode|temporarily|try again later|inactive or drain"
    r"|queue full|MaxJobCount|rate limit|Communication connection failure|authentication error"
    r"|I/O error writing|submissions disabled|down, drained or reserved|nodes are busy",
    re.IGNORECASE,
)
_SUBMITTED = re.compile(r"^(?:Submitted batch job )?([0-9]+)(?:;\S+| on cluster \S+)?$", re.M)
_SOME_LIMIT = "job submit limit"  # in the words for any of an account's limits

ACCEPTED, UNANSWERED, PASSING, REFUSED = "accepted", "unanswered", "passing", "refused"


class SlurmError(AgentError):
    """A command gave no usable answer, which says nothing of any job."""


class Job(NamedTuple):
    id: str
    state: str
    is_preempted: bool = False
    hosts: str = ""
    reason: str = ""
    key: str = ""
    partitions: str = ""

    @property
    def is_live(self) -> bool:
        return self.state not in _OVER


class SbatchAnswer(NamedTuple):
    kind: str
    words: str
    job: str = ""


def job_name(cluster: str, key: str) -> str:
    """`cluster` holds the random id, by which our jobs are told from the user's others."""
    return f"{key}@{cluster}"


def list_jobs(cluster: str) -> list[Job]:
    """Ours, with those that ended in the last few minutes."""
    columns = ",".join(f"{field}:|" for field in FIELDS)
    everything = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}"]
    status, listing, complaint = _run(["squeue", *everything, f"--Format={columns}"])
    if status:
        raise SlurmError(words_of(complaint) or f"squeue: exit {status}")
    return parse_jobs(listing, cluster)


def parse_jobs(listing: str, cluster: str) -> list[Job]:
    jobs, ending = [], job_name(cluster, "") + "|"
    for line in listing.splitlines():
        cells = line.split("|", len(FIELDS) - 2)
        if len(cells) == len(FIELDS) - 1 and cells[0].isdigit() and line.endswith(ending):
            number, state, preempted_at, hosts, partitions, rest = cells
            reason, _, key = rest[: -len(ending)].rpartition("|")  # a reason may be free text
            is_preempted = preempted_at not in ("", "N/A", "None", "Unknown")
            reason = "" if reason == "None" else reason
            jobs.append(Job(number, state, is_preempted, hosts, reason, key, partitions))
    return jobs


def was_suspended(job: str) -> bool:
    """Which squeue cannot tell."""
    return bool(re.search(r"\bSuspendTime=(?!None)", _run(["scontrol", "show", "job", job])[1]))


def is_undisturbed(job: str) -> bool:
    """Slurm has not begun to end it. It records that before it sends any signal."""
    shown = _run(["scontrol", "show", "job", job])[1]
    return "JobState=RUNNING" in shown and not re.search(r"\bPreemptTime=(?!None)", shown)


def submit(
    arguments: Sequence[str], script: str, has_others: bool, keep: Sequence[int]
) -> SbatchAnswer:
    """sbatch holds the descriptors in `keep` for as long as it lives."""
    return parse_answer(*_run(["sbatch", "--parsable", *arguments], script, keep), has_others)


def parse_answer(status: int, output: str, complaint: str, has_others: bool) -> SbatchAnswer:
    """`has_others`: Slurm has taken jobs like it, so a limit that it does not name is a count."""
    words = words_of(complaint) or words_of(output)
    # A site's wrapper may send complaints to the output, and lose the exit status.
    said = complaint if "error" in complaint else f"{complaint}\n{output}"
    has_failed = status > 0 or re.search("submission failed|allocation failure", said)
    if not (status or has_failed) and (numbers := _SUBMITTED.findall(output)):
        return SbatchAnswer(ACCEPTED, words, numbers[-1])
    if not has_failed or _UNANSWERED.search(said):
        return SbatchAnswer(UNANSWERED, words)
    is_unnamed = _SOME_LIMIT in said and not re.search(r"(QOS|Assoc)[A-Z]\w+", said)
    is_passing = _PASSING.search(said) or (is_unnamed and has_others)
    return SbatchAnswer(PASSING if is_passing else REFUSED, words or f"sbatch: exit {status}")


def cancel(jobs: Iterable[str], *options: str) -> None:
    """Only the next listing tells whether it worked."""
    if numbers := sorted(jobs):
        _run(["scancel", "--quiet", *options, *numbers])


def cancel_named(name: str) -> bool:
    """Whether the controller answered."""
    complaint = _run(["scancel", "--quiet", f"--user={os.getuid()}", f"--name={name}"])[2]
    return not (_UNANSWERED.search(complaint) or "Unable to contact" in complaint)


def is_installed() -> bool:
    return bool(shutil.which("sbatch", path=_environment().get("PATH")))


def words_of(text: str, most_lines: int = 4) -> str:
    lines = dict.fromkeys(filter(None, map(str.strip, text.splitlines())))
    return "; ".join(list(lines)[-most_lines:])[-600:]


def _run(command: list[str], script: str = "", keep: Sequence[int] = ()) -> tuple[int, str, str]:
    try:
        done = subprocess.run(
            command,
            input=os.fsencode(script),
            capture_output=True,
            env=_environment(),
            timeout=ANSWER_S,
            pass_fds=keep,
        )
    except FileNotFoundError:
        raise SlurmError(
            f"there is no `{command[0]}` on its PATH, nor on that of a login shell. "
            "Is this a login node of Slurm?"
        ) from None
    except subprocess.TimeoutExpired as late:
        said = (late.stderr or b"").decode(errors="replace")
        return 1, "", f"{said}\n{command[0]} did not answer in {ANSWER_S:g}s"
    output, complaint = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
    return done.returncode, output, complaint


@functools.lru_cache(maxsize=None)
def _environment() -> dict[str, str]:
    env = dict(os.environ)
    if not shutil.which("sbatch"):  # some sites put it on the PATH as a module
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            listing = subprocess.run(
                ["bash", "--login", "-c", r"printf '\0'; env -0"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=ANSWER_S,
            ).stdout
            for entry in os.fsdecode(listing).split("\0")[1:]:
                name, _, value = entry.partition("=")
                if re.fullmatch(r"(LD_LIBRARY_)?PATH|(SLURM|SBATCH)_\w+", name):
                    env[name] = value
    return without_misleading(env)


def without_misleading(env: Mapping[str, str]) -> dict[str, str]:
    """A choice of one cluster then holds for every command. Among several, ids would collide."""
    kept = {name: value for name, value in env.items() if not _MISLEADING.match(name)}
    chosen = env.get("SBATCH_CLUSTERS") or env.get("SLURM_CLUSTERS", "")
    is_one = chosen not in ("", "all") and "," not in chosen
    return {**kept, "SLURM_CLUSTERS": chosen} if is_one else kept
