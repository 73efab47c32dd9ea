"""A launch that may choose its region: try each in turn, and clear the one that has no worker.

Storage is deleted only if it carries `ABANDONED`, which is put only on what this very launch made.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.model.readiness import Readiness
from clustertool.model.text import dollars, problem
from clustertool.providers.base import OnReadiness
from clustertool.providers.cloud.account import cache_file
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.clusters import ABANDONED
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.errors import CloudError
from clustertool.providers.cloud.fleet.instances import InstanceTracker
from clustertool.providers.cloud.fleet.state import FleetNode
from clustertool.providers.cloud.launch.plan import CloudPlan, plan_in
from clustertool.providers.cloud.launch.start_master import NoMasterStartedError
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.regions import by_region, debris_in
from clustertool.providers.cloud.shutdown.remove import remove_cluster
from clustertool.providers.cloud.shutdown_regions import remove_debris
from clustertool.providers.cloud.spec import ClusterIdentity

LaunchThere = Callable[[CloudPlan], list[Readiness]]


class LeaveRegionError(Exception):
    """With the reason. Only for a cluster that is new, and that no one has put work on."""


class WayOut:
    """Tells a launch when to leave its region, for as long as that would lose nothing."""

    def __init__(self, context: CloudContext, plan: CloudPlan) -> None:
        """Before anything is made there."""
        self._context, self._has_had_master = context, False
        self._is_open = bool(plan.choices)
        with self.on_refusal():
            self._is_open = self._is_open and not context.account.cloud.file_system(
                plan.spec.identity
            )
        self._work = self._work_on_record() if self._is_open else {}

    @contextlib.contextmanager
    def on_refusal(self) -> Iterator[None]:
        """Of the master, or of what it needs."""
        try:
            yield
        except (CloudError, NoMasterStartedError) as error:
            why = error.why if isinstance(error, NoMasterStartedError) else None
            if self._is_open and not self._has_had_master and (not why or why.may_work_elsewhere):
                raise LeaveRegionError(f"no master: {why.text}" if why else str(error)) from None
            raise

    def note_master(self) -> None:
        """From now on, only that master can tell whether the cluster is in use."""
        self._has_had_master = True

    def check_workers(self, workers: Sequence[FleetNode]) -> None:
        self._is_open &= not any(worker.secured for worker in workers)
        problems = [w.problem for w in workers if w.problem and not w.machine]
        if not (self._is_open and workers and len(problems) == len(workers)):
            return
        if all(one.may_work_elsewhere for one in problems):
            # A sweep may have been submitted from another terminal.
            if not self._context.hosting.refresh() and self._work_on_record() == self._work:
                raise LeaveRegionError(f"no worker: {problems[0].text}")
            self._is_open = False

    def _work_on_record(self) -> dict[str, object]:
        with self._context.store() as store:
            return {sweep.name: store.counts(sweep.name) for sweep in store.sweeps()}


class FirstLaunch:
    def __init__(self, context: CloudContext, on_change: OnReadiness) -> None:
        self._context, self._account, self._on_change = context, context.account, on_change
        self._cache, self._deployment = context.account.cache, context.deployment()
        self._spent: Ledger | None = None

    def run(self, plan: CloudPlan, launch: LaunchThere) -> list[Readiness]:
        self._clear_debris()
        choices = plan.choices
        reasons = {one.region: one.obstacle for one in choices if one.obstacle}
        for choice in (one for one in choices if not one.obstacle):
            assert choice.spec
            self._account.go_to(choice.region)
            if choice.region != plan.spec.region:
                try:
                    plan = plan_in(self._context, choice.spec, spent=self._spent)
                except ClusterToolError as error:
                    reasons[choice.region] = str(error)
                    continue
                self._say(f"Trying {choice.region}.", *plan.notes)
            try:
                return launch(replace(plan, choices=choices))
            except LeaveRegionError as reason:
                reasons[choice.region] = str(reason)
            self._say(f"Leaving {choice.region}: {reasons[choice.region]}")
            if self._account.is_launched:  # else it got no further than looking
                self._leave(plan.spec.identity)
        cost = f" Trying cost about {dollars(self._spent.usd)}." if self._spent else ""
        raise ClusterToolError(
            f"`{self._context.config.name}` could start in none of its regions.\n"
            f"{by_region(reasons)}\nNothing is left in any of them.{cost} To try again: fab launch"
        )

    def _clear_debris(self) -> None:
        """Roles belong to no region, so this must come before the new ones are made."""
        context, account = self._context, self._account
        with context.state.locked():
            if account.find()[0]:
                raise launched_meanwhile(context)
            for search in account.searches:
                for debris in debris_in(search, self._cache.identity.id if self._cache else None):
                    self._say(f"Removing what an earlier launch left in {search.region}.")
                    cloud = account.cloud_in(search.region)
                    _check_cleared(cloud, remove_debris(cloud, context.config, debris))
            account.forget_instances()
            if account.is_launched:
                self._restore_state()

    def _leave(self, identity: ClusterIdentity) -> None:
        context, account, cloud = self._context, self._account, self._account.cloud
        with context.state.locked():
            context.use_master(None)
            context.pool.close()
            tracker = account.tracker()
            try:
                _abandon(cloud, identity, tracker)
            except CloudError as error:
                _check_cleared(cloud, {"the cluster": str(error)})
            spec = account.cache.spec if account.cache else None
            left, bill = remove_cluster(cloud, identity, context.config, spec, tracker, True)
            _check_cleared(cloud, left)
            if bill and bill.usd:  # it counts against the budget
                self._spent = Ledger(
                    at=bill.at, started=bill.at, usd=bill.usd, saved_usd=bill.saved_usd
                )
            self._restore_state()

    def _restore_state(self) -> None:
        """As before the launch, so that nothing here points to a region that is empty."""
        account, state = self._account, self._context.state
        state.write(replace(self._deployment, launched=False))
        account.forget_instances()
        if self._cache and self._cache.bill:  # of an earlier cluster of this name
            account.keep(replace(self._cache, spec=None, master=None))
        else:
            cache_file(state, account.cloud_type.name).unlink(missing_ok=True)

    def _say(self, *lines: str) -> None:
        self._on_change(Readiness("master", "changing region", settled=False, region_news=lines))


def launched_meanwhile(context: CloudContext) -> ClusterToolError:
    name = context.config.name
    return ClusterToolError(f"Another command has just launched `{name}`. To go on: fab launch")


def _abandon(cloud: Cloud, identity: ClusterIdentity, tracker: InstanceTracker) -> None:
    """Once the master is ended, nothing more can be put on the storage, so the mark stays true."""
    tracker.settle()
    tracker.refresh()
    tracker.terminate([machine.id for machine in tracker.machines() if not machine.is_ending])
    if system := cloud.file_system(identity):
        cloud.tag_file_system(system.id, {ABANDONED: "yes"})


def _check_cleared(cloud: Cloud, left: dict[str, str]) -> None:
    if left:
        lines = "\n".join(problem(name, cause) for name, cause in left.items())
        raise ClusterToolError(
            f"No other region was tried, because {cloud.region} could not be cleared:\n{lines}\n"
            "To clear up: fab shutdown"
        )
