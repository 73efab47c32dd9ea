"""What the operations on a cloud cluster share: its account, and the way to its master."""

from __future__ import annotations

import contextlib

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.model.node import Node
from clustertool.providers.cloud.account import Account
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master_locator import CloudHosting, CloudLocator
from clustertool.providers.context import Context, OpenBucket, open_pool
from clustertool.ssh.logins import Keyring
from clustertool.store.cluster_state import StateFolder
from clustertool.store.records import Store
from clustertool.supervisor.client import NotLaunchedError
from clustertool.supervisor.hosting.on_node import HostedOnNode
from clustertool.supervisor.hosting.protocol import (
    HandoverError,
)


class CloudContext(Context):
    hosting: HostedOnNode

    def __init__(
        self,
        cloud_type: type[Cloud],
        config: ClusterConfig,
        state: StateFolder,
        keyring: Keyring,
        open_bucket: OpenBucket,
    ) -> None:
        pool = open_pool(config, keyring)
        self.account = Account(cloud_type, config, state)
        self.master = CloudLocator(self.account, state)
        super().__init__(CloudHosting(config, state, pool, self.master, open_bucket), pool)
        self.open_bucket = open_bucket
        self.visited: list[Node] = []  # a master that is up only to give us its files
        self.last_survey: q.Survey | None = None

    def store(self) -> contextlib.AbstractContextManager[Store]:
        return self.master.final.over_replica()

    def use_master(self, machine: CloudInstance | None) -> None:
        """Forget all that was learned. With None, the master is looked for again."""
        self.hosting.client.reset()
        self.master.use(machine)

    def survey(self, is_use: bool = False, hosts: tuple[str, ...] = ()) -> q.Survey:
        self.last_survey = survey = self.hosting.client.ask(q.GetSurvey(is_use, hosts))
        self.account.update_cache(spec=survey.spec, is_current=False)  # trials may run from now on
        return survey

    def nodes(self, is_use: bool = False, hosts: tuple[str, ...] = ()) -> list[Node]:
        self.check_provider()
        self.last_survey = None
        if not self.account.is_launched:
            return []
        try:
            workers = [one.machine for one in self.survey(is_use, hosts).workers if one.secured]
            machines = [self.master.machine(), *filter(None, workers)]
        except NotLaunchedError as error:
            listed = self.account.cloud.list_instances(self.account.identity)
            listed.sort(key=lambda machine: -machine.launched)  # a replacement may still boot
            running = {m.rank: m for m in listed if m.state == "running"}
            if isinstance(error, HandoverError):
                running.pop(0, None)
            machines = [running[rank] for rank in sorted(running)]
        return [self.master.node(machine) for machine in machines]

    def check_unmoved(self) -> None:
        known, cache = self.state.read(), self.account.cache
        if not (known and known.launched and cache):
            return
        was, now = known.config, self.config
        groups = set(was.cloud.security_groups if was.cloud else ())
        moved = {
            f"{now.provider}.region": cache.region
            not in (self.account.options.named_regions or [cache.region]),
            # The master would stay in the old ones, and could not reach new workers.
            f"{now.provider}.security_groups": groups != set(self.account.options.security_groups),
            "shared": (was.shared, was.file_system, was.nfs)
            != (now.shared, now.file_system, now.nfs),
        }
        for key in (key for key, has_moved in moved.items() if has_moved):
            raise InputError(
                f"{now.file}: `{key}` has changed since `{now.name}` was launched. "
                "Change it back, or run fab shutdown first."
            )
