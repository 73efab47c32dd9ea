"""The cluster file's `slurm` section, and what a job asks sbatch for."""

from __future__ import annotations

import math
import re

from msgspec import Struct

from clustertool.config.file_keys import cluster_keys
from clustertool.config.item import Item

MAX_JOBS = 5_000
WIND_UP_S = 10  # from the program's end to the job's
MOST_WARNING_S = 65_535  # that --signal takes

_CLOCK = re.compile(r"(?:([0-9]{1,3})-)?([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])")
_OPTION = re.compile(r"--([a-z][a-z0-9-]*)(=.*)?")
# What to do in place of each option that would break our hold on a job.
_NOT_THE_USERS = {
    "time": "Use `slurm.time`.",
    **dict.fromkeys(
        ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu"),
        "A job has one task on each of the sweep's `nodes`.",
    ),
    **dict.fromkeys(("output", "error", "open-mode"), "A trial's output goes to its log."),
    **dict.fromkeys(("requeue", "signal", "no-kill"), "A trial goes on in a job of its own."),
    "clusters": "Export SLURM_CLUSTERS in ~/.bashrc on the login node, or name another one.",
    **dict.fromkeys(("help", "usage", "version"), "With it, sbatch submits nothing."),
    **dict.fromkeys(
        ("job-name", "chdir", "array", "wait", "wrap", "input", "test-only", "quiet"),
        "It would keep clustertool from following the job.",
    ),
}


class SlurmOptions(Struct, frozen=True):
    partition: str = ""
    account: str = ""
    gpus: int = 0  # this and the next three are for each node of a job
    gpu_type: str = ""
    cpus: int = 0
    memory: str = ""
    minutes: int = 0
    options: tuple[str, ...] = ()
    max_jobs: int = 20
    poll_s: float = 20

    def arguments(
        self, gpus: int | None = None, nodes: int = 1, stop_grace_s: float = 0
    ) -> list[str]:
        """For sbatch. Each is one argument, and no shell reads it."""
        count = self.gpus if gpus is None else gpus
        # A save that is under way may take one grace period, and the signal gets another.
        warning_s = min(2 * stop_grace_s + WIND_UP_S, self.minutes * 30 or math.inf, MOST_WARNING_S)
        named = {
            "partition": self.partition,
            "account": self.account,
            "gres": count and ":".join(filter(None, ["gpu", self.gpu_type, str(count)])),
            "cpus-per-task": self.cpus,
            "mem": self.memory,
            "time": self.minutes,
            "nodes": nodes,
            "ntasks-per-node": 1,
            "signal": f"B:USR1@{math.ceil(warning_s)}",
        }
        return [*(f"--{name}={value}" for name, value in named.items() if value), *self.options]


def read_slurm(item: Item) -> SlurmOptions:
    item.with_keys(*cluster_keys("slurm"))
    default, (gpu_type, gpus) = SlurmOptions(), _gpus(item.get("gpus"))
    poll_s = item.get("poll").duration_s(default.poll_s)
    if not 1 <= poll_s <= 600:
        raise item.get("poll").wrong("from 1s to 10m")
    return SlurmOptions(
        partition=",".join(map(_word, item.get("partition").members())),
        account=_word(item.get("account")),
        gpus=gpus,
        gpu_type=gpu_type,
        cpus=item.get("cpus").integer(least=1, most=65_533),
        memory=_memory(item.get("memory")),
        minutes=_minutes(item.get("time")),
        options=tuple(_option(member) for member in item.get("options").members()),
        max_jobs=item.get("max_jobs").integer(default.max_jobs, least=1, most=MAX_JOBS),
        poll_s=poll_s,
    )


def _word(item: Item) -> str:
    word = item.text().strip()
    if re.search(r"\s", word):
        raise item.wrong("a name without spaces")
    return word


def _gpus(item: Item) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([\w.-]+):)?([0-9]{1,3})", item.text("0").strip())
    if not match:
        raise item.wrong("a count, or a type and a count, such as 1 or a100:2")
    return match[1] or "", int(match[2])


def _memory(item: Item) -> str:
    match = re.fullmatch(r"([0-9]{1,9}) ?([KMGT])(I?B)?|0", item.text().strip().upper())
    if item and not match:
        raise item.wrong("a whole size with its unit, such as 16G or 500M")
    return (match[1] + match[2] if match[1] else "0") if match else ""


def _minutes(item: Item) -> int:
    text = item.text().strip()
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return max(1, (days * 24 + hours) * 60 + minutes + bool(seconds))
    # A bare number is minutes to Slurm, and seconds everywhere else in this file.
    if item and not text[-1:].isalpha():
        raise item.wrong("a duration with its unit, such as 30m, 4h or 2d, or D-HH:MM:SS")
    return math.ceil(item.duration_s(0) / 60)


def _option(item: Item) -> str:
    match = _OPTION.fullmatch(item.text().strip())
    if not match:
        raise item.wrong("one long option of sbatch, such as --qos=high or --exclusive")
    for name, advice in _NOT_THE_USERS.items():
        if name.startswith(match[1]):  # sbatch takes abbreviations
            raise item.error(f"`slurm.options` cannot have --{name}. {advice}")
    return match[0]
