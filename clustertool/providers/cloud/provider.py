"""`Provider` for machines that are rented. The supervisor runs on the master."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.check import Check
from clustertool.model.cost import Cost
from clustertool.model.host_ranges import names_in
from clustertool.model.node import Node, name_of, role_of
from clustertool.model.outcomes import Attached, ClusterList, LaunchPlan, ShutdownReport
from clustertool.model.readiness import Readiness
from clustertool.model.scaling import ScalingStatus
from clustertool.model.ssh_target import Target
from clustertool.model.sweeps import Code
from clustertool.nodes.selection import Hosts, select
from clustertool.nodes.ship.workdir import outside_links, unshipped_notice
from clustertool.providers.base import OnReadiness, Provider
from clustertool.providers.cloud import attach, collect, cost, doctor
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.launch import steps as launch_steps
from clustertool.providers.cloud.launch.plan import CloudPlan, plan
from clustertool.providers.cloud.launch.stages import stage_of
from clustertool.providers.cloud.list_clusters import list_clusters
from clustertool.providers.cloud.selection import select_present, select_with_absent, words_of
from clustertool.providers.cloud.shutdown import steps as shutdown_steps
from clustertool.providers.cloud.shutdown_regions import RegionalShutdown
from clustertool.providers.context import OpenBucket
from clustertool.providers.relocate import take_from_folder
from clustertool.ssh.logins import Keyring
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.supervisor.client import NotLaunchedError
from clustertool.supervisor.hosting.protocol import NoMasterError

PLAN_VALID_S = 30


class CloudProvider(Provider):
    cloud_type: ClassVar[type[Cloud]]
    context: CloudContext

    def __init__(self, config: ClusterConfig, keyring: Keyring, open_bucket: OpenBucket) -> None:
        state = StateFolder.of(config.name)
        self.context = CloudContext(self.cloud_type, config, state, keyring, open_bucket)
        self._planned: tuple[int | None, float, CloudPlan] | None = None

    def plan_launch(self, workers: int | None, after_shutdown: bool) -> LaunchPlan:
        entries = self.check_inputs()
        files = [entry for entry in entries if entry.kind != "folder"]
        links = [
            f"The link `{link}` leads to {target}. No trial starts on an instance that lacks it."
            for link, target in outside_links(entries).items()
        ]
        made = plan(self.context, workers, after_shutdown)
        self._planned = None if after_shutdown else (workers, time.monotonic() + PLAN_VALID_S, made)
        return LaunchPlan(
            nodes=made.nodes,
            added=made.added,
            removed=made.removed,
            trials_moved=made.trials_moved,
            files=len(files),
            bytes=sum(file.size for file in files),
            usd_per_hour=made.usd_per_hour,
            notes=[*made.notes, *links, *unshipped_notice(self.context.config, entries)],
            obstacle=made.obstacle,
            region=made.spec.region,
            offers=made.offers,
        )

    def launch(
        self, workers: int | None, on_change: OnReadiness, wait_for_checks: bool, backup: str
    ) -> list[Readiness]:
        """A plan that was just shown is not looked up again."""
        if not self._planned or self._planned[0] != workers or self._planned[1] < time.monotonic():
            self.plan_launch(workers, after_shutdown=False)
        assert self._planned
        made, self._planned = self._planned[2], None
        return launch_steps.launch(self.context, made, on_change, wait_for_checks, backup)

    def prepare_for_work(self, code: Code) -> Deployment:
        self.context.check_unmoved()
        deployment = self.context.hosting.deployment_for_work(code)
        self.context.hosting.deploy(deployment, keeps_agents=True)
        return deployment

    def unapplied_changes(self) -> str:
        spec, config = self.context.survey().spec, self.context.config
        differs = {
            "`limits`": spec.limits != config.limits,
            "`master`": spec.master.machines != config.master.machines,
            "`workers`": spec.workers.machines != config.workers.machines,
        }
        keys = " and ".join(key for key, has_changed in differs.items() if has_changed)
        return keys and f"The changes to {keys} are not in force. To apply them: fab launch"

    def nodes(self) -> list[Node]:
        return self.context.nodes()

    def select(self, hosts: Hosts, is_use: bool = True) -> list[Node]:
        nodes = self._running_nodes(words := words_of(hosts), is_use)
        released = self.scaling_status().released
        return select_present(words, nodes, released, lambda: self.context.statuses(nodes))

    def select_with_absent(self, hosts: Hosts) -> tuple[list[Node], list[str]]:
        nodes = self._running_nodes(words := words_of(hosts), is_use=True)
        survey = self.context.last_survey
        absent = [name_of(worker.rank) for worker in survey.workers] if survey else []
        absent += self.scaling_status().released
        return select_with_absent(words, nodes, absent, lambda: self.context.statuses(nodes))

    def _running_nodes(self, words: tuple[str, ...], is_use: bool) -> list[Node]:
        if nodes := self.context.nodes(is_use, words if is_use else ()):
            return nodes
        raise self.context.hosting.why_not_running()

    def scaling_status(self) -> ScalingStatus:
        return self.context.last_survey.scaling if self.context.last_survey else ScalingStatus()

    def check_names(self, hosts: Hosts) -> None:
        """Ids and addresses are known only to the cloud, so they pass here."""
        words = names_in(hosts if isinstance(hosts, str) else ",".join(hosts))
        unknowable = rf"{self.cloud_type.terms.instance_id}|[0-9.]+|worker-[1-9][0-9]*"
        words = ["all" if re.fullmatch(unknowable, word) else word for word in words]
        nodes = [
            Node(name=name_of(n), role=role_of(n), rank=n, address="", target=Target(""))
            for n in range(max(1, self.context.config.worker_count) + 1)
        ]
        select(words, nodes, None)

    def planned_slots(self) -> dict[str, int | None]:
        """`launch --workers` outranks the file."""
        account, config = self.context.account, self.context.config
        spec = account.cache.spec if account.is_launched and account.cache else None
        count = spec.count if spec else config.worker_count
        return {name_of(rank): config.slots_for(rank) for rank in range(count + 1)}

    def missing_nodes(self) -> dict[str, str]:
        try:
            survey = self.context.survey()
        except NotLaunchedError:
            return {}
        missing = {
            name_of(worker.rank): stage_of(worker)
            for worker in survey.workers
            if not worker.secured
        }
        if survey.succession:
            compute = self.cloud_type.terms.compute
            missing["master"] = f"{compute} is taking it back, and {survey.succession}"
        if survey.closing or survey.problem:
            missing["master"] = survey.closing_text if survey.closing else survey.problem
        return missing

    @contextlib.contextmanager
    def file_servers(self) -> Iterator[list[Node]]:
        nodes = self.context.visited or self.context.nodes(is_use=True)
        if not nodes:
            raise NoMasterError(
                "The trials' files are on the shared storage, and no node runs. "
                "To start the master alone for a moment, add: --collect"
            )
        yield nodes

    @classmethod
    def list_clusters(
        cls,
        known: Mapping[StateFolder, Deployment],
        config: ClusterConfig,
        region: str | None,
        all_regions: bool,
    ) -> ClusterList:
        return list_clusters(cls.cloud_type, known, config, region, all_regions)

    def cost(self) -> Cost:
        return cost.cost(self.context)

    def last_bill(self) -> Cost:
        cache = self.context.account.cache
        bill = cache.bill if cache else None
        spent = None if not bill or bill.incomplete else round(bill.usd, 6)
        return Cost(spent, budget_usd=bill.limits.budget_usd if bill else None)

    def check_account(self) -> list[Check]:
        return doctor.examine(self.context.account, self.context.config, self.context.pool)

    def expected_gpus(self, node: Node) -> int | None:
        spec = self.context.account.cache.spec if self.context.account.cache else None
        counts = {k.name: k.gpus for k in spec.master.types + spec.workers.types} if spec else {}
        return counts.get(node.instance.type) if node.instance else None

    def shut_down(self, delete_storage: bool, forget: list[str], output: Path) -> ShutdownReport:
        def there(region: str | None, deletes: bool) -> ShutdownReport:
            return shutdown_steps.shut_down(self.context, deletes, forget, output, region)

        if self.context.account.options.regions:
            return RegionalShutdown(self.context, delete_storage, there).run()
        return there(None, delete_storage)

    def attach(self, cluster_id: str | None) -> Attached:
        moved = None if cluster_id else take_from_folder(self.context)
        if moved and not self.context.is_launched:  # the cloud may have nothing of it any more
            return moved
        attached = attach.attach(self.context, cluster_id)
        return replace(attached, notes=moved.notes) if moved else attached

    def collecting(
        self, output: Path, on_change: OnReadiness
    ) -> contextlib.AbstractContextManager[list[str]]:
        return collect.collecting(self.context, output, on_change)
