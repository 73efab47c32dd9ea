"""All that a master knows. One thread owns it. No I/O, no clock."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field

from msgspec import Struct

from clustertool.model.node import Node
from clustertool.providers.cloud.calls import Calls, Wait
from clustertool.providers.cloud.fleet.membership import Members
from clustertool.providers.cloud.fleet.offers import SpotPrices
from clustertool.providers.cloud.fleet.state import FleetNode, FleetState
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.actions import LookAtWorker, StoreCopy
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.budget.traffic import TrafficCounter, Volume
from clustertool.providers.cloud.master.settings import MasterSettings
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor import protocol as r

STEP_S = 20.0  # for a step of a request or of the shutdown that may hang


@dataclass
class BudgetState:
    ledger: Ledger
    written: Ledger | None = None  # what the secret store is known to have
    may_hold_commands: bool = False  # what it has may list some as pending
    spot: SpotPrices = field(default_factory=dict)
    cut_off: float = math.inf  # no deadline is later, once the cluster is shutting down
    deadlines: dict[str, float] = field(default_factory=dict)  # as each instance last heard it
    warned_of: str = ""  # the key of the last warning that the supervisor has recorded
    # By the monotonic clock:
    renews_from: float = 0
    used_at: float = 0  # by a command, a login or a process
    asked_at: float = 0
    worked_at: float = 0
    idle_at: float = 0  # when the latest look began that found every node idle
    look_began_at: float | None = None


@dataclass
class MeterState:
    """Its collections are by instance."""

    counter: TrafficCounter
    installed: set[str] = field(default_factory=set)
    problems: dict[str, str] = field(default_factory=dict)
    being_written: dict[str, Volume] = field(default_factory=dict)  # the totals in that ledger
    written: dict[str, Volume] = field(default_factory=dict)


@dataclass
class BackupState:
    pending: dict[str, Wait]  # commands that it lacks, each with the backup that will have it
    last: StoreCopy | None = None  # that reached the shared storage
    has_kit: bool = False
    pause_s: float = 0
    messages_sent: int = 0  # when one was last asked for on their account
    tables: Wait | None = None  # the last one before a shutdown also writes the results' tables
    is_own_disk_at_fault: bool = False  # for the last failure, rather than the storage


@dataclass
class Published:
    """What the supervisor's loop has been told of the nodes."""

    at_work: set[str]  # the instances that run trials
    open_to_trials: set[str] = field(default_factory=set)  # those on which it may start one
    members: Members | None = None  # None until it has answered once
    is_taken: bool = False  # a loop that cannot write refuses
    nodes: list[Node] = field(default_factory=list)
    workers: list[FleetNode] = field(default_factory=list)
    next_workers: list[FleetNode] = field(default_factory=list)  # once it has answered again


@dataclass
class Idleness:
    """Of a worker that has no trial. Its times are by the monotonic clock."""

    mark: tuple[str | None, int]  # its instance, and that one's uses
    since: float
    is_cordoned: bool = False
    look: LookAtWorker | None = None  # under way, and begun since the loop took the cordon
    looked_at: float = -math.inf
    kept: str = ""  # why, by the last look
    is_in_use: bool = False  # by a login or a process
    is_clear: bool = False  # nothing would be lost with it


@dataclass
class ScalingState:
    """Its collections are by rank."""

    idle: dict[int, Idleness] = field(default_factory=dict)
    needed_since: dict[int, float] = field(default_factory=dict)  # of released workers
    launching: set[int] = field(default_factory=set)


class Stage(enum.Enum):
    """What a request, or the master's own shutdown, is waiting for."""

    BEGINNING = enum.auto()
    SUPERVISOR = enum.auto()
    MEMBERSHIP = enum.auto()
    TRIALS = enum.auto()
    BACKUP = enum.auto()
    LAST_START = enum.auto()
    OTHER_INSTANCES = enum.auto()
    LAST_BACKUP = enum.auto()
    LEDGER = enum.auto()
    OWN_END = enum.auto()


class Waiting(Struct, frozen=True):
    stage: Stage
    wait: Wait | None = None
    until: float = math.inf  # for a stage that waits for no one call


@dataclass
class OpenRequest:
    id: int
    request: q.MasterRequest
    reply: r.Reply = field(default_factory=r.Reply)  # the supervisor's
    waiting: Waiting = field(default_factory=lambda: Waiting(Stage.BEGINNING))
    workers: list[FleetNode] = field(default_factory=list)  # for a survey

    @property
    def stage(self) -> Stage:
        return self.waiting.stage


@dataclass
class Shutdown:
    waiting: Waiting
    reason: str
    patience_s: float = 0  # for the trials
    backup_s: float = 0
    can_stop_trials: bool = False
    backup: Wait | None = None  # the first to be asked for after the trials had stopped


@dataclass
class MasterState:
    """Of a master that has taken over."""

    settings: MasterSettings
    deployment: Deployment
    secrets: dict[str, str]
    calls: Calls
    fleet: FleetState
    budget: BudgetState
    meters: MeterState
    backup: BackupState
    published: Published
    now: float  # the time of day; `calls.now` is the monotonic clock
    workload: r.Workload = field(default_factory=r.Workload)
    scaling: ScalingState = field(default_factory=ScalingState)
    decide_at: float = 0
    has_supervisor: bool = False
    meets_workers_until: float = 0
    requests: dict[int, OpenRequest] = field(default_factory=dict)
    closing: str = ""  # why it takes no more work
    is_closed_by_user: bool = False
    shutdown: Shutdown | None = None
    is_retired: bool = False
    announcement: Wait | None = None  # in the ledger, of the next request for a successor

    @property
    def me(self) -> CloudInstance:
        return self.settings.master

    def stop_taking_work(self, why: str, is_by_user: bool = False) -> None:
        self.closing, self.is_closed_by_user, self.fleet.is_open = why, is_by_user, False
