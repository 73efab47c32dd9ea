"""The records that the scheduler keeps and the store saves."""

from __future__ import annotations

from enum import Enum
from typing import Any

from msgspec import Struct, field

from clustertool.model.command.template import Command
from clustertool.model.host_ranges import names_in
from clustertool.model.plan import Metric, SweepPlan
from clustertool.model.space import Setting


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


UNFINISHED = (TrialState.QUEUED, TrialState.RUNNING)
RESUMABLE = (TrialState.FAILED, TrialState.STALLED, TrialState.KILLED, TrialState.CANCELLED)
RAN_WELL = (TrialState.SUCCEEDED, TrialState.PRUNED)
FINAL = (*RAN_WELL, TrialState.DIVERGED)

TRANSITIONS = {
    (TrialState.QUEUED, TrialState.RUNNING): "a slot is free",
    (TrialState.QUEUED, TrialState.CANCELLED): "cancel or shutdown",
    (TrialState.QUEUED, TrialState.PRUNED): "its setting was given up, or the target is reached",
    (TrialState.RUNNING, TrialState.PRUNED): "it is behind the others at a rung",
    (TrialState.PRUNED, TrialState.QUEUED): "the rule or the code that pruned it is gone",
    (TrialState.RUNNING, TrialState.SUCCEEDED): "the program exited with 0 by itself",
    (
        TrialState.RUNNING,
        TrialState.FAILED,
    ): "it has no retry, time or slice left, or is always lost",
    (TrialState.RUNNING, TrialState.STALLED): "it made no progress for `stall_after`",
    (TrialState.RUNNING, TrialState.DIVERGED): "its metric is no longer a finite number",
    (TrialState.RUNNING, TrialState.QUEUED): "a retry, a slice's end, or its node is going",
    (TrialState.RUNNING, TrialState.KILLED): "kill-python",
    (TrialState.RUNNING, TrialState.CANCELLED): "cancel or shutdown",
    **{(state, TrialState.QUEUED): "resume" for state in RESUMABLE},
    (TrialState.SUCCEEDED, TrialState.QUEUED): "resume --rerun-old-code",
    (TrialState.DIVERGED, TrialState.QUEUED): "resume --rerun-old-code",
    (TrialState.FAILED, TrialState.QUEUED): "resume, or its node turned out to be at fault",
}


class StopReason(str, Enum):
    CANCELLED = "cancelled"
    KILLED = "killed"
    SHUTDOWN = "shutdown"
    MOVED = "moved"
    PRUNED = "pruned"
    # The node decides these by itself:
    NOTICED = "noticed"
    STALLED = "stalled"
    DIVERGED = "diverged"
    SLICED = "sliced"
    TIMEOUT = "timeout"
    PREEMPTED = "preempted"


STATE_AFTER_STOP = {
    StopReason.CANCELLED: TrialState.CANCELLED,
    StopReason.KILLED: TrialState.KILLED,
    StopReason.SHUTDOWN: TrialState.CANCELLED,
    StopReason.MOVED: TrialState.QUEUED,
    StopReason.PRUNED: TrialState.PRUNED,
    StopReason.NOTICED: TrialState.QUEUED,
    StopReason.STALLED: TrialState.STALLED,
    StopReason.DIVERGED: TrialState.DIVERGED,
    StopReason.SLICED: TrialState.QUEUED,
    StopReason.TIMEOUT: TrialState.FAILED,
    StopReason.PREEMPTED: TrialState.QUEUED,
}

REASON_TEXT = {
    StopReason.CANCELLED: "cancelled",
    StopReason.KILLED: "stopped by kill-python",
    StopReason.SHUTDOWN: "the cluster was shut down",
    StopReason.MOVED: "its node was removed",
    StopReason.PRUNED: "stopped early",
    StopReason.NOTICED: "its node got a spot notice",
    StopReason.STALLED: "it stalled",
    StopReason.DIVERGED: "it diverged",
    StopReason.SLICED: "its time slice ended",
    StopReason.TIMEOUT: "it ran into its `timeout`",
    StopReason.PREEMPTED: "it was preempted",
}


class SkipCause(str, Enum):
    """Why a trial was given up, where a later submission may take it up again."""

    NONE = ""
    SHUTDOWN = "shutdown"
    TARGET_REACHED = "target reached"


# The first release stored these only as words, which `__post_init__` turns into codes.
_STORED_SKIPS = {
    "the cluster was shut down": SkipCause.SHUTDOWN,
    "not run, as the target was reached": SkipCause.TARGET_REACHED,
}
_STORED_EXHAUSTED = "its parameters have no other settings"
_STORED_RECLAIMED = "'s machine was reclaimed"


def skip_cause_of(reason: StopReason | None) -> SkipCause:
    return SkipCause.SHUTDOWN if reason is StopReason.SHUTDOWN else SkipCause.NONE


class DataEntry(Struct, frozen=True):
    """An entry of `data`, as it was when a sweep was submitted or the cluster launched."""

    path: str
    source: str
    on_node: bool = False
    version: str = ""  # names the content of what we upload
    changed_at: float = 0  # of a source on the user's machine

    @property
    def is_in_s3(self) -> bool:
        return self.source.startswith("s3://")

    @property
    def identity(self) -> tuple[str, str]:
        return self.path, self.source if self.on_node else self.version


class Code(Struct, frozen=True):
    snapshot: str  # names every shipped file
    version: str  # names those that count as code, and the data
    commit: str = ""  # git's, with `-dirty` if the code differs from it; only a sweep's has one
    data: tuple[DataEntry, ...] | None = None  # a sweep without it sees the unversioned copies


class SweepStage(str, Enum):
    TRIALS = "trials"
    HOOKS = "hooks"
    OVER = "over"  # or cancelled, which runs no hooks


class FinishState(Struct):
    stage: SweepStage = SweepStage.TRIALS
    round: int = 0  # how often it has come to its hooks
    failures: dict[str, str] = {}  # by hook; if there are any, the next round runs only those
    shuts_down: bool = False


class FailureStreak(Struct):
    """The trials that a node has failed since its last success."""

    failures: dict[str, str] = {}  # signatures, by trial
    owed: list[str] = []  # those that have not had their try back
    aside_at: float | None = None


class SearchProgress(Struct):
    """How far a sweep is with choosing its settings."""

    undrawn: int = 0  # trials that have no setting yet
    withheld: StopReason | None = None  # they are cancelled, until the sweep is resumed
    ended: str = ""  # why it needs no more trials
    reached: Metric | None = None  # the one whose target ended it
    is_exhausted: bool | None = None  # it has ended for want of settings

    def __post_init__(self) -> None:
        if self.is_exhausted is None:
            self.is_exhausted = self.ended == _STORED_EXHAUSTED

    @property
    def state(self) -> TrialState:
        """What the undrawn trials count as."""
        return TrialState.CANCELLED if self.withheld else TrialState.QUEUED


class SweepRecord(Struct, kw_only=True):
    name: str
    family: str  # the name in the file; `digits-2` is of the family `digits`
    plan: SweepPlan
    code: Code
    storage: str  # the cluster's folder on the nodes
    shared: bool
    submitted: float
    hosts: tuple[str, ...] | None = None
    held: tuple[str, ...] = ()  # nodes that take none of its trials until it is resumed
    paused: str = ""
    early_failures: dict[str, str] | None = {}  # by trial; None once it is past its first trials
    files_deleted: bool = False
    streaks: dict[str, FailureStreak] = {}  # by node
    ending: FinishState = field(default_factory=FinishState)
    output: str = ""  # where `shutdown_when_done` saves the results, on the user's machine
    search: SearchProgress = field(default_factory=SearchProgress)

    @property
    def hooks_due(self) -> list[Command]:
        """Those that failed last time, or else all."""
        hooks = list(self.plan.finish.hooks)
        return [hook for hook in hooks if hook.text in self.ending.failures] or hooks


def folder_of(sweep: SweepRecord, trial: str, fence: int) -> str:
    return f"{sweep.storage}/sweeps/{sweep.name}/{trial}" + (f".{fence}" if fence else "")


class Trial(Struct):
    sweep: str
    id: str
    position: int  # in the queue
    state: TrialState = TrialState.QUEUED
    attempts: int = 0
    failures: int = 0
    losses: int = 0
    fence: int = 0  # raised when an attempt may still be writing, so the next gets a new folder
    first_fence: int = 0  # the folders before it are of code that was replaced
    reason: str = ""
    losses_since_save: int = field(default=0, name="barren_losses")
    stalls: int = 0
    slices: int = 0
    slices_since_save: int = field(default=0, name="barren_slices")
    refunds: int = 0  # failures that were put down to a node
    seconds: float = 0  # counted against `timeout`
    rejected: tuple[str, ...] = ()  # for each crash on resuming, the stamp that it blames, if any
    has_reported: bool = False
    last_node: str = ""
    home: str = ""  # the node that last had its checkpoints, or may have
    avoid: str = ""  # the node on which it has just crashed on resuming
    rungs: tuple[float | None, ...] = ()  # its setting's value at each that it has reached
    skipped: SkipCause | None = None

    def __post_init__(self) -> None:
        if self.skipped is None:
            self.skipped = _STORED_SKIPS.get(self.reason, SkipCause.NONE)

    def reset_counts(self) -> None:
        self.failures = self.losses = self.losses_since_save = self.refunds = 0
        self.stalls = self.slices = self.slices_since_save = 0
        self.seconds, self.rejected, self.avoid = 0, (), ""

    def start_over(self) -> None:
        """In a new folder, so that it finds none of its checkpoints and replaces no file."""
        self.reset_counts()
        self.fence = self.first_fence = self.fence + 1
        self.has_reported, self.last_node, self.home, self.rungs = False, "", "", ()


class Place(Struct, frozen=True):
    node: str
    slots: tuple[int, ...]
    gpus: tuple[int, ...] | None  # None on a node without GPUs


class Pulse(Struct, frozen=True):
    """What the node says of an attempt that has begun. Times are by the node's clock."""

    began: float = 0
    checkpoint: str = ""  # what it resumed from
    stamp: str = ""  # of that checkpoint, if it is the trial's own
    saved_at: float = 0
    notes: tuple[str, ...] = ()
    has_saved: bool = False
    has_reported: bool = False
    is_under_way: bool = False  # past its start-up
    quiet_since: float | None = None  # set while it is unusually quiet
    invitation: dict[str, Any] | None = (
        None  # for its other nodes, until they have joined; not stored
    )
    ranks: tuple[int, ...] = ()  # how many run on each of its nodes
    apart: tuple[int, ...] = ()  # the places of nodes that cannot see its folder

    @property
    def calls_others(self) -> bool:
        """Its other nodes can join with this, or have joined."""
        return bool(self.invitation or self.ranks)


class SlurmJob(Struct, frozen=True):
    """What the login node says of an attempt's Slurm job."""

    id: str = ""  # empty until sbatch has taken it
    hosts: str = ""  # as Slurm folds them; empty until it starts
    note: str = ""  # why it waits, or what else is amiss, in Slurm's words


class EarlierRun(Struct, frozen=True):
    node: str
    folder: str
    fence: int


class AttemptEnd(Struct, frozen=True):
    """What the node says of a finished attempt."""

    exit: int | None = None
    stopped: bool = False  # by our signal
    lost: str = ""  # something other than the program or us ended it
    fault: str = ""  # the node could not start it
    error: str = ""  # its output cannot be trusted, or could not be kept
    crashed: str = ""  # the command in its shell that `exit` is from, as shown to the user
    doubted_crash: str = ""  # one in a part of it, which the script may or may not have handled
    survivors: bool = False  # some of its processes may still run
    seconds: float = 0
    tail: str = ""
    cause: StopReason | None = None  # of our signal
    detail: str = ""
    is_blameless: bool = False  # the trial cannot have caused this loss
    origin: EarlierRun | None = None  # where it had run, if it was not run again
    node: str = ""  # of several, the one on which it went wrong
    rank: int = 0  # whose log tells of that
    resume_fault: str = ""  # what its log blames, if it had resumed: a code of agent's failures.py


class Attempt(Struct, kw_only=True):
    sweep: str
    trial: str
    number: int
    places: tuple[Place, ...]
    folder: str
    code: Code
    started: float
    fence: int = 0
    stopping: StopReason | None = None
    abandoned: bool = False  # the trial has gone on without it; its result will be ignored
    end: AttemptEnd | None = None
    pulse: Pulse | None = None
    outcome: str = ""  # why it ended
    seconds: float | None = None
    stop_detail: str = ""  # more of why we stop it
    gone: tuple[int, ...] = ()  # the places on whose nodes it has ended, less the first
    job: SlurmJob | None = None  # on Slurm, where its one place is on the login node
    setting: Setting | None = None  # only in a node's ticket, where a search drew the trial
    was_reclaimed: bool | None = None  # it was lost with a machine that the cloud took back

    def __post_init__(self) -> None:
        if self.was_reclaimed is None:
            self.was_reclaimed = _STORED_RECLAIMED in self.outcome

    @property
    def key(self) -> str:
        return f"{self.sweep}.{self.trial}.{self.number}"

    @property
    def node(self) -> str:
        """The lead, if it has several. That one speaks for all."""
        return self.places[0].node

    @property
    def nodes(self) -> list[str]:
        return [place.node for place in self.places]

    @property
    def hosts(self) -> list[str]:
        """Where its program runs."""
        return names_in(self.job.hosts) if self.job and self.job.hosts else self.nodes

    @property
    def is_waiting(self) -> bool:
        """In Slurm's queue, which is no running time. `started` is set anew when that ends."""
        return bool(self.job and not self.pulse)

    @property
    def is_over(self) -> bool:
        """Its trial has gone on, whatever may still run of it."""
        return self.abandoned or self.end is not None

    @property
    def is_open(self) -> bool:
        return any(map(self.runs_at, range(len(self.places))))

    def runs_at(self, place: int) -> bool:
        return place not in self.gone if place else self.end is None

    def holds(self, place: int) -> bool:
        """A node that has finished stays booked: mpirun on the lead may be using it."""
        return self.runs_at(place) or not self.is_over


class JournalEntry(Struct, frozen=True):
    """A line of a sweep's journal: a trial changed state, or has news while it runs."""

    sweep: str
    trial: str
    state: TrialState
    node: str
    reason: str
    attempt: int


DIRTY_SUFFIX = "-dirty"
