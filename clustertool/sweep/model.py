"""The records that the scheduler keeps and the store saves."""

from __future__ import annotations

from enum import Enum

from msgspec import Struct

from clustertool.config.sweep_file import Plan


class TrialState(str, Enum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STALLED = "stalled"
    DIVERGED = "diverged"
    PRUNED = "pruned"
    KILLED = "killed"
    CANCELLED = "cancelled"

    def __str__(self) -> str:
        return self.value


RESUMABLE = (TrialState.FAILED, TrialState.STALLED, TrialState.KILLED, TrialState.CANCELLED)

TRANSITIONS = {
    (TrialState.QUEUED, TrialState.RUNNING): "a slot is free",
    (TrialState.QUEUED, TrialState.CANCELLED): "cancel or shutdown",
    (TrialState.RUNNING, TrialState.SUCCEEDED): "the program exited with 0 by itself",
    (TrialState.RUNNING, TrialState.FAILED): "it failed, and has no retry left",
    (TrialState.RUNNING, TrialState.QUEUED): "a retry, or its node was lost or removed",
    (TrialState.RUNNING, TrialState.KILLED): "kill-python",
    (TrialState.RUNNING, TrialState.CANCELLED): "cancel or shutdown",
    **{(state, TrialState.QUEUED): "resume" for state in RESUMABLE},
}


class StopReason(str, Enum):
    CANCELLED = "cancelled"
    KILLED = "killed"
    SHUTDOWN = "shutdown"
    MOVED = "moved"


STATE_AFTER_STOP = {
    StopReason.CANCELLED: TrialState.CANCELLED,
    StopReason.KILLED: TrialState.KILLED,
    StopReason.SHUTDOWN: TrialState.CANCELLED,
    StopReason.MOVED: TrialState.QUEUED,
}

REASON_TEXT = {
    StopReason.CANCELLED: "cancelled",
    StopReason.KILLED: "stopped by kill-python",
    StopReason.SHUTDOWN: "the cluster was shut down",
    StopReason.MOVED: "its node was removed",
}


class Code(Struct, frozen=True):
    snapshot: str  # names every shipped file
    version: str  # names those that count as code


class SweepRecord(Struct, kw_only=True):
    name: str
    family: str  # the name in the file; `digits-2` is of the family `digits`
    plan: Plan
    code: Code
    storage: str  # the cluster's folder on the nodes
    shared: bool
    submitted: float
    hosts: tuple[str, ...] | None = None
    held: tuple[str, ...] = ()  # nodes that take none of its trials until it is resumed
    paused: str = ""
    early_failures: dict[str, str] | None = {}  # by trial; None once it is past its first trials
    files_deleted: bool = False


class Trial(Struct):
    sweep: str
    id: str
    position: int  # in the queue
    state: TrialState = TrialState.QUEUED
    attempts: int = 0
    failures: int = 0
    losses: int = 0
    fence: int = 0  # raised when an attempt may still be writing, so the next gets a new folder
    reason: str = ""


class Place(Struct, frozen=True):
    node: str
    slots: tuple[int, ...]
    gpus: tuple[int, ...] | None  # None on a node without GPUs


class End(Struct, frozen=True):
    """What the node says of a finished attempt."""

    exit: int | None = None
    stopped: bool = False  # by our signal
    lost: str = ""  # something other than the program or us ended it
    fault: str = ""  # the node could not start it
    error: str = ""  # its output cannot be trusted, or could not be kept
    survivors: bool = False  # some of its processes may still run
    seconds: float = 0
    tail: str = ""


class Attempt(Struct, kw_only=True):
    sweep: str
    trial: str
    number: int
    places: tuple[Place, ...]
    folder: str
    code: Code
    started: float
    stopping: StopReason | None = None
    abandoned: bool = False  # the trial has gone on without it; its result will be ignored
    end: End | None = None

    @property
    def key(self) -> str:
        return f"{self.sweep}.{self.trial}.{self.number}"

    @property
    def node(self) -> str:
        return self.places[0].node


class Note(Struct, frozen=True):
    """A line of a sweep's journal: a trial changed state."""

    sweep: str
    trial: str
    state: TrialState
    node: str
    reason: str
    attempt: int
