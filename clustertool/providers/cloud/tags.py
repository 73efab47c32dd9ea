"""Tags are the inventory, and so a stored format. No I/O."""

from __future__ import annotations

import contextlib

from msgspec import Struct
from msgspec.structs import replace

from clustertool.model.node import role_of
from clustertool.providers.cloud.fleet.offers import Offer
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.store.cluster_state import Deployment

# Everything of ours has the first three.
CLUSTER, ID, OWNER = "clustertool:cluster", "clustertool:id", "clustertool:owner"
ORIGIN = "clustertool:origin"  # a digest of the machine and the folder that launched it
SIGNERS = "clustertool:backup-signers"  # on the file system: see signers.py
ROLE = "clustertool:role"
FIRST_RANK = "clustertool:first-rank"  # plus its launch index: one request starts many nodes
USER = "clustertool:user"
SHAPE = "clustertool:shape"
GENERATION = "clustertool:generation"  # of a master
SUCCEEDS = "clustertool:succeeds"  # the master that started this one, which installs itself
PRICE = "clustertool:instance-usd-per-hour"  # when it was started
EXTRAS = "clustertool:extras-usd-per-hour"  # its disk and its address
ON_DEMAND_PRICE = "clustertool:on-demand-usd-per-hour"  # of its type, to compare the bill with


class MasterStart(Struct, frozen=True):
    """What only a master is started with."""

    generation: int
    succeeds: str = ""
    deployment: Deployment | None = None  # for a successor, which installs itself


def resource_tags(identity: ClusterIdentity, more: dict[str, str]) -> dict[str, str]:
    ours = {CLUSTER: identity.name, ID: identity.id, OWNER: identity.owner}
    return {"Name": identity.name, **more, **ours}


def identity_in(tags: dict[str, str]) -> ClusterIdentity:
    return ClusterIdentity(tags.get(CLUSTER, ""), tags.get(ID, ""), tags.get(OWNER, "unknown"))


def belongs_to(identity: ClusterIdentity, tags: dict[str, str]) -> bool:
    return (tags.get(CLUSTER), tags.get(ID)) == (identity.name, identity.id)


def instance_tags(
    spec: ClusterSpec, offer: Offer, first_rank: int, master: MasterStart | None = None
) -> dict[str, str]:
    role, prices = role_of(first_rank), {PRICE: offer.instance_usd, EXTRAS: offer.extras_usd}
    prices[ON_DEMAND_PRICE] = offer.type.on_demand_usd
    tags = {
        "Name": f"{spec.identity.name} {role}",
        **spec.tags,
        ROLE: role,
        FIRST_RANK: str(first_rank),
        USER: spec.user,
        SHAPE: spec.version(role),
        **{name: f"{usd:.6f}" for name, usd in prices.items() if usd is not None},
    }
    if master:
        tags[GENERATION] = str(master.generation)
        tags |= {SUCCEEDS: master.succeeds} if master.succeeds else {}
    return resource_tags(spec.identity, tags)


def with_tags(machine: CloudInstance, tags: dict[str, str], launch_index: int) -> CloudInstance:
    """Fill in what `instance_tags` wrote. `launch_index` is its place in its request."""
    first, generation = tags.get(FIRST_RANK, ""), tags.get(GENERATION, "")
    # Only the master has no rank; one whose tags were edited counts as a worker too many.
    rank = int(first) if first.isdigit() else 0 if tags.get(ROLE) == "master" else 10**6
    return replace(
        machine,
        rank=rank and rank + launch_index,
        user=tags.get(USER, ""),
        shape=tags.get(SHAPE, ""),
        instance_usd=_price(tags.get(PRICE)),
        extras_usd=_price(tags.get(EXTRAS)),
        on_demand_usd=_price(tags.get(ON_DEMAND_PRICE)),
        generation=int(generation) if generation.isdecimal() else 0,
        succeeds=tags.get(SUCCEEDS, ""),
    )


def _price(text: str | None) -> float | None:
    with contextlib.suppress(ValueError):
        return float(text or "")
    return None
