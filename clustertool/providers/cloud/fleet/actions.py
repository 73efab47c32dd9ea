"""What the fleet reconciler asks to have done. Each docstring begins with the action's result."""

from __future__ import annotations

from collections.abc import Hashable

from msgspec import Struct

from clustertool.providers.cloud.calls import Action
from clustertool.providers.cloud.fleet.inventory import SavedInstances
from clustertool.providers.cloud.fleet.offers import Offer
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.providers.cloud.tags import MasterStart


class FleetAction(Action, frozen=True):
    pass


class ListInstances(FleetAction, frozen=True):
    """The cluster's instances. Those of `known` that the listing lacks are looked up by id."""

    known: list[CloudInstance]
    asked_at: float


class ReadStatusChecks(FleetAction, frozen=True):
    """How the checks stand, by id."""

    ids: list[str]


class ReadPrices(FleetAction, frozen=True):
    """The `SpotPrices`."""

    types: frozenset[str]


class StartInstances(FleetAction, frozen=True):
    """The instances that were started: none, if the cloud's rate limit allows none now."""

    spec: ClusterSpec
    offer: Offer
    ranks: list[int]
    deadline: float
    master: MasterStart | None
    new_rights_s: float  # for which a refusal may come from a policy that has just been changed


class RepeatLastRequest(FleetAction, frozen=True):
    """The instances of a request whose answer was never saved, if there is one."""


class ForgetLastRequest(FleetAction, frozen=True):
    pass


class Terminate(FleetAction, frozen=True):
    """The new states, by id. One that the cloud does not know yet is left out."""

    ids: list[str]


class SaveInstances(FleetAction, frozen=True):
    saved: SavedInstances


class FirstLogin(Struct, frozen=True):
    """How an instance's first login stands."""

    is_through: bool = False
    failure: str = ""
    obstacle: str = "no answer yet"
    needs_boot_key: bool = False


class LogIn(FleetAction, frozen=True):
    """The `FirstLogin`, after one more try."""

    machine: CloudInstance
    needs_boot_key: bool

    @property
    def key(self) -> Hashable:
        return LogIn, self.machine.id


class ReadConsole(FleetAction, frozen=True):
    """Its text."""

    machine: CloudInstance

    @property
    def key(self) -> Hashable:
        return ReadConsole, self.machine.id
