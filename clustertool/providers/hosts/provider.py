"""`Provider` for machines that exist already. The supervisor runs here, or on the first one."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError
from clustertool.model.check import Check
from clustertool.model.node import Node
from clustertool.model.outcomes import Attached, LaunchPlan, ShutdownReport
from clustertool.model.readiness import Readiness
from clustertool.model.sweeps import Code
from clustertool.nodes.examine import Facts
from clustertool.nodes.selection import Hosts, select
from clustertool.providers.base import OnReadiness
from clustertool.providers.context import OpenBucket
from clustertool.providers.hosts import attach, join, launch
from clustertool.providers.hosts.base import HostSet
from clustertool.providers.hosts.context import HostsContext
from clustertool.providers.hosts.doctor import check_master, lost_by_master
from clustertool.providers.hosts.shutdown import steps
from clustertool.ssh.logins import Keyring
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.client import NotLaunchedError
from clustertool.supervisor.hosting.leftovers import read_leftovers


class HostsProvider(HostSet):
    def __init__(self, config: ClusterConfig, keyring: Keyring, open_bucket: OpenBucket) -> None:
        self.context = HostsContext(config, keyring, open_bucket)

    def plan_launch(self, workers: int | None, after_shutdown: bool) -> LaunchPlan:
        return launch.plan_launch(self, workers)

    def launch(
        self, workers: int | None, on_change: OnReadiness, wait_for_checks: bool, backup: str
    ) -> list[Readiness]:
        return launch.launch(self, workers, on_change)

    def prepare_for_work(self, code: Code) -> Deployment:
        return launch.prepare_for_work(self, code)

    def log_in_where_needed(self) -> None:
        launch.log_in_where_needed(self.context)

    def unapplied_changes(self) -> str:
        return launch.unapplied_move(self.context)

    def launch_notes(self) -> list[str]:
        notes, self.context.notes = self.context.notes, []
        return notes

    def look_for_relaunch(self) -> None:
        if join.last_master(self.context.state.read()):
            # A master that is silent is listed as such, and a command that has the lock knows.
            with contextlib.suppress(ClusterToolError), self.context.state.locked(wait_s=0):
                join.follow_relaunch(self.context)

    def nodes(self) -> list[Node]:
        self.context.check_provider()
        return self.running_nodes(self.context.state.read())

    def select(self, hosts: Hosts, is_use: bool = True) -> list[Node]:
        nodes = self.nodes()
        if not nodes:
            self.check_names(hosts)  # a wrong name is the first thing to say
            raise NotLaunchedError(f"`{self.context.config.name}` is not launched. Run: fab launch")
        return select(hosts, nodes, lambda: self.context.statuses(nodes))

    def check_names(self, hosts: Hosts) -> None:
        select(hosts, self.plan_nodes(None), None)

    def planned_slots(self) -> dict[str, int | None]:
        return {node.name: node.slots for node in self.plan_nodes(None)}

    def missing_nodes(self) -> dict[str, str]:
        return lost_by_master(self.context) or read_leftovers(self.context.state)

    def check_nodes(self, deployment: Deployment, seen: Mapping[Node, Facts]) -> list[Check]:
        return check_master(self.context, deployment, list(seen))

    def file_servers(self) -> contextlib.AbstractContextManager[list[Node]]:
        deployment = self.context.deployment()
        known = {node.name: node for node in deployment.nodes + deployment.former + self.nodes()}
        return self.serving(list(known.values()))

    def shut_down(
        self, delete_storage: bool, forget: list[str], output: Path, only_if_done: bool = False
    ) -> ShutdownReport:
        return steps.shut_down(self, delete_storage, forget, output, only_if_done)

    def attach(self, cluster_id: str | None) -> Attached:
        return attach.attach(self, cluster_id)
