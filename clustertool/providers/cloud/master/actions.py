"""What the master's decisions ask to have done. Each docstring begins with the action's result."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar

from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.cluster_events import ClusterEvent
from clustertool.model.node import Node
from clustertool.providers.cloud.calls import Action
from clustertool.providers.cloud.fleet.actions import ReadPrices
from clustertool.providers.cloud.fleet.inventory import SavedInstances
from clustertool.providers.cloud.fleet.membership import Members
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.settings import MasterSettings
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.store.cluster_state import Deployment
from clustertool.store.replica import Position
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h


class MayExec(Struct):
    """Whether a command may run through this master's agents."""


class Asked(Struct, frozen=True):
    """The one observation that is no action's result."""

    id: int
    request: q.MasterRequest | MayExec


class Answer(Action, frozen=True):
    id: int
    reply: r.Reply


class Exit(Action, frozen=True):
    """systemd starts the next process."""

    why: str


# Taking over


class Connect(Action, frozen=True):
    """The cloud's `CloudRules`, once the cluster's key has been read."""

    region: str
    identity: ClusterIdentity


class ReadLedger(Action, frozen=True):
    """The `Ledger`."""


class RestoreBackup(Action, frozen=True):
    """Its `BackupMetadata`, if it has any."""

    folder: str
    signers: tuple[str, ...] | None
    trusts_own_key: bool = False


class CatchUp(Action, frozen=True):
    """Bring the restored store up to date, from the trials' folders and the pending commands."""

    pending: tuple[str, ...]
    is_over: bool  # `fab shutdown` has ended all that the backup tells of


class WriteSettings(Action, frozen=True):
    """The settings last: a master that has them restores nothing."""

    instances: SavedInstances
    deployment: Deployment
    settings: MasterSettings


class ReadDeployment(Action, frozen=True):
    """The `Deployment` on disk, and the user's secrets."""


class StepDown(Action, frozen=True):
    """Set a damaged store aside and exit. The next process takes over as a successor does."""

    settings: MasterSettings


# The supervisor's loop


class StartSupervisor(Action, frozen=True):
    generation: int
    is_restored: bool


class ToSupervisor(Action, frozen=True):
    secrets: dict[str, str]


class RetireSupervisor(ToSupervisor, frozen=True):
    pass


class StopTrials(ToSupervisor, frozen=True):
    events: list[ClusterEvent]  # that tell why


class Announce(ToSupervisor, frozen=True):
    events: list[ClusterEvent]


class Publish(ToSupervisor, frozen=True):
    """The nodes that the members stand for, and the `Reply`."""

    members: Members
    config: ClusterConfig
    spec: ClusterSpec


class Forward(ToSupervisor, frozen=True):
    """The `Reply`. A store that turns out to be damaged is a `LostStoreError`."""

    id: int
    request: r.Request | h.GetRows | h.GetDeployment

    @property
    def key(self) -> Hashable:
        return Asked, self.id


class ApplyDeployment(Action, frozen=True):
    """The user's secrets, read anew."""

    id: int
    deployment: Deployment
    settings: MasterSettings | None  # if they change

    @property
    def key(self) -> Hashable:
        return Asked, self.id


# The backup. Its parts share a key, since they follow one another in one call.


class StoreCopy(Struct, frozen=True):
    position: Position
    metadata: bytes
    megabytes: float


class UploadKit(Action, frozen=True):
    """The code that a successor installs."""

    has_sequel: ClassVar[bool] = True
    deployment: Deployment

    @property
    def key(self) -> Hashable:
        return CopyStore


class CopyStore(Action, frozen=True):
    """The `StoreCopy`, on the master's own disk. None if it would equal the `last`."""

    has_sequel: ClassVar[bool] = True
    spec: ClusterSpec
    instances: SavedInstances
    last: StoreCopy | None
    with_tables: bool


class UploadBackup(Action, frozen=True):
    deployment: Deployment
    copy: StoreCopy | None
    with_tables: bool

    @property
    def key(self) -> Hashable:
        return CopyStore


# The budget


class WriteLedger(Action, frozen=True):
    ledger: Ledger


class FollowPrices(ReadPrices, frozen=True):
    """The `SpotPrices` of what runs."""


class MeasureStorage(Action, frozen=True):
    """Its size in GB, if it is mounted."""

    path: str


class LookForUse(Action, frozen=True):
    """Whether someone is logged in to any of them, or has a process there."""

    deployment: Deployment
    nodes: list[Node]


class OnNode(Action, frozen=True):
    instance: str
    node: Node

    @property
    def key(self) -> Hashable:
        return type(self), self.instance


class SetDeadline(OnNode, frozen=True):
    deadline: float


class ReadMeter(OnNode, frozen=True):
    """The `Reading`."""

    settings: dict[str, object]
    install: bool


class LookAtWorker(OnNode, frozen=True):
    """Its `NodeUse`."""

    deployment: Deployment


class SaveFinalResults(Action, frozen=True):
    generation: int
    tags: dict[str, str]
    secrets: dict[str, str]  # to be left out
    limit_s: float


class TerminateSelf(Action, frozen=True):
    id: str
