"""What goes into the scheduler, and what comes out."""

from __future__ import annotations

from msgspec import Struct

from clustertool.model.slots import Slot
from clustertool.model.space import Setting
from clustertool.model.sweeps import (
    Attempt,
    AttemptEnd,
    Code,
    JournalEntry,
    Pulse,
    SlurmJob,
    StopReason,
    SweepRecord,
    Trial,
)


class Tick(Struct):
    pass


class NodesConfigured(Struct):
    """These are the nodes now. Each is connected and set up again before it takes trials."""

    names: list[str]
    node_lost_s: float
    kept: list[str] = []  # these stay connected, and are only set up again
    takes_jobs: bool = False  # the one node is Slurm's login node


class NodeAwaited(Struct):
    """It belongs to the cluster, but has no machine now. What ran on its last one is over."""

    node: str
    problem: str  # why it is missing; empty if it has a machine, which is yet to be reached
    needs_user: bool = False
    confirmed_dead: bool = True  # else that machine may still be writing
    is_reclaimed: bool = False


class NodePlan(Struct, frozen=True):
    slots: tuple[Slot, ...] = ()  # that its instance type gives it
    is_released: bool = False
    is_cordoned: bool = False


class NodesPlanned(Struct):
    """Where nodes are given back while they have nothing to do: how each stands."""

    plans: dict[str, NodePlan]


class NodeRemoved(Struct):
    node: str


class NodeConnected(Struct):
    node: str
    has_gpus: bool = False
    is_spare: bool = False  # it takes no trials of a sweep that has nodes with GPUs
    is_master: bool = False
    is_own_machine: bool = False  # the supervisor runs there, so it proves nothing of the network
    notice: str = ""
    tickets: dict[str, Attempt | None] = {}  # the attempts that it has a record of, by key


class NodeNoticed(Struct):
    node: str
    text: str


class StorageObserved(Struct):
    node: str
    problem: str  # empty once it answers again


class StrayDiscarded(Struct):
    node: str
    key: str


class NodeDisconnected(Struct):
    node: str
    problem: str
    needs_login: bool = False
    is_taken_over: bool = False  # it works for a later supervisor


class NodeSetUp(Struct):
    node: str
    problem: str = ""


class NodeInspected(Struct):
    node: str
    slots: list[Slot]


class SweepPrepared(Struct):
    node: str
    sweep: str
    code: Code
    problem: str = ""


class AttemptEnded(Struct):
    key: str
    end: AttemptEnd
    node: str = ""  # that says so


class AttemptPulsed(Struct):
    key: str
    pulse: Pulse
    node: str = ""


class JobObserved(Struct):
    key: str
    job: SlurmJob


class HooksRan(Struct):
    sweep: str
    round: int
    failures: dict[str, str]


class SweepSubmitted(Struct):
    sweep: SweepRecord
    trials: list[str]


class SearchUpdated(Struct):
    """What a sweep's results so far mean for its trials."""

    sweep: str
    successes: int = 0  # how many of the sweep's it has seen
    rungs: dict[str, tuple[float | None, ...]] = {}  # by trial
    pruned: dict[str, str] = {}  # why, by trial
    drawn: dict[str, Setting] = {}  # by trial
    is_exhausted: bool = False  # there is nothing more to draw
    target: str = ""  # how it was reached
    needed: list[str] = []  # even so: the other repeats of settings that have begun
    problem: str = ""
    is_remeasured: bool = False  # another series of the metric ranks now, so the rungs are void


class Remeasured(Struct):
    """The sweep's metric, or what its trials reported of it, has changed after the fact."""

    sweep: str


class SweepCancelled(Struct):
    sweep: str | None  # None is every sweep
    trials: list[str] | None = None
    reason: StopReason = StopReason.CANCELLED


class SweepResumed(Struct):
    sweep: str
    trials: list[str] | None = None
    code: Code | None = None
    afresh: list[str] = []  # they ended under other code


class NodesKilled(Struct):
    """Comes twice: before kill-python signals anything, and after, to stop what it missed."""

    nodes: list[str]
    signalled: bool


Event = (
    Tick
    | NodesConfigured
    | NodeAwaited
    | NodesPlanned
    | NodeRemoved
    | NodeConnected
    | NodeDisconnected
    | NodeSetUp
    | NodeInspected
    | SweepPrepared
    | NodeNoticed
    | StorageObserved
    | StrayDiscarded
    | AttemptEnded
    | AttemptPulsed
    | JobObserved
    | HooksRan
    | SweepSubmitted
    | SearchUpdated
    | Remeasured
    | SweepCancelled
    | SweepResumed
    | NodesKilled
)


class OnAttempt(Struct):
    attempt: Attempt
    place: int = 0  # which of its nodes is meant
    node: str = ""

    def __post_init__(self) -> None:
        # Now, because before this is sent the attempt may prove to have run on another node.
        self.node = self.attempt.places[self.place].node


class Start(OnAttempt):
    """Start the attempt, or adopt it if it runs already."""


class Stop(OnAttempt):
    pass


class Forget(OnAttempt):
    pass


class Inspect(Struct):
    node: str


class Prepare(Struct):
    node: str
    sweep: str


class Discard(Struct):
    """Stop and forget an attempt that the store has no use for."""

    node: str
    key: str


class RunHooks(Struct):
    node: str
    sweep: str
    round: int


OnNode = Inspect | Prepare | Discard | RunHooks
Action = Start | Stop | Forget | OnNode
Change = SweepRecord | Trial | Attempt | JournalEntry


class StepResult(Struct):
    """Changes are recorded before actions are taken, and every action is safe to repeat."""

    changes: list[Change] = []
    actions: list[Action] = []
