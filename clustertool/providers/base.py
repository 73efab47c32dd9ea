"""The interface that every provider implements. What each can do is in `config.capabilities`."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.model.check import Check
from clustertool.model.cost import Cost
from clustertool.model.node import Node
from clustertool.model.outcomes import (
    Attached,
    ClusterList,
    ClusterSummary,
    LaunchPlan,
    ShutdownReport,
)
from clustertool.model.readiness import Readiness
from clustertool.model.scaling import ScalingStatus
from clustertool.model.sweeps import Code
from clustertool.nodes.examine import Facts
from clustertool.nodes.selection import Hosts
from clustertool.nodes.ship.workdir import Entry
from clustertool.providers.context import Context, OpenBucket
from clustertool.providers.inputs import check_inputs
from clustertool.ssh.link import Link
from clustertool.ssh.logins import Keyring
from clustertool.store.cluster_state import Deployment, StateFolder

OnReadiness = Callable[[Readiness], None]


class Template(Struct, frozen=True):
    """The cluster file that `init` writes. `api/init` fills in its fields."""

    text: str
    example_hosts: tuple[str, ...] = ()  # until the user names theirs
    hosts_hint: str = ""
    uv_setup: str = "uv sync"


class Provider(ABC):
    """One cluster's nodes: how they are got, found and given back."""

    template: ClassVar[Template]
    # The commands that have no meaning here, each with what to do instead.
    unsupported: ClassVar[Mapping[str, str]] = {}
    context: Context

    @abstractmethod
    def __init__(self, config: ClusterConfig, keyring: Keyring, open_bucket: OpenBucket) -> None:
        """Set `context`, and with it where the supervisor runs. It contacts nothing."""

    # Launching and scaling

    def check_inputs(self) -> list[Entry]:
        """Refuse all that can be refused before anything starts. Returns the files to ship."""
        return check_inputs(self.context)

    @abstractmethod
    def plan_launch(self, workers: int | None, after_shutdown: bool) -> LaunchPlan:
        """What `launch` would do. It changes nothing."""

    @abstractmethod
    def launch(
        self, workers: int | None, on_change: OnReadiness, wait_for_checks: bool, backup: str
    ) -> list[Readiness]:
        """Make the cluster match its file, with `workers` in place of the file's count."""

    @abstractmethod
    def prepare_for_work(self, code: Code) -> Deployment:
        """Give the supervisor this code and today's data, without waiting for the nodes.

        The caller holds the lock. A running cluster keeps its nodes: only `launch` removes any.
        """

    def log_in_where_needed(self) -> None:  # noqa: B027
        """The supervisor cannot prompt, so we log in here and hand it what the user typed."""

    def unapplied_changes(self) -> str:
        """A warning, if the file asks for something that only `launch` applies."""
        return ""

    def launch_notes(self) -> list[str]:
        """What `prepare_for_work` has installed, if it had to. Each is given once."""
        return []

    # Listing

    def look_for_relaunch(self) -> None:  # noqa: B027
        """Another of the user's machines may have launched what this one knows as stopped."""

    @abstractmethod
    def nodes(self) -> list[Node]:
        """Those that commands can be sent to now, the master first."""

    @abstractmethod
    def select(self, hosts: Hosts, is_use: bool = True) -> list[Node]:
        """Those that the user means. Raises `NotLaunchedError` if there are no nodes.

        A listing is no use: a script that polls one must not keep idle nodes billing.
        """

    def select_with_absent(self, hosts: Hosts) -> tuple[list[Node], list[str]]:
        """For what concerns trials still to come: also the workers that have no machine now."""
        return self.select(hosts), []

    def scaling_status(self) -> ScalingStatus:
        """As it was at the last listing or selection of nodes. It contacts nothing."""
        return ScalingStatus()

    @abstractmethod
    def check_names(self, hosts: Hosts) -> None:
        """Refuse a wrong name without contacting any node."""

    @abstractmethod
    def planned_slots(self) -> dict[str, int | None]:
        """By name, for every node that is wanted, whether it exists yet or not."""

    def missing_nodes(self) -> dict[str, str]:
        """Those that are wanted but cannot be used yet, and why."""
        return {}

    @abstractmethod
    def file_servers(self) -> contextlib.AbstractContextManager[list[Node]]:
        """While open, the nodes from which trials' files can be read, even after a shutdown."""

    @classmethod
    def list_clusters(
        cls,
        known: Mapping[StateFolder, Deployment],
        config: ClusterConfig,
        region: str | None,
        all_regions: bool,
    ) -> ClusterList:
        """This provider's clusters. `known` are those of which this machine has the state."""
        clusters = [
            ClusterSummary(
                name=one.config.name,
                id=one.id,
                provider=one.config.provider,
                state="running" if one.launched else "stopped",
                nodes=len(one.nodes) * one.launched,
                known_here=True,
            )
            for one in known.values()
        ]
        return ClusterList(clusters, [], [])

    # Cost

    def cost(self) -> Cost:
        return Cost()

    def last_bill(self) -> Cost:
        """As the last shutdown left it on this machine. It needs no network."""
        return Cost()

    # Checks, for `doctor`

    def check_account(self) -> list[Check]:
        """What can be found out with no node."""
        return []

    def check_nodes(self, deployment: Deployment, seen: Mapping[Node, Facts]) -> list[Check]:
        """The provider's own checks of the nodes that answered."""
        return []

    def expected_gpus(self, node: Node) -> int | None:
        """How many its type has, where that is known."""
        return None

    def stand_in_node(self) -> contextlib.AbstractContextManager[tuple[Node, Link] | None]:
        """Before a launch: something that runs commands as a new node would, if that is free."""
        return contextlib.nullcontext()

    # Stopping, and coming back

    @abstractmethod
    def shut_down(self, delete_storage: bool, forget: list[str], output: Path) -> ShutdownReport:
        """Stop the work and the bill, whatever else is broken, and save the results in `output`."""

    @abstractmethod
    def attach(self, cluster_id: str | None) -> Attached:
        """Take over a cluster that another folder or machine launched, or rebuild its state."""

    def collecting(
        self, output: Path, on_change: OnReadiness
    ) -> contextlib.AbstractContextManager[list[str]]:
        """While open, `file_servers` works and results are current. Yields what was not saved."""
        return contextlib.nullcontext([])

    @classmethod
    def default_region(cls) -> str | None:
        """For `init`."""
        return None

    def require(self, command: str) -> None:
        if instead := self.unsupported.get(command):
            provider = self.context.config.provider
            raise InputError(f"{command} has no meaning on `{provider}`. {instead}")
