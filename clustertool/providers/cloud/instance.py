"""An instance of ours, as EC2 describes it, and the node that it stands for. No I/O."""

from __future__ import annotations

import contextlib
import re
from datetime import datetime, timezone
from typing import Any

from msgspec import Struct

from clustertool.config.cloud import ON_DEMAND, SPOT
from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.node import Instance, Node, name_of, role_of
from clustertool.model.ssh_target import Target
from clustertool.providers.cloud import spec as tags
from clustertool.providers.cloud.spec import ClusterSpec

BY_API = "Client.UserInitiatedShutdown"


class CloudInstance(Struct, frozen=True, kw_only=True):
    id: str
    rank: int  # 0 is the master
    state: str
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
    reason: str = ""  # EC2's code for why it ended
    ended: float | None = None  # EC2 does not always say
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
        return self.reason.startswith("Server.SpotInstance")

    @property
    def was_ended_by_aws(self) -> bool:
        """Also for a lack of capacity that shows only after the request was accepted."""
        return self.reason.startswith("Server.")

    @property
    def pool(self) -> tuple[str, str, str]:
        return self.type, self.zone, self.market

    @property
    def instance(self) -> Instance:
        return Instance(self.id, self.type, self.market, self.zone)


def read_machine(described: dict[str, Any], marks: dict[str, str] | None = None) -> CloudInstance:
    marks = marks or tags.tags_of(described)
    first, generation = marks.get(tags.FIRST_RANK, ""), marks.get(tags.GENERATION, "")
    # Only the master has no rank; one whose tags were edited counts as a worker too many.
    rank = int(first) if first.isdigit() else 0 if marks.get(tags.ROLE) == "master" else 10**6
    return CloudInstance(
        id=described["InstanceId"],
        rank=rank and rank + described.get("AmiLaunchIndex", 0),
        state=described["State"]["Name"],
        type=described["InstanceType"],
        market=SPOT if described.get("InstanceLifecycle") == "spot" else ON_DEMAND,
        zone=described.get("Placement", {}).get("AvailabilityZone", ""),
        launched=described["LaunchTime"].timestamp(),
        private=described.get("PrivateIpAddress", ""),
        public=described.get("PublicIpAddress", ""),
        token=described.get("ClientToken", ""),
        user=marks.get(tags.USER, ""),
        shape=marks.get(tags.SHAPE, ""),
        instance_usd=_price(marks.get(tags.PRICE)),
        extras_usd=_price(marks.get(tags.EXTRAS)),
        reason=described.get("StateReason", {}).get("Code", ""),
        ended=_time_in(described.get("StateTransitionReason", "")),
        generation=int(generation) if generation.isdecimal() else 0,
        succeeds=marks.get(tags.SUCCEEDS, ""),
    )


def node_of(
    machine: CloudInstance, target: Target, config: ClusterConfig, spec: ClusterSpec | None
) -> Node:
    slots = config.slots_for(machine.rank)
    if spec and not machine.rank and config.master.slots is None and not spec.master.has_gpus:
        # From the file, not from the workers there are: trials must wait for their GPUs.
        waits_for_gpus = spec.workers.has_gpus and bool(config.worker_count or spec.count)
        slots = 0 if waits_for_gpus else 1 if slots is None else slots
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


def _price(text: str | None) -> float | None:
    with contextlib.suppress(ValueError):
        return float(text or "")
    return None


def _time_in(reason: str) -> float | None:
    match = re.search(r"\((\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) (GMT|UTC)\)", reason)
    return match and datetime.fromisoformat(match[1]).replace(tzinfo=timezone.utc).timestamp()
