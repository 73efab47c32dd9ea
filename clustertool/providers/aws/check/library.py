"""The part of the library that the check drives. `api` lies above, and passes in its `Cluster`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.check import Check
from clustertool.model.cost import Cost
from clustertool.model.node_results import CommandResult
from clustertool.model.outcomes import LaunchPlan, ShutdownReport
from clustertool.model.readiness import Readiness
from clustertool.nodes.trial_files import Fetched
from clustertool.providers.base import OnReadiness
from clustertool.results.ranking import Results


class CheckedSweep(Protocol):
    def wait(self, timeout_s: float) -> Results: ...
    def fetch(self, *, best: bool, output: Path) -> list[Fetched]: ...


class CheckedCluster(Protocol):
    def doctor(self, sweep: dict[str, Any]) -> list[Check]: ...
    def plan_launch(self) -> LaunchPlan: ...
    def launch(
        self, *, on_change: OnReadiness | None = None, wait_for_checks: bool = True
    ) -> list[Readiness]: ...
    def run(self, command: str, hosts: str, *, timeout_s: float) -> list[CommandResult]: ...
    def submit(self, sweep: dict[str, Any]) -> CheckedSweep: ...
    def sweep(self) -> CheckedSweep: ...
    def cost(self) -> Cost: ...
    def collecting(self, output: Path) -> AbstractContextManager[list[str]]: ...
    def shutdown(
        self, *, delete_storage: bool, forget: str = "", output: Path
    ) -> ShutdownReport: ...


OpenCluster = Callable[[ClusterConfig], AbstractContextManager[CheckedCluster]]
