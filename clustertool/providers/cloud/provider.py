"""The operations that differ on `aws`, for the library to call."""

from __future__ import annotations

import functools
import time

from clustertool.model.node import name_of
from clustertool.model.outcomes import LaunchPlan
from clustertool.model.readiness import Readiness
from clustertool.nodes.ship.workdir import left_at_home, outside_links
from clustertool.providers.cloud import attach, collect, cost, doctor
from clustertool.providers.cloud.context import AwsControl
from clustertool.providers.cloud.launch import steps as launch_steps
from clustertool.providers.cloud.launch.plan import CloudPlan, plan
from clustertool.providers.cloud.launch.stages import stage_of
from clustertool.providers.cloud.master.protocol import closing_text
from clustertool.providers.cloud.shutdown import steps as shutdown_steps
from clustertool.providers.context import Control
from clustertool.providers.hosts.launch import OnReadiness, check_inputs
from clustertool.supervisor.client import NotLaunchedError

PLAN_VALID_S = 30


class Operations:
    def __init__(self, control: Control) -> None:
        assert isinstance(control, AwsControl)
        self._control = control
        self._planned: tuple[int | None, float, CloudPlan] | None = None
        self.shut_down = functools.partial(shutdown_steps.shut_down, control)
        self.collecting = functools.partial(collect.collecting, control)
        self.attach = functools.partial(attach.attach, control)
        self.cost = functools.partial(cost.cost, control)
        self.examine = functools.partial(
            doctor.examine, control.account, control.config, control.pool
        )

    def plan_launch(self, workers: int | None, after_shutdown: bool = False) -> LaunchPlan:
        entries = check_inputs(self._control)
        files = [entry for entry in entries if entry.kind != "folder"]
        links = [
            f"The link `{link}` leads to {target}. No trial starts on an instance that lacks it."
            for link, target in outside_links(entries).items()
        ]
        made = plan(self._control, workers, after_shutdown)
        self._planned = None if after_shutdown else (workers, time.monotonic() + PLAN_VALID_S, made)
        return LaunchPlan(
            nodes=made.nodes,
            added=made.added,
            removed=made.removed,
            trials_moved=made.trials_moved,
            files=len(files),
            bytes=sum(file.size for file in files),
            usd_per_hour=made.usd_per_hour,
            notes=[*made.notes, *links, *left_at_home(self._control.config, entries)],
            obstacle=made.obstacle,
        )

    def missing_nodes(self) -> dict[str, str]:
        try:
            survey = self._control.survey()
        except NotLaunchedError:
            return {}
        missing = {
            name_of(seat.rank): stage_of(seat) for seat in survey.workers if not seat.secured
        }
        if survey.succession:
            compute = self._control.account.terms.compute
            missing["master"] = f"{compute} is taking it back, and {survey.succession}"
        if survey.closing or survey.problem:
            missing["master"] = closing_text(survey.closing) if survey.closing else survey.problem
        return missing

    def launch(
        self, workers: int | None, on_change: OnReadiness, checks: bool, backup: str = ""
    ) -> list[Readiness]:
        """A plan that was just shown is not looked up again."""
        if not self._planned or self._planned[0] != workers or self._planned[1] < time.monotonic():
            self.plan_launch(workers)
        assert self._planned
        made, self._planned = self._planned[2], None
        return launch_steps.launch(self._control, made, on_change, checks, backup)
