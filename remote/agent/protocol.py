"""What the agent is sent and what it sends: JSON, one message a line.

clustertool/nodes/protocol.py is the other side, and a test compares the two. Import this only
under TYPE_CHECKING: building these classes would slow every start of the agent.
"""

from __future__ import annotations

from typing import Any, Dict, Literal, Tuple, TypedDict, Union

Opaque = Dict[str, Any]  # clustertool's own record, which the agent keeps and gives back
Row = Dict[str, Any]  # one report of metrics
Caller = Tuple[int, str]  # a process id, and when it started


class Greeting(TypedDict):
    protocol: int


class CallResult(TypedDict):
    result: Any  # what the mode's function returns


class CallFailure(TypedDict):
    error: str
    code: str


# An attempt. These are also stored on the node, where the next release's agent reads them.


class EarlierRun(TypedDict):
    node: str
    folder: str
    fence: int


class AttemptLimits(TypedDict):
    stall_after_s: float
    startup_s: float
    slice_s: float
    timeout_s: float
    progress: list[str]
    has_reported: bool
    may_be_silent: bool


class GangSpec(TypedDict):
    rank: int
    names: list[str]
    launcher: str
    processes: int
    python: str
    join_timeout_s: float
    needs_token: bool
    patience_s: float
    invitation: Opaque | None


class LostAttempt(TypedDict):
    key: str
    folder: str
    number: int
    offset: int
    was_given_up: bool


class FollowerSpec(TypedDict):
    metric: str
    pattern: str
    limits: AttemptLimits
    unheard: list[LostAttempt]


class AttemptSpec(TypedDict):
    key: str
    trial: str
    number: int
    folder: str
    ticket: Opaque
    setting: Opaque
    origin: EarlierRun
    version: str
    gang: GangSpec | None
    exports: str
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
    rejected: list[str]
    predecessors: list[str]
    left_behind: str
    limits: AttemptLimits
    template: str
    mount: str
    work: str
    copies: list[str]
    is_shared: bool
    activate: str
    unheard: list[LostAttempt]
    sbatch: list[str]
    follower: FollowerSpec | None


class Pulse(TypedDict, total=False):
    began: float
    checkpoint: str
    stamp: str
    saved_at: float
    notes: list[str]
    has_saved: bool
    has_reported: bool
    is_under_way: bool
    quiet_since: float | None
    invitation: Opaque
    ranks: list[int]
    apart: list[int]


class AttemptEnd(TypedDict, total=False):
    exit: int | None
    stopped: bool
    lost: str
    fault: str
    error: str
    crashed: str
    doubted_crash: str
    survivors: bool
    seconds: float
    tail: str
    cause: str
    detail: str
    is_blameless: bool
    origin: EarlierRun | None
    node: str
    rank: int
    resume_fault: str


class StoredResult(AttemptEnd, total=False):
    """`result-N.json` in the trial's folder."""

    format: int
    pulse: Pulse


class SlurmJob(TypedDict):
    id: str
    hosts: str
    note: str


# Looking at a node, and stopping its processes.


class IdleRules(TypedDict):
    ignore: list[str]
    busy: list[str]
    cpu_percent: int


class _InspectNode(TypedDict):
    rules: IdleRules
    callers: list[Caller]


class InspectNode(_InspectNode, total=False):
    addresses: bool
    is_login: bool


class GpuRow(TypedDict):
    number: int
    uuid: str
    name: str
    used_mib: int | None
    total_mib: int | None
    use_percent: int | None
    kind: str


class OccupantRow(TypedDict):
    pid: int
    kind: str
    user: str
    command: str
    cpu_percent: float
    gpus: list[int]
    attempt: str


class Inspection(TypedDict, total=False):
    occupants: list[OccupantRow]
    gpus: list[GpuRow]
    other_gpus: list[GpuRow]
    unlisted: list[OccupantRow]
    presumed: list[tuple[int, str]]
    gpu_error: str
    addresses: list[str]
    sessions: int
    cpu_percent: float | None


class FindUse(TypedDict):
    rules: IdleRules
    shared: str
    code: str
    env: dict[str, str]


class NodeUse(TypedDict):
    busy: list[str]
    logins: list[str]
    files: list[str]


class KillPython(TypedDict):
    trials_only: bool
    dry_run: bool
    spares: bool
    grace_s: float
    callers: list[Caller]


class Clean(TypedDict):
    delete: list[str]
    grace_s: float
    callers: list[Caller]


class StoppedProcess(TypedDict):
    pid: int
    user: str
    command: str
    fate: str
    attempt: str
    kind: str
    gpus: list[int]


class StopAll(TypedDict):
    grace_s: float
    callers: list[Caller]
    slurm_poll_s: float


class Purge(TypedDict):
    storages: list[str]


# Whose cluster it is, and what its storage remembers.


class FindClusters(TypedDict):
    name: str
    slurm_poll_s: float


class ClusterOnNode(TypedDict):
    label: str
    record: Any
    is_running: bool
    trials: int


class TakeOver(TypedDict):
    record: Opaque


class DescribeSweep(TypedDict):
    storage: str
    record: Opaque


class ReadHistory(TypedDict):
    storages: list[str]
    sweep_folders: list[str]
    known: list[str]
    others: list[str]


class SweepFound(TypedDict):
    event: Literal["sweep"]
    sweep: str
    record: Any


class AttemptFound(TypedDict):
    event: Literal["attempt"]
    sweep: str
    trial: str
    number: int
    node: str
    fence: int
    version: str
    params: dict[str, Any]
    ticket: Any
    setting: Any
    result: Opaque | None
    rows: list[tuple[int, Row]]
    is_unheard: bool


class StillReading(TypedDict):
    event: Literal["reading"]


class ReadMetrics(TypedDict):
    files: list[tuple[str, str]]
    metric: str
    pattern: str


class MetricsRead(TypedDict):
    points: list[Row]


# Files.


class FileEntry(TypedDict):
    path: str
    kind: str
    version: str
    size: int
    executable: bool


class Patch(TypedDict):
    base: str
    name: str
    entries: list[FileEntry]
    removed: list[str]
    contents: dict[str, str]  # in base64


class Shipped(TypedDict):
    files: int
    bytes: int
    removed: int


class Receive(TypedDict):
    folder: str
    patch: Patch | None
    reuse: str
    link: bool
    add: bool


class Missing(TypedDict):
    missing: list[tuple[str, int]]


class ApplyPatch(TypedDict):
    folder: str
    patch: Patch


class CopySnapshot(TypedDict):
    folder: str
    snapshots: str
    name: str


class DataStamp(TypedDict):
    round: int
    version: str
    bytes: int
    file: str


class Stamp(TypedDict):
    folder: str
    value: DataStamp | None


class ShowData(TypedDict):
    folder: str
    link: str
    cache: bool


class FindEarlierData(TypedDict):
    folder: str


class PruneData(TypedDict):
    folder: str
    wanted: list[str]
    round: int


class Pack(TypedDict):
    folders: list[tuple[str, str]]
    outputs: bool


class PackHeader(TypedDict):
    gone: list[str]
    problems: dict[str, str]


# Setting up.


class Shell(TypedDict):
    activate: str
    env: dict[str, str]
    timeout_s: float


class CheckStorage(TypedDict):
    folders: dict[str, str]
    own: str


class CheckMount(TypedDict):
    path: str


class SetUpStage(TypedDict):
    name: str
    lines: list[str]
    version: str


class SetUp(TypedDict):
    folder: str
    stages: list[SetUpStage]
    shell: Shell


class CheckTemplate(TypedDict):
    template: str
    mount: str


class FinishTemplate(TypedDict):
    template: str
    work: str
    code: str
    data: dict[str, str]
    copies: list[str]
    optional_links: dict[str, str]
    before: list[str]
    shell: Shell


class FinishSweep(TypedDict):
    sweep_dir: str
    best_dir: str
    mount: str
    code: str
    round: int
    lines: dict[str, str]
    tables: dict[str, str]
    shell: Shell


class CheckSbatch(TypedDict):
    arguments: list[str]


# The way to a supervisor on this node.


class Relay(TypedDict):
    path: str


class Bridge(TypedDict):
    path: str


# From the login node's agent to a Slurm job, and from there to its other nodes.


class RunJob(TypedDict):
    key: str


class RunRank(TypedDict):
    spec: AttemptSpec


# The resident agent: what the supervisor asks of it.


class Serve(TypedDict):
    generation: int
    storage: str
    hung_s: float
    metadata: dict[str, str] | None
    origin: Opaque | None
    slurm_poll_s: float


class StartAttempt(TypedDict):
    request: Literal["start"]
    spec: AttemptSpec
    offset: int


class StopAttempt(TypedDict):
    request: Literal["stop"]
    key: str
    reason: str
    offset: int


class ForgetAttempt(TypedDict):
    request: Literal["forget"]
    key: str


class DiscardAttempt(TypedDict):
    request: Literal["discard"]
    key: str


class InspectSlots(TypedDict):
    request: Literal["inspect"]
    call: InspectNode


class RunCommand(TypedDict):
    script: str
    env: dict[str, str]
    window: int


class ExecCommand(TypedDict):
    request: Literal["run"]
    exec_id: int
    call: RunCommand


class ExecInspect(TypedDict):
    request: Literal["look"]
    exec_id: int
    call: InspectNode


class ExecPatch(TypedDict):
    request: Literal["patch"]
    exec_id: int
    call: ApplyPatch


class ExecCopy(TypedDict):
    request: Literal["copy"]
    exec_id: int
    call: CopySnapshot


class ExecAcknowledge(TypedDict):
    request: Literal["acknowledge"]
    exec_id: int
    size: int


class ExecStop(TypedDict):
    request: Literal["halt"]
    exec_id: int


class ExecRelease(TypedDict):
    request: Literal["release"]
    exec_id: int


ServerRequest = Union[
    StartAttempt,
    StopAttempt,
    ForgetAttempt,
    DiscardAttempt,
    InspectSlots,
    ExecCommand,
    ExecInspect,
    ExecPatch,
    ExecCopy,
    ExecAcknowledge,
    ExecStop,
    ExecRelease,
]


# The resident agent: what it reports.


class Serving(TypedDict):
    tickets: dict[str, Opaque | None]
    machine: tuple[str, str]
    notice: str


class Points(TypedDict):
    event: Literal["points"]
    key: str
    rows: list[tuple[int, Row]]
    offset: int


class Pulsed(TypedDict):
    event: Literal["pulse"]
    key: str
    pulse: Pulse


class Ended(TypedDict):
    event: Literal["ended"]
    key: str
    end: AttemptEnd


class JobChanged(TypedDict):
    event: Literal["job"]
    key: str
    job: SlurmJob


class Discarded(TypedDict):
    event: Literal["discarded"]
    key: str


class Noticed(TypedDict):
    event: Literal["notice"]
    text: str


class StorageChanged(TypedDict):
    event: Literal["storage"]
    text: str


class Inspected(TypedDict):
    event: Literal["inspected"]
    result: Inspection | None
    error: str


class ExecOutput(TypedDict):
    event: Literal["output"]
    exec_id: int
    stream: Literal["stdout", "stderr"]
    size: int  # of the bytes that follow the line


class ExecWorking(TypedDict):
    event: Literal["working"]
    exec_id: int


class ExecExited(TypedDict):
    event: Literal["exited"]
    exec_id: int


class ExecDone(TypedDict):
    event: Literal["done"]
    exec_id: int
    result: Any


class ExecFailed(TypedDict):
    event: Literal["failed"]
    exec_id: int
    error: str


ServerEvent = Union[
    Points,
    Pulsed,
    Ended,
    JobChanged,
    Discarded,
    Noticed,
    StorageChanged,
    Inspected,
    ExecOutput,
    ExecWorking,
    ExecExited,
    ExecDone,
    ExecFailed,
]

# All that `send_message` takes.
Outgoing = Union[
    Greeting,
    CallResult,
    CallFailure,
    Serving,
    ServerEvent,
    SweepFound,
    AttemptFound,
    StillReading,
    MetricsRead,
    Missing,
    PackHeader,
]
