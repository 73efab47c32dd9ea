"""An instance of ours, and the node that it stands for. No I/O."""

from __future__ import annotations

from msgspec import Struct

from clustertool.config.cloud import SPOT
from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.node import Instance, Node, name_of, role_of
from clustertool.model.ssh_target import Target
from clustertool.providers.cloud.spec import ClusterSpec

CONSISTENT_S = 300  # something new may take this long to show in the listings
OK, IMPAIRED, INITIALIZING = "ok", "impaired", "initializing"  # by the cloud's status checks
# Why one ended. These are stored, so every cloud gives its own reasons in these words.
BY_API = "Client.UserInitiatedShutdown"
BY_CLOUD = "Server."  # the start of any reason that is the cloud's doing
RECLAIMED = "Server.SpotInstance"  # the start too


class CloudInstance(Struct, frozen=True, kw_only=True):
    id: str
    rank: int  # 0 is the master
    state: str  # pending, running, shutting-down or terminated; any other counts as stopped
    type: str
    market: str
    zone: str
    launched: float
    private: str = ""
    public: str = ""
    token: str = ""
    user: str = ""
    shape: str = ""
    instance_usd: float | None = None
    extras_usd: float | None = None
    on_demand_usd: float | None = None  # of its type, when it was started
    reason: str = ""  # why it ended
    ended: float | None = None  # the cloud does not always say
    generation: int = 0
    succeeds: str = ""

    @property
    def name(self) -> str:
        return name_of(self.rank)

    @property
    def role(self) -> str:
        return role_of(self.rank)

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def is_ending(self) -> bool:
        return self.state in ("shutting-down", "terminated")

    @property
    def is_reclaimed(self) -> bool:
        return self.reason.startswith(RECLAIMED)

    @property
    def was_ended_by_cloud(self) -> bool:
        """Also for a lack of capacity that shows only after the request was accepted."""
        return self.reason.startswith(BY_CLOUD)

    @property
    def pool(self) -> tuple[str, str, str]:
        return self.type, self.zone, self.market

    @property
    def instance(self) -> Instance:
        return Instance(self.id, self.type, self.market, self.zone)


def slots_of_node(rank: int, config: ClusterConfig, spec: ClusterSpec | None) -> int | None:
    slots = config.slots_for(rank)
    if spec and not rank and config.master.slots is None and not spec.master.has_gpus:
        # From the file, not from the workers there are: trials must wait for their GPUs.
        waits_for_gpus = spec.workers.has_gpus and bool(config.worker_count or spec.count)
        slots = 0 if waits_for_gpus else 1 if slots is None else slots
    return slots


def node_of(
    machine: CloudInstance, target: Target, config: ClusterConfig, spec: ClusterSpec | None
) -> Node:
    slots = slots_of_node(machine.rank, config, spec)
    kinds = spec.shape(machine.role).types if spec and slots != 0 else ()
    return Node(
        name=machine.name,
        role=machine.role,
        rank=machine.rank,
        address=target.host,
        target=target,
        slots=slots,
        nfs=spec.exports.get(machine.zone) if spec else None,
        instance=machine.instance,
        watches_notices=machine.market == SPOT,
        expected_gpus=next((kind.gpus for kind in kinds if kind.name == machine.type), 0),
    )
