"""All that the fleet reconciler knows. No I/O, no clock."""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec import field as encoded

from clustertool.providers.cloud.base import CloudRules
from clustertool.providers.cloud.calls import Calls, Wait
from clustertool.providers.cloud.fleet import health
from clustertool.providers.cloud.fleet.actions import FirstLogin
from clustertool.providers.cloud.fleet.capacity import NodeProblem, OfferSearch
from clustertool.providers.cloud.fleet.inventory import InstanceRecord, Inventory, SavedInstances
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.providers.cloud.tags import MasterStart


class FleetNode(Struct, frozen=True):
    """A node that is wanted, or is on its way out."""

    rank: int
    machine: CloudInstance | None = None
    secured: bool = False
    checked: bool = False
    leaving: bool = False
    problem: NodeProblem | None = encoded(default=None, name="trouble")
    replaces: str = ""  # what became of its last instance


class Demand(Struct, frozen=True):
    """What the reconciler's owner allows just now, and knows of the trials."""

    ledger: Ledger | None = None  # without it, nothing is started
    master: MasterStart | None = None  # without it, no master is
    may_start_workers: bool = False
    list_every_s: float = math.inf
    busy: Collection[str] = ()  # the nodes that run trials
    in_use: Collection[str] = ()  # the instances that run trials, or may still be given one
    grace_s: float = 0
    last_generation: int | None = None  # to have taken over, if the owner is no master itself


class LastRequest(enum.Enum):
    """A request for instances stays on disk until its answer is there too."""

    UNKNOWN = enum.auto()
    ANSWERED = enum.auto()
    FORGOTTEN = enum.auto()


@dataclass
class Boot:
    """Of an instance that is not past its first login."""

    login: FirstLogin | None = None  # None until it has an address
    console_at: float = 0  # when to look there for a boot that has failed
    console: str = ""
    last_look: Wait | None = None  # at the console, before the instance is given up


@dataclass
class FleetState:
    cloud: CloudRules
    spec: ClusterSpec
    inventory: Inventory
    calls: Calls
    roles: set[str]  # of the instances that it keeps
    has_private_route: bool
    wants_master: bool = False
    is_open: bool = True  # else it starts nothing more
    is_ending: bool = False  # every instance is to go, whatever hangs

    is_review_due: bool = False
    may_search: bool = False  # once after each listing
    search: OfferSearch | None = None
    last_request: LastRequest = LastRequest.UNKNOWN
    new_rights_until: float = -math.inf
    all_checks_at: float = 0
    terminating: list[str] = field(default_factory=list)
    saved: SavedInstances | None = None  # once `saving` has succeeded
    saving: Wait | None = None

    # By instance:
    met: set[str] = field(default_factory=set)
    boots: dict[str, Boot] = field(default_factory=dict)
    out_of_reach: dict[str, NodeProblem] = field(default_factory=dict)
    # By rank:
    faults: collections.Counter[int] = field(default_factory=collections.Counter)
    unfit: collections.Counter[int] = field(default_factory=collections.Counter)
    problems: dict[int, NodeProblem] = field(default_factory=dict)
    fates: dict[int, str] = field(default_factory=dict)

    @property
    def ranks(self) -> list[int]:
        """The cluster's nodes, also those that are released."""
        return [0] * self.wants_master + (self.inventory.ranks if "worker" in self.roles else [])

    def records(self) -> list[InstanceRecord]:
        return [r for r in self.inventory.records.values() if r.machine.role in self.roles]

    def nodes(self) -> list[FleetNode]:
        holders = health.holders(self.records())
        nodes = []
        for rank in sorted({*self.ranks} - {*self.inventory.released} | {*holders}):
            fate = self.fates.get(rank, "")
            if record := holders.get(rank):
                leaving = record.leaving_since is not None
                problem = None if record.secured else self.out_of_reach.get(record.machine.id)
                node = FleetNode(
                    rank, record.machine, record.secured, record.checked, leaving, problem, fate
                )
            else:
                node = FleetNode(rank, problem=self.problems.get(rank), replaces=fate)
            nodes.append(node)
        return nodes

    def workers(self) -> list[FleetNode]:
        return [node for node in self.nodes() if node.rank]

    def master(self) -> FleetNode:
        return next((node for node in self.nodes() if not node.rank), FleetNode(0))
