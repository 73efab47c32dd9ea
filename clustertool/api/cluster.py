"""The library's front door. It does all that the commands do, and prints nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from clustertool.api import known_clusters, news, node_commands, shutdown, submit, sync
from clustertool.api.kill_python import kill_python
from clustertool.api.lookup import choose_sweep
from clustertool.api.setup_nfs import setup_nfs
from clustertool.api.status import cluster_status
from clustertool.api.submit import Preview
from clustertool.api.sweep import Sweep
from clustertool.config.cluster_file import (
    ClusterConfig,
    cluster_file_above,
    cluster_to_attach,
    find_cluster,
    named_cluster_file,
)
from clustertool.config.sweep_file import Flags, SweepSource
from clustertool.errors import InputError, NodeError
from clustertool.model.check import Check
from clustertool.model.cost import Cost
from clustertool.model.host_ranges import names_in
from clustertool.model.node import NodeStatus
from clustertool.model.node_results import CommandResult, Mount, NodeResult, Shipped, StoppedProcess
from clustertool.model.outcomes import Attached, ClusterList, LaunchPlan, ShutdownReport, Stale
from clustertool.model.readiness import Readiness
from clustertool.model.scaling import ScalingStatus
from clustertool.model.sweep_names import versions_of
from clustertool.model.text import plain
from clustertool.nodes.group import OnOutput
from clustertool.nodes.selection import Hosts
from clustertool.providers import provider_for
from clustertool.providers.base import OnReadiness, Provider
from clustertool.providers.context import Context
from clustertool.results.news import News
from clustertool.results.status import ClusterStatus
from clustertool.ssh.logins import Ask, Keyring
from clustertool.store.cluster_state import RESULTS_FOLDER
from clustertool.store.ownership import check_owner
from clustertool.util import deadline

if TYPE_CHECKING:
    from clustertool.api.monitor import ClusterMonitor

PathLike = str | os.PathLike[str]


class Cluster:
    def __init__(self, config: ClusterConfig, ask: Ask | None = None) -> None:
        self.name = config.name
        self.provider = config.provider
        self.notices: list[str] = []  # if it may not be the cluster that was meant
        self.capabilities = config.capabilities
        self.region = config.region  # as the file says; None if it lists several
        self.regions = config.regions
        self._unchecked = provider_for(config, Keyring(ask))

    @property
    def _provider(self) -> Provider:
        """Every operation comes through here, so none reaches another project's cluster."""
        context = self._unchecked.context
        if not self.capabilities.tags_resources:  # else the tags know its id
            context.state.check_not_lost()
        check_owner(context.state.read(), context.config)
        return self._unchecked

    @property
    def _context(self) -> Context:
        return self._provider.context

    @classmethod
    def load(
        cls, file: PathLike | None = None, *, ask: Ask | None = None, or_as_launched: bool = False
    ) -> Cluster:
        """`ask`, such as `getpass.getpass`, is called for passphrases and passwords.

        With `or_as_launched`, a file that is invalid, missing or hung gives the cluster that it
        launched, if that still runs.
        """
        config, notice = (
            known_clusters.find_or_as_launched(file) if or_as_launched else (find_cluster(file), "")
        )
        if not config.file and (above := cluster_file_above(file)):
            # Fabric finds a fabfile up there, so `fab shutdown` seems to have reached its cluster.
            notice = (
                f"This folder has its own local cluster. For {plain(above)}, run this beside it."
            )
        cluster = cls(config, ask)
        cluster.notices += filter(None, [notice])
        return cluster

    @classmethod
    def named(cls, name: str, region: str | None = None, file: PathLike | None = None) -> Cluster:
        """One in a cloud, to `attach` to. `file` is where its cluster file is going to be."""
        return cls(cluster_to_attach(name, region, named_cluster_file(file)))

    def __repr__(self) -> str:
        return f"<Cluster {self.name} on {self.provider}>"

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close this process's connections. The cluster and its sweeps go on."""
        self._unchecked.context.pool.close()

    @property
    def is_launched(self) -> bool:
        return self._context.is_launched

    @property
    def has_nodes(self) -> bool:
        return bool(self._provider.nodes())

    def require(self, command: str) -> None:
        """Refuse a command that has no meaning on this provider, and say what to do instead."""
        self._unchecked.require(command)

    def plan_launch(
        self, workers: int | None = None, *, after_shutdown: bool = False
    ) -> LaunchPlan:
        """`after_shutdown` leaves out what is rented and spent now."""
        return self._provider.plan_launch(workers, after_shutdown)

    def launch(
        self,
        workers: int | None = None,
        *,
        on_change: OnReadiness | None = None,
        wait_for_checks: bool = True,
        backup: str = "",
    ) -> list[Readiness]:
        """Make the cluster match its file. A node that fails is reported, and the rest work.

        On `aws`, `backup` is "discard" or "trust", for a backup that a new master has refused.
        """
        provider = self._provider
        has_backup = self.capabilities.rents_nodes
        if backup not in (("", "discard", "trust") if has_backup else ("",)):
            raise InputError(
                f"--backup {backup}: it takes `discard` or `trust`, and only on `aws`."
            )
        return provider.launch(workers, on_change or (lambda _: None), wait_for_checks, backup)

    def plan_shutdown(self, *, delete_storage: bool = False) -> int | None:
        """How many unfinished trials `shutdown` would stop. None if the state does not tell."""
        return shutdown.count_unfinished(self._unchecked, delete_storage)

    def unrecorded_instances(self) -> int:
        """How many run although this machine has no record of a launch. 0 if that is unknown."""

        def count() -> int:
            instances = [] if self.is_launched else self.cost().instances
            return sum(one.state == "running" for one in instances)

        with contextlib.suppress(Exception):  # nothing may keep the shutdown back
            return deadline.within(shutdown.PLAN_S, "The cloud", count, deadline.FILE_S)
        return 0

    def shutdown(
        self, *, delete_storage: bool = False, forget: str = "", output: PathLike = RESULTS_FOLDER
    ) -> ShutdownReport:
        """`forget` names nodes that are gone for good, and so cannot be checked."""
        return shutdown.shut_down(self._unchecked, delete_storage, names_in(forget), Path(output))

    def doctor(self, sweep: SweepSource | None = None, notify: bool = False) -> list[Check]:
        """What would go wrong with `sweep`, by default ./grid-search.yaml. It starts nothing.

        With `notify`, each address under `notify` in the cluster file gets a test message.
        """
        from clustertool.api.doctor import run_checks
        from clustertool.api.notify import check_notify

        return run_checks(self._provider, sweep) + check_notify(self._provider.context, notify)

    def cost(self) -> Cost:
        return self._provider.cost()

    def list_clusters(self, region: str | None = None, all_regions: bool = False) -> ClusterList:
        """This one and the others: all that this machine knows, and all that AWS's tags show."""
        from clustertool.api.list_clusters import list_clusters

        return list_clusters(self._unchecked.context.config, region, all_regions)

    def attach(self, cluster_id: str | None = None) -> Attached:
        """Join or take over a cluster that was launched elsewhere, or rebuild its state."""
        return self._unchecked.attach(cluster_id)

    def stale(self) -> Stale | None:
        """Why the replica here may lack the last trials. None if it is current."""
        return self._context.hosting.staleness()

    def collecting(
        self, output: PathLike = RESULTS_FOLDER, *, on_change: OnReadiness | None = None
    ) -> contextlib.AbstractContextManager[list[str]]:
        """While open, results are current and files can be fetched, even after a shutdown.

        On `aws` it starts the master alone if none runs, which bills until the block ends. It
        yields what could not be saved.
        """
        return self._provider.collecting(Path(output), on_change or (lambda _: None))

    def setup_nfs(self, hosts: Hosts = "all") -> list[NodeResult[Mount]]:
        """Mount the shared storage where it is missing, and check that the nodes share it."""
        self.require("setup-nfs")
        return setup_nfs(self._provider, hosts)

    def nodes(self, hosts: Hosts = "all") -> list[NodeStatus]:
        """Each node as idle, busy or unreachable, from a look at its processes."""
        provider = self._provider
        nodes = provider.nodes() if hosts == "all" else provider.select(hosts, is_use=False)
        return self._context.statuses(nodes)

    def missing_nodes(self) -> dict[str, str]:
        """On `aws`: the nodes that are wanted but cannot be used yet, and why."""
        return self._provider.missing_nodes()

    def scaling(self, *, refresh: bool = True) -> ScalingStatus:
        """On `aws`: the workers that were given back, and why the other idle ones are kept.

        Without `refresh`, as the last operation on nodes found them.
        """
        if refresh:
            self._provider.nodes()
        return self._provider.scaling_status()

    def status(self, sweep: Sweep | None = None, *, again: bool = False) -> ClusterStatus:
        """The news, the nodes, the bill, and that sweep or else the unfinished ones and the latest.

        News stays news until `mark_seen`. With `again`, it includes the last that was marked.
        """
        return cluster_status(self._provider, sweep.name if sweep else None, again)

    def mark_seen(self, shown: News | Sweep) -> bool:
        """That news, or a sweep's so far, is news no more. False if this cannot be recorded."""
        if isinstance(shown, Sweep):
            return news.mark_followed(self._context, shown.name)
        return news.mark_seen(self._context, shown)

    def monitor(self) -> ClusterMonitor:
        """Keeps the nodes, the bill and the sweeps' forecasts fresh, until it is closed."""
        from clustertool.api.monitor import ClusterMonitor

        return ClusterMonitor(self._provider)

    def node_names(self, hosts: Hosts = "all", *, with_absent: bool = False) -> list[str]:
        """`with_absent` adds the workers that are given back, or on their way."""
        if with_absent:
            nodes, absent = self._provider.select_with_absent(hosts)
            return [node.name for node in nodes] + absent
        return [node.name for node in self._provider.select(hosts)]

    def run(
        self,
        command: str,
        hosts: Hosts = "all",
        *,
        timeout_s: float | None = None,
        on_output: OnOutput | None = None,
        on_result: Callable[[CommandResult], None] | None = None,
    ) -> list[CommandResult]:
        """Run it in bash, in each node's home folder."""
        return node_commands.run(self._provider, command, hosts, timeout_s, on_output, on_result)

    def kill_python(
        self,
        hosts: Hosts,
        *,
        trials_only: bool = False,
        all: bool = False,
        dry_run: bool = False,
        grace_s: float = 10,
    ) -> list[NodeResult[list[StoppedProcess]]]:
        """Stop the login user's Python, and our trials, on these nodes and no others.

        Notebooks, editors' servers, prompts and monitors are listed as spared, unless `all`.
        """
        self.require("kill-python")
        if all and trials_only:
            raise InputError("--all and --trials-only are both given. Keep one of them.")
        nodes, absent = self._provider.select_with_absent(hosts)
        return kill_python(
            self._context, nodes, absent, trials_only, dry_run, grace_s, spares=not all
        )

    def sync(self, hosts: Hosts = "all") -> list[NodeResult[Shipped]]:
        """Bring each node's copy of the workdir up to date. Sweeps keep their snapshots."""
        return sync.sync(self._provider, hosts)

    def put(
        self, local: PathLike, remote: str = "~/", hosts: Hosts = "all"
    ) -> list[NodeResult[str]]:
        return node_commands.put(self._provider, local, remote, hosts)

    def get(
        self, remote: str, local: PathLike = RESULTS_FOLDER, hosts: Hosts = "all"
    ) -> list[NodeResult[list[Path]]]:
        """Copy a file or a folder from each node into `local/NODE/`."""
        return node_commands.get(self._provider, remote, Path(local).expanduser(), hosts)

    def forward(
        self,
        port: int,
        host: str = "master",
        *,
        local_port: int = 0,
        on_error: Callable[[NodeError], None] | None = None,
    ) -> contextlib.AbstractContextManager[int]:
        """While open, the yielded port on 127.0.0.1 leads to `port` on the node."""
        return node_commands.forward_port(self._provider, host, port, local_port, on_error)

    def ssh_command(self, host: str = "master") -> list[str]:
        """The arguments that make the system's `ssh` log in to the node."""
        return node_commands.ssh_command(self._provider, host)

    def write_host_files(
        self, output: PathLike = RESULTS_FOLDER
    ) -> tuple[list[Path], dict[str, str]]:
        """Returns the files, and why each node that is not in them is not."""
        self.require("get-hosts")
        return node_commands.write_host_files(self._provider, Path(output).expanduser())

    def preview(
        self,
        sweep: SweepSource | None = None,
        *,
        overrides: str = "",
        name: str | None = None,
        hosts: Hosts | None = None,
        best_of: str | None = None,
        per: str | None = None,
        trials: int | None = None,
        command: str | None = None,
        method: str | None = None,
        metric: str | None = None,
        goal: str | None = None,
        nodes: int | None = None,
        launcher: str | None = None,
    ) -> Preview:
        """The trials that `submit` would queue. No node is contacted."""
        search = None if best_of is None else self.sweep(best_of)
        flags = Flags(command, metric, goal, method, trials, nodes, launcher)
        config = submit.load(sweep, overrides, name, search, per, flags)
        return submit.preview(self._provider, config, hosts)

    def submit(
        self,
        sweep: SweepSource | None = None,
        *,
        overrides: str = "",
        name: str | None = None,
        hosts: Hosts | None = None,
        best_of: str | None = None,
        per: str | None = None,
        trials: int | None = None,
        command: str | None = None,
        method: str | None = None,
        metric: str | None = None,
        goal: str | None = None,
        nodes: int | None = None,
        launcher: str | None = None,
        replace: bool = False,
    ) -> Sweep:
        """Queue a sweep file, or a dict with the same keys. Submitting it again reattaches.

        The arguments from `trials` (`run_cap`) to `launcher` outrank the file's keys.
        """
        search = None if best_of is None else self.sweep(best_of)
        flags = Flags(command, metric, goal, method, trials, nodes, launcher)
        config = submit.load(sweep, overrides, name, search, per, flags)
        return submit.submit(self._provider, config, sweep, hosts, replace)

    def sweeps(self) -> list[Sweep]:
        """The latest last."""
        self._context.hosting.refresh()
        with self._context.store() as store:
            return [Sweep(self._provider, record.name) for record in store.sweeps()]

    def sweep(self, name: str | None = None) -> Sweep:
        """By default, the latest. `b` is the newest version of `b`, and `b@1` the first."""
        provider = self._provider
        provider.context.hosting.refresh()
        chosen, notices = choose_sweep(provider.context, name)
        sweep = Sweep(provider, chosen)
        sweep.notices += notices
        return sweep

    def other_versions(self, sweep: Sweep) -> list[Sweep]:
        """The sweeps that were submitted under the same name, with other code or data."""
        self._context.hosting.refresh()
        with self._context.store() as store:
            known = store.sweeps()
        family = next(one.family for one in known if one.name == sweep.name)
        names = (one.name for one in versions_of(family, known))
        return [Sweep(self._provider, name) for name in names if name != sweep.name]

    def unfinished(self) -> dict[str, int]:
        """How many trials are queued or running, for each sweep that has any."""
        self._context.hosting.refresh()
        with self._context.store() as store:
            return store.unfinished()
