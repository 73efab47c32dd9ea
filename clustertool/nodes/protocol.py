"""What an agent is sent and what it sends: JSON, one message a line.

remote/agent/protocol.py is the other side, and tests/unit/test_protocol.py compares the two.
"""

from __future__ import annotations

from typing import Any, ClassVar, Generic, Literal, TypeVar, get_args

from msgspec import Struct

from clustertool.config.cluster_file import IdleRules
from clustertool.model.node import Inspection
from clustertool.model.node_results import Shipped, StoppedProcess
from clustertool.model.scaling import NodeUse
from clustertool.model.space import Setting
from clustertool.model.sweeps import (
    Attempt,
    AttemptEnd,
    EarlierRun,
    Pulse,
    SlurmJob,
    StopReason,
    SweepRecord,
)
from clustertool.nodes.ship.workdir import Entry
from clustertool.results.summary import Row
from clustertool.scheduler.restore import RecordedAttempt
from clustertool.store.origin import OriginRecord

T = TypeVar("T")

PROTOCOL = 1

Caller = tuple[int, str]  # a process id, and when it started

# A file in a node's folder. `run-command` and `put` touch it, so that what they write is not taken
# for the work of a `setup` or `before` that runs meanwhile.
VISITED = "visited"


class AgentRequest(Struct):
    """The first message to an agent that was started in `mode`."""

    mode: ClassVar[str]


class Call(AgentRequest, Generic[T]):
    """Its result is a T."""


class Stream(AgentRequest, Generic[T]):
    """It is answered with any number of T."""


def answer_type(request: type) -> Any:
    """The T that the request's class gives its base."""
    return get_args(request.__orig_bases__[0])[0]  # type: ignore[attr-defined]


class Greeting(Struct):
    protocol: int = 0
    upload: bool = False  # from the shell that would start it: the node lacks this agent


class CallResult(Struct, Generic[T]):
    result: T


class CallFailure(Struct):
    error: str
    code: str


# An attempt.


class AttemptLimits(Struct, kw_only=True):
    """Zero is no limit."""

    stall_after_s: float = 0
    startup_s: float = 0
    slice_s: float = 0
    timeout_s: float = 0
    progress: tuple[str, ...] = ()  # names that count besides the usual ones
    has_reported: bool = False  # in an earlier attempt
    may_be_silent: bool = False  # it cannot stall until it has shown progress


class GangSpec(Struct, kw_only=True):
    rank: int  # of this node
    names: list[str]
    launcher: str
    processes: int
    python: str
    join_timeout_s: float
    needs_token: bool
    patience_s: float  # of silence, after which its nodes give each other up
    invitation: dict[str, Any] | None  # from the lead's pulse


class LostAttempt(Struct):
    """An earlier one, of which the storage may have metrics or a result that we never got."""

    key: str
    folder: str
    number: int
    offset: int  # how far the store has its points
    was_given_up: bool


class FollowerSpec(Struct):
    """What differs on the nodes of a gang that do not lead it."""

    limits: AttemptLimits
    metric: str = ""
    pattern: str = ""
    unheard: list[LostAttempt] = []


class AttemptSpec(Struct, kw_only=True):
    key: str
    trial: str
    number: int
    folder: str
    ticket: Attempt  # which the node gives back to a supervisor whose store is behind
    setting: Setting
    origin: EarlierRun  # where this one runs, for whoever is asked for it a second time
    version: str
    gang: GangSpec | None
    exports: str  # shell text to run after `activate`
    script: str
    resume_script: str
    env: dict[str, str]
    params: dict[str, Any]
    metric: str
    pattern: str
    tty: bool
    stop_signal: str
    stop_grace_s: float
    checkpoints: str
    keep_checkpoints: int
    resume_from: str
    rejected: tuple[str, ...]  # the stamps of checkpoints that it has crashed on
    predecessors: list[str]  # the folders of its fenced attempts, newest first
    left_behind: str  # the node that has its checkpoints, if this one cannot see them
    limits: AttemptLimits
    template: str = ""
    mount: str = ""  # what must be mounted before anything is written
    work: str = ""  # the working directory, within `folder`
    copies: list[str] = []
    is_shared: bool = False
    activate: str = ""
    unheard: list[LostAttempt] = []
    sbatch: list[str] = []  # its arguments, on Slurm
    follower: FollowerSpec | None = None  # on Slurm, where the job starts its other nodes itself


# Looking at a node, and stopping its processes.


class InspectNode(Call[Inspection], omit_defaults=True):
    mode = "inspect"
    rules: IdleRules
    callers: list[Caller]
    addresses: bool = False
    is_login: bool = False  # Slurm's login node


class FindUse(Call[NodeUse]):
    mode = "use"
    rules: IdleRules
    shared: str
    code: str  # the folder that the workdir is shipped to
    env: dict[str, str]  # of the cluster file, which may say where caches are


class KillPython(Call[list[StoppedProcess]]):
    mode = "kill"
    trials_only: bool
    dry_run: bool
    spares: bool
    grace_s: float
    callers: list[Caller]


class Clean(Call[list[StoppedProcess]]):
    mode = "clean"
    delete: list[str]
    grace_s: float
    callers: list[Caller]


class StopAll(Call[list[int]]):
    """Its result is the processes that survived."""

    mode = "halt"
    grace_s: float
    callers: list[Caller]
    slurm_poll_s: float


class Purge(Call[None]):
    """Delete the trials' folders that lie behind links."""

    mode = "purge"
    storages: list[str]


# Whose cluster it is, and what its storage remembers.


class ClusterOnNode(Struct, frozen=True):
    """A cluster, as one node sees it."""

    label: str
    record: Any = None  # an OriginRecord, unless it is damaged or of a later release
    is_running: bool = False
    trials: int = 0


class FindClusters(Call[list[ClusterOnNode]]):
    mode = "survey"
    name: str
    slurm_poll_s: float


class TakeOver(Call[None]):
    mode = "take_over"
    record: OriginRecord


class DescribeSweep(Call[None]):
    mode = "describe"
    storage: str
    record: SweepRecord


class SweepFound(Struct, tag_field="event", tag="sweep"):
    sweep: str
    record: Any  # a SweepRecord, unless it is missing or damaged


class AttemptFound(RecordedAttempt, frozen=True, tag_field="event", tag="attempt"):
    ticket: Any  # an Attempt, unless it is damaged. The first release kept none, and no setting.
    setting: Any
    result: dict[str, Any] | None  # an AttemptEnd with its pulse, unless it is damaged
    rows: list[tuple[int, Row]]
    is_unheard: bool = False  # its node still waits for a supervisor to record its end


class StillReading(Struct, tag_field="event", tag="reading"):
    pass


class ReadHistory(Stream[SweepFound | AttemptFound | StillReading]):
    mode = "history"
    storages: list[str]  # of which every sweep is read
    sweep_folders: list[str]
    known: list[str]  # what to leave out: attempts as SWEEP.TRIAL.NUMBER, or trials as SWEEP.TRIAL
    others: list[str]  # nodes whose attempts to leave out


class MetricsRead(Struct):
    points: list[Row]


class ReadMetrics(Stream[MetricsRead]):
    mode = "read"
    files: list[tuple[str, str]]  # each a kind and a path
    metric: str
    pattern: str


# Files.


class Patch(Struct, frozen=True):
    """From the snapshot `base` to `name`. Where those are one, it only asks whether all is well."""

    base: str
    name: str
    entries: list[Entry] = []  # the new and the changed
    removed: list[str] = []
    contents: dict[str, bytes] = {}  # by version


class Receive(Call[Shipped]):
    """Unless the patch applies: a result of None, our list, `Missing`, our bytes, the result."""

    mode = "receive"
    folder: str
    patch: Patch | None = None
    reuse: str = ""  # a folder there that may have the same files, to copy or to `link`
    link: bool = False
    add: bool = False  # nothing is removed


class Missing(Struct):
    missing: list[tuple[str, int]]  # each a path, and how many of its bytes are there


class ApplyPatch(Call[Shipped | None]):
    """Its result is None if the folder needs the whole list."""

    mode = "patch"
    folder: str
    patch: Patch


class CopySnapshot(Call[Shipped | None]):
    """From the shared storage. Its result is None if the node does not see it there."""

    mode = "copy"
    folder: str
    snapshots: str
    name: str


class DataStamp(Struct):
    """Says that a folder has received a version of the data in full."""

    round: int
    version: str
    bytes: int
    file: str


class Stamp(Call[DataStamp | None]):
    """Read the folder's stamp, after setting it to any `value`."""

    mode = "stamp"
    folder: str
    value: DataStamp | None = None


class ShowData(Call[bool]):
    mode = "show"
    folder: str
    link: str
    cache: bool


class FindEarlierData(Call[str]):
    mode = "earlier_data"
    folder: str


class PruneData(Call[None]):
    mode = "prune_data"
    folder: str
    wanted: list[str]
    round: int


class Pack(Call[None]):
    """It is answered with a `PackHeader` and a tar stream."""

    mode = "pack"
    folders: list[tuple[str, str]]  # each a name and a path
    outputs: bool


class PackHeader(Struct):
    gone: list[str]
    problems: dict[str, str]


# Setting up.


class Shell(Struct):
    """How the user's lines are run."""

    activate: str
    env: dict[str, str]
    timeout_s: float


class CheckStorage(Call[None]):
    mode = "storage"
    folders: dict[str, str]  # each with its purpose
    own: str = ""  # the cluster's folder, to claim


class CheckMount(Call[None]):
    mode = "mounted"
    path: str


class SetUpStage(Struct):
    name: str
    lines: list[str]
    version: str


class SetUp(Call[None]):
    mode = "setup"
    folder: str
    stages: list[SetUpStage]
    shell: Shell


class CheckTemplate(Call[bool]):
    """Whether it is ready. If not, it must be received and finished."""

    mode = "unseal"
    template: str
    mount: str


class FinishTemplate(Call[None], kw_only=True):
    mode = "template"
    template: str
    work: str
    code: str
    data: dict[str, str]
    copies: list[str]
    optional_links: dict[str, str]
    before: list[str]
    shell: Shell


class FinishSweep(Call[dict[str, str]], kw_only=True):
    """Run `on_finish`. Its result is the failures, by hook."""

    mode = "finish"
    sweep_dir: str
    best_dir: str
    mount: str
    code: str
    round: int
    lines: dict[str, str]  # scripts, by hook
    tables: dict[str, str]
    shell: Shell


class CheckSbatch(Call[str]):
    mode = "rehearse"
    arguments: list[str]


# The way to a supervisor on the node.


class Relay(Call[None]):
    """From here on, each line goes to the socket, and its reply comes back."""

    mode = "relay"
    path: str


class Bridge(Call[None]):
    """From here on, bytes go both ways."""

    mode = "bridge"
    path: str


# The resident agent: what the supervisor asks of it.


class Serve(Call[None], kw_only=True):
    """After its `Serving`, it takes `ServerRequest`s and sends `ServerEvent`s."""

    mode = "serve"
    generation: int
    storage: str
    hung_s: float
    metadata: dict[str, str] | None  # to watch for spot notices: the variables that say where
    origin: OriginRecord | None
    slurm_poll_s: float


class RunCommand(Struct):
    script: str
    env: dict[str, str]
    window: int  # the most bytes of output that go ahead of their reader


class _ServerRequest(Struct, tag_field="request"):
    pass


class StartAttempt(_ServerRequest, tag="start"):
    """Or adopt it, if it was started before."""

    spec: AttemptSpec
    offset: int  # how far the store has its points


class StopAttempt(_ServerRequest, tag="stop"):
    key: str
    reason: StopReason
    offset: int


class ForgetAttempt(_ServerRequest, tag="forget"):
    key: str


class DiscardAttempt(_ServerRequest, tag="discard"):
    key: str


class InspectSlots(_ServerRequest, tag="inspect"):
    call: InspectNode


class ExecCommand(_ServerRequest, tag="run"):
    exec_id: int
    call: RunCommand


class ExecInspect(_ServerRequest, tag="look"):
    exec_id: int
    call: InspectNode


class ExecPatch(_ServerRequest, tag="patch"):
    exec_id: int
    call: ApplyPatch


class ExecCopy(_ServerRequest, tag="copy"):
    exec_id: int
    call: CopySnapshot


class ExecAcknowledge(_ServerRequest, tag="acknowledge"):
    exec_id: int
    size: int  # of output that has reached its reader


class ExecStop(_ServerRequest, tag="halt"):
    exec_id: int


class ExecRelease(_ServerRequest, tag="release"):
    """Nobody listens any more. What still runs goes on."""

    exec_id: int


ExecStart = ExecCommand | ExecInspect | ExecPatch | ExecCopy
ServerRequest = (
    StartAttempt
    | StopAttempt
    | ForgetAttempt
    | DiscardAttempt
    | InspectSlots
    | ExecStart
    | ExecAcknowledge
    | ExecStop
    | ExecRelease
)


# The resident agent: what it reports.


class Serving(Struct):
    tickets: dict[str, Attempt | None]  # of the attempts that it has
    machine: tuple[str, str]  # its host name and boot id
    notice: str


class _ServerEvent(Struct, tag_field="event"):
    pass


class Points(_ServerEvent, tag="points"):
    key: str
    rows: list[tuple[int, Row]]  # each with the offset after it
    offset: int


class Pulsed(_ServerEvent, tag="pulse"):
    key: str
    pulse: Pulse


class Ended(_ServerEvent, tag="ended"):
    key: str
    end: AttemptEnd


class JobChanged(_ServerEvent, tag="job"):
    key: str
    job: SlurmJob


class Discarded(_ServerEvent, tag="discarded"):
    key: str


class Noticed(_ServerEvent, tag="notice"):
    text: str


class StorageChanged(_ServerEvent, tag="storage"):
    text: str  # what is wrong; empty once it answers again


class Inspected(_ServerEvent, tag="inspected"):
    result: Inspection | None
    error: str


class ExecReport(_ServerEvent):
    exec_id: int


class ExecOutput(ExecReport, tag="output"):
    stream: Literal["stdout", "stderr"]
    size: int  # of the bytes that follow the line


class ExecWorking(ExecReport, tag="working"):
    pass


class ExecExited(ExecReport, tag="exited"):
    """More of its output may come."""


class ExecDone(ExecReport, tag="done"):
    result: Any  # an exit status, or the call's result: only `fab` reads it


class ExecFailed(ExecReport, tag="failed"):
    error: str


NodeEvent = Points | Pulsed | Ended | JobChanged | Discarded | Noticed | StorageChanged | Inspected
ServerEvent = NodeEvent | ExecOutput | ExecWorking | ExecExited | ExecDone | ExecFailed
