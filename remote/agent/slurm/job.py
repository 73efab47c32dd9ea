"""Inside a Slurm job: run the attempt as any node would.

The batch script's own process stays beside the runner. It hears Slurm's warning, and does for a
trial on several nodes what a supervisor does elsewhere: it passes the lead's invitation on.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..attempt.records import AttemptRecord
from ..files import node_path, refresh
from ..lifecycle import clean_up_after_runner, run_attempt
from ..scope import Scope
from .commands import SlurmError, is_undisturbed, words_of
from .job_end import JOB_CAUSES, is_plain
from .records import JobRecord

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, AttemptSpec, GangSpec, Opaque, RunJob, RunRank

POLL_S = 0.1
LOOK_S = 2.0
STEP_END_S = 10.0
# They describe the runner. With any of them, a script expects srun to have started its workers
# and reads the others, and Lightning requeues the job itself.
TASK_VARIABLES = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"),
)
# TERM comes to this process alone or to every one, as cgroup.conf's SignalChildrenProcesses says.
# The wait is for the second case, in which the runner must not signal its program again.
_ON_SIGNAL = {
    signal.SIGUSR1: (0.0, "sliced", "warned"),
    signal.SIGTERM: (1.0, "preempted", "terminated"),
}


def run_job(scope: Scope, request: RunJob) -> None:
    key = request["key"]
    record, job = JobRecord(scope, key), os.environ["SLURM_JOB_ID"]
    hosts = os.environ["SLURM_JOB_NODELIST"]
    signalled_at: dict[int, float] = {}
    for number in _ON_SIGNAL:
        signal.signal(number, lambda number, _: signalled_at.setdefault(number, time.monotonic()))
    refresh(Path(record.folder))
    spec = record.take_spec(job, hosts)
    if not spec:
        return
    if spec["gang"]:
        spec["gang"]["names"] = _lead_first(hosts) if spec["follower"] else [_own_name()]
    runner, others = _fork_runner(scope, spec), _Others(scope, spec, record)
    look_at = 0.0
    while not os.waitpid(runner, os.WNOHANG)[0]:
        for number, (wait_s, reason, cause) in _ON_SIGNAL.items():
            if time.monotonic() >= signalled_at.get(number, math.inf) + wait_s:
                with contextlib.suppress(OSError):
                    record.ask_to_stop(
                        reason, detail=f"job {job} {JOB_CAUSES[cause]}", job_cause=cause
                    )
                    signalled_at[number] = math.inf
        if time.monotonic() >= look_at:
            refresh(Path(record.folder))  # or NFS hides a request to stop for up to a minute
            look_at = time.monotonic() + LOOK_S
        others.poll()
        time.sleep(POLL_S)
    if not record.end():
        clean_up_after_runner(scope, key)
    others.finish()
    with contextlib.suppress(OSError, SlurmError):  # the next squeue then tells
        if signal.SIGTERM not in signalled_at and is_plain(record.end()) and is_undisturbed(job):
            record.mark_undisturbed()


def run_rank(scope: Scope, request: RunRank) -> AttemptEnd | None:
    """On each other node of the job. Returns why it never joined, if it did not."""
    spec = request["spec"]
    assert spec["gang"]
    rank = spec["gang"]["rank"] = spec["gang"]["names"].index(_own_name())
    own = Scope(scope.cluster, f"job-{os.environ['SLURM_JOB_ID']}-{rank}")
    try:
        _run_here(own, spec)
        end = AttemptRecord(own, spec["key"]).end()
        return {**end, "node": _own_name()} if end else None
    finally:
        shutil.rmtree(own.folder, ignore_errors=True)


def _fork_runner(scope: Scope, spec: AttemptSpec) -> int:
    """A process of its own, since a runner stops all its descendants."""
    if pid := os.fork():
        return pid
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _run_here(scope, spec, shares_signals=True)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def _run_here(scope: Scope, spec: AttemptSpec, shares_signals: bool = False) -> None:
    for variable in TASK_VARIABLES:
        os.environ.pop(variable, None)
    name = _own_name()
    spec["env"].update(CLUSTERTOOL_NODE=name, CLUSTERTOOL_ROLE="worker", CLUSTERTOOL_HOSTS=name)
    refresh(node_path(spec["template"]).parent)
    run_attempt(scope, spec, shares_signals)


def _own_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _lead_first(hosts: str) -> list[str]:
    names = subprocess.check_output(["scontrol", "show", "hostnames", hosts], text=True).split()
    return sorted(names, key=lambda name: name != _own_name())


class _Others:
    """The runners on the job's other nodes, as one step of srun."""

    def __init__(self, scope: Scope, spec: AttemptSpec, record: JobRecord) -> None:
        self._scope, self._spec, self._record = scope, spec, record
        self._step: subprocess.Popen[bytes] | None = None
        self._output = b""
        self._trouble: AttemptEnd = {}

    def poll(self) -> None:
        if not self._spec["follower"] or self._trouble:
            return
        if self._step:
            self._trouble = self._listen(self._step)
            if self._trouble and self._invitation():  # later, the lead notices by itself
                self._record.ask_to_stop("moved", detail=JOB_CAUSES["unmet"], job_cause="unmet")
        elif invitation := self._invitation():
            self._step = self._start(invitation)

    def finish(self) -> None:
        if not self._step:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._step.wait(STEP_END_S)
        end = self._record.end() or {}
        has_survivors = end.get("survivors") or self._step.returncode != 0
        request = self._record.stop_request()
        if request and request["job_cause"] == "unmet" and end.get("cause") == request["reason"]:
            end = self._trouble
        self._record.write_end({**end, "survivors": has_survivors})

    def _invitation(self) -> Opaque | None:
        return (self._record.pulse() or {}).get("invitation")

    def _start(self, invitation: Opaque) -> subprocess.Popen[bytes]:
        assert self._spec["gang"]
        assert self._spec["follower"]
        gang: GangSpec = {**self._spec["gang"], "invitation": invitation}
        others = gang["names"][1:]
        step = subprocess.Popen(
            [
                "srun",
                f"--nodelist={','.join(others)}",
                *(f"--{count}={len(others)}" for count in ("nodes", "ntasks")),
                *("--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=all"),
                *("--kill-on-bad-exit=0", "--wait=0", "--job-name=ranks"),
                *(sys.executable, "-I", str(Path(__file__).parents[2]), "rank", *self._scope),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert step.stdin
        request: RunRank = {"spec": {**self._spec, **self._spec["follower"], "gang": gang}}
        with contextlib.suppress(BrokenPipeError), step.stdin:  # the secrets stay off its command
            step.stdin.write(json.dumps(request).encode() + b"\n")
        return step

    def _listen(self, step: subprocess.Popen[bytes]) -> AttemptEnd:
        assert step.stdout
        status = step.poll()
        while select.select([step.stdout], [], [], 0)[0]:
            if not (chunk := os.read(step.stdout.fileno(), 1 << 16)):
                break
            self._output += chunk
        *lines, self._output = self._output.split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError, AttributeError):  # a site's prolog may print
                if end := json.loads(line).get("result"):
                    return cast("AttemptEnd", dict(end))
        if not status:
            return {}
        words = words_of(self._record.slurm_output()) or f"exit {status}"
        return {"fault": f"srun cannot start a trial's other nodes: {words}"}
