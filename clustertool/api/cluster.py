"""The library's front door. It does all that the commands do, and prints nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from clustertool.api import kill_python, known_clusters, submit, sync
from clustertool.api.submit import Preview
from clustertool.api.sweep import Sweep
from clustertool.config.cluster_file import (
    ClusterConfig,
    cluster_file_above,
    cluster_to_attach,
    find_cluster,
    named_cluster_file,
)
from clustertool.config.command import read_node_command
from clustertool.config.sweep_file import Flags, SweepSource
from clustertool.errors import ClusterToolError, InputError, NodeError, suggest
from clustertool.model.cost import Cost
from clustertool.model.host_ranges import names_in
from clustertool.model.node import Inspection, Node, NodeStatus
from clustertool.model.node_results import CommandResult, Mount, NodeResult, Shipped, StoppedProcess
from clustertool.model.outcomes import LaunchPlan, ShutdownReport, Stale
from clustertool.model.readiness import Readiness
from clustertool.model.sweep_names import address_of, find_sweep, versions_of
from clustertool.model.text import plain
from clustertool.nodes.group import OnOutput
from clustertool.nodes.hostfiles import host_files
from clustertool.nodes.provision import Provisioner
from clustertool.nodes.selection import Hosts
from clustertool.nodes.ship.key_check import check_folder
from clustertool.providers import mount, open_bucket
from clustertool.providers.context import Control
from clustertool.providers.hosts import launch
from clustertool.providers.hosts.launch import OnReadiness
from clustertool.providers.hosts.shutdown import steps as shutdown
from clustertool.providers.slurm import refuse_on_slurm
from clustertool.results.status import ClusterStatus, SweepStatus
from clustertool.ssh import transfer
from clustertool.ssh.forward import forward
from clustertool.ssh.logins import Ask, Keyring
from clustertool.store.cluster_state import RESULTS_FOLDER
from clustertool.store.ownership import check_may_shut_down, check_owner
from clustertool.store.result_folders import node_folder
from clustertool.util import deadline
from clustertool.util.fanout import fan_out

if TYPE_CHECKING:
    from clustertool.api.monitor import ClusterMonitor
    from clustertool.model.check import Check
    from clustertool.model.outcomes import Attached, ClusterList
    from clustertool.providers.cloud.provider import Operations

PathLike = str | os.PathLike[str]


class Cluster:
    def __init__(self, config: ClusterConfig, ask: Ask | None = None) -> None:
        self.name = config.name
        self.provider = config.provider
        self.notices: list[str] = []  # if it may not be the cluster that was meant
        self.capabilities = config.capabilities
        self.region = config.cloud.region if config.cloud else None  # as the file says
        self._unchecked = _control_for(config, Keyring(ask))
        self._operations = _on_aws(self._unchecked)

    @property
    def _control(self) -> Control:
        """Every operation comes through here, so none reaches another project's cluster."""
        control = self._unchecked
        if not control.config.cloud:  # where AWS knows the id
            control.state.check_not_lost()
        check_owner(control.state.read(), control.config)
        return control

    @property
    def _aws(self) -> Operations | None:
        return self._operations if self._control.config.cloud else None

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
        self._unchecked.pool.close()

    @property
    def is_launched(self) -> bool:
        return self._control.is_launched

    @property
    def has_nodes(self) -> bool:
        return bool(self._control.nodes())

    def require(self, command: str) -> None:
        """Refuse a command that has no meaning on this provider, and say what to do instead."""
        refuse_on_slurm(self.provider, command)

    def plan_launch(
        self, workers: int | None = None, *, after_shutdown: bool = False
    ) -> LaunchPlan:
        """`after_shutdown` leaves out what is rented and spent now."""
        if self._aws:
            return self._aws.plan_launch(workers, after_shutdown)
        return launch.plan_launch(self._control, workers)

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
        if backup not in (("", "discard", "trust") if self._aws else ("",)):
            raise InputError(
                f"--backup {backup}: it takes `discard` or `trust`, and only on `aws`."
            )
        report = on_change or (lambda _: None)
        if self._aws:
            return self._aws.launch(workers, report, wait_for_checks, backup)
        return launch.launch(self._control, workers, report)

    def plan_shutdown(self, *, delete_storage: bool = False) -> int | None:
        """How many unfinished trials `shutdown` would stop. None if the state does not tell."""
        control = self._to_shut_down(delete_storage)

        def count() -> int:
            if not control.config.cloud and not control.state.read():
                raise control.not_launched()  # unless the state was lost
            control.hosting.refresh()
            with control.store() as store:
                return sum(store.unfinished().values())

        with contextlib.suppress(Exception):  # nothing may keep the shutdown back
            return deadline.within(shutdown.SUPERVISOR_S, "The store", count, deadline.FILE_S)
        return None

    def unrecorded_instances(self) -> int:
        """How many run although this machine has no record of a launch. 0 if that is unknown."""

        def count() -> int:
            instances = [] if self.is_launched else self.cost().instances
            return sum(one.state == "running" for one in instances)

        with contextlib.suppress(Exception):  # nothing may keep the shutdown back
            return deadline.within(shutdown.SUPERVISOR_S, "The cloud", count, deadline.FILE_S)
        return 0

    def shutdown(
        self, *, delete_storage: bool = False, forget: str = "", output: PathLike = RESULTS_FOLDER
    ) -> ShutdownReport:
        """`forget` names nodes that are gone for good, and so cannot be checked."""
        control = self._to_shut_down(delete_storage)
        if aws := _on_aws(control):
            return aws.shut_down(delete_storage, names_in(forget), Path(output))
        return shutdown.shut_down(control, delete_storage, names_in(forget), Path(output))

    def doctor(self, sweep: SweepSource | None = None) -> list[Check]:
        """What would go wrong with `sweep`, by default ./grid-search.yaml. It starts nothing."""
        from clustertool.api.doctor import find_troubles

        return find_troubles(self._control, sweep, self._aws.examine if self._aws else list)

    def cost(self) -> Cost:
        return self._aws.cost() if self._aws else Cost()

    def list_clusters(self, region: str | None = None, all_regions: bool = False) -> ClusterList:
        """This one and the others: all that this machine knows, and all that AWS's tags show."""
        from clustertool.api.list_clusters import list_clusters

        return list_clusters(self._unchecked.config, region, all_regions)

    def attach(self, cluster_id: str | None = None) -> Attached:
        """Take over a cluster that another folder or machine launched, or rebuild its state."""
        from clustertool.providers.hosts import attach

        control = self._unchecked
        if not self._operations:
            return attach.attach(control, cluster_id)
        moved = None if cluster_id else attach.take_from_folder(control)
        if moved and not control.is_launched:  # AWS may have nothing of it any more
            return moved
        attached = self._operations.attach(cluster_id)
        return msgspec.structs.replace(attached, notes=moved.notes) if moved else attached

    def stale(self) -> Stale | None:
        """On `aws`, why the results here may lack the last trials. None if they are current."""
        return self._control.hosting.staleness()

    def collecting(
        self, output: PathLike = RESULTS_FOLDER, *, on_change: OnReadiness | None = None
    ) -> contextlib.AbstractContextManager[list[str]]:
        """While open, results are current and files can be fetched, even after a shutdown.

        On `aws` it starts the master alone if none runs, which bills until the block ends. It
        yields what could not be saved.
        """
        if not self._aws:
            return contextlib.nullcontext([])
        return self._aws.collecting(Path(output), on_change or (lambda _: None))

    def setup_nfs(self, hosts: Hosts = "all") -> list[NodeResult[Mount]]:
        """Mount the shared storage where it is missing, and check that the nodes share it."""
        refuse_on_slurm(self.provider, "setup-nfs")
        return mount.setup_nfs(self._control, hosts)

    def nodes(self, hosts: Hosts = "all") -> list[NodeStatus]:
        """Each node as idle, busy or unreachable, from a look at its processes."""
        control = self._control
        return control.statuses(control.nodes() if hosts == "all" else control.select(hosts))

    def missing_nodes(self) -> dict[str, str]:
        """On `aws`: the nodes that are wanted but cannot be used yet, and why."""
        return self._aws.missing_nodes() if self._aws else {}

    def status(self, sweep: Sweep | None = None) -> ClusterStatus:
        """The nodes, the bill, and that sweep or else the unfinished ones and the latest."""
        stale = self.stale()

        def sweep_statuses() -> list[SweepStatus]:
            sweeps, unfinished = ([sweep], {}) if sweep else (self.sweeps(), self.unfinished())
            shown = (one for one in sweeps if one.name in unfinished or one is sweeps[-1])
            return [one.status(history=True) for one in shown]

        def bill() -> tuple[Cost | None, str]:
            try:
                is_billed = self.capabilities.rents_nodes and self.is_launched
                return self.cost() if is_billed else None, ""
            except ClusterToolError as error:  # credentials expire, while SSH still works
                return None, str(error)

        # Side by side, since an inspection is mostly a wait for the nodes to take their sample.
        parts: list[Callable[[], object]] = [self.nodes, sweep_statuses, bill]
        answers: list[Any] = fan_out(lambda part: part(), parts, len(parts))
        for error in (answer for answer in answers if isinstance(answer, Exception)):
            raise error
        nodes, sweeps, (cost, cost_error) = answers
        if any("needs login" in cause for status in sweeps for cause in status.waiting_for):
            sweeps = sweep_statuses()  # hands the supervisor a key that was unlocked meanwhile
        return ClusterStatus(
            name=self.name,
            provider=self.provider,
            launched=self.is_launched,
            nodes=nodes,
            missing=self.missing_nodes(),
            sweeps=sweeps,
            cost=cost,
            cost_error=cost_error,
            stale=stale,
        )

    def monitor(self) -> ClusterMonitor:
        """Keeps the nodes, the bill and the sweeps' forecasts fresh, until it is closed."""
        from clustertool.api.monitor import ClusterMonitor

        return ClusterMonitor(self._control)

    def node_names(self, hosts: Hosts = "all") -> list[str]:
        return [node.name for node in self._control.select(hosts)]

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
        control, parsed = self._control, read_node_command(command)
        nodes = control.select(hosts)
        environment = self._provisioner().environment
        return control.node_group().run(nodes, parsed, environment, timeout_s, on_output, on_result)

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
        refuse_on_slurm(self.provider, "kill-python")
        if all and trials_only:
            raise InputError("--all and --trials-only are both given. Keep one of them.")
        nodes = self._control.select(hosts)
        if dry_run:
            return self._control.node_group().kill_python(
                nodes, trials_only, True, grace_s, not all
            )
        return kill_python.kill_python(self._control, nodes, trials_only, grace_s, not all)

    def sync(self, hosts: Hosts = "all") -> list[NodeResult[Shipped]]:
        """Bring each node's copy of the workdir up to date. Sweeps keep their snapshots."""
        return sync.sync(self._control, hosts)

    def put(
        self, local: PathLike, remote: str = "~/", hosts: Hosts = "all"
    ) -> list[NodeResult[str]]:
        source = Path(os.path.abspath(os.path.expanduser(local)))
        if not local or not source.exists():
            raise InputError(f"`{local}` does not exist on this machine.")
        check_folder(self._control.config, source)
        nodes, group = self._control.select(hosts), self._control.node_group()
        return group.each(nodes, lambda node: transfer.put(group.link(node), source, remote))

    def get(
        self, remote: str, local: PathLike = RESULTS_FOLDER, hosts: Hosts = "all"
    ) -> list[NodeResult[list[Path]]]:
        """Copy a file or a folder from each node into `local/NODE/`."""
        nodes, group = self._control.select(hosts), self._control.node_group()
        root, label = Path(local).expanduser(), self._control.deployment().label

        def copy(node: Node) -> list[Path]:
            link = group.link(node)
            return transfer.get(link, remote, node_folder(root, node.name, label, remote))

        return group.each(nodes, copy)

    def forward(
        self,
        port: int,
        host: str = "master",
        *,
        local_port: int = 0,
        on_error: Callable[[NodeError], None] | None = None,
    ) -> contextlib.AbstractContextManager[int]:
        """While open, the yielded port on 127.0.0.1 leads to `port` on the node."""
        node, group = self._one(host), self._control.node_group()
        try:
            group.link(node)
        except NodeError as error:
            raise ClusterToolError(f"{node.name}: {error}") from None
        report = on_error or (lambda _: None)
        return forward(lambda: group.link(node).tunnel("localhost", port), local_port, report)

    def ssh_command(self, host: str = "master") -> list[str]:
        """The arguments that make the system's `ssh` log in to the node."""
        target = self._one(host).target
        return ["ssh", *target.arguments(), "--", target.host]

    def write_host_files(
        self, output: PathLike = RESULTS_FOLDER
    ) -> tuple[list[Path], dict[str, str]]:
        """Returns the files, and why each node that is not in them is not."""
        refuse_on_slurm(self.provider, "get-hosts")
        nodes = self._control.select("all")
        seen = self._control.node_group().inspect(nodes, addresses=True)
        files = host_files([(node, look) for node, look in seen if isinstance(look, Inspection)])
        folder = Path(output).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text)
        missing = {node.name: str(look) for node, look in seen if isinstance(look, Exception)}
        return [folder / name for name in files], missing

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
        return submit.preview(self._control, config, hosts)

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
        return submit.submit(self._control, config, sweep, hosts, replace)

    def sweeps(self) -> list[Sweep]:
        """The latest last."""
        self._control.hosting.refresh()
        with self._control.store() as store:
            return [Sweep(self._control, record.name) for record in store.sweeps()]

    def sweep(self, name: str | None = None) -> Sweep:
        """By default, the latest. `b` is the newest version of `b`, and `b@1` the first."""
        self._control.hosting.refresh()
        with self._control.store() as store:
            known = store.sweeps()
        if not known:
            is_unknown = self._aws and not self.is_launched
            hint = "\nIf it was launched from another machine: fab attach" if is_unknown else ""
            raise InputError(
                f"`{self.name}` has no sweep yet. Start one: fab run-grid-search{hint}"
            )
        if name is None:
            return Sweep(self._control, known[-1].name)
        versions = [address_of(one.name, known) for one in versions_of(name.split("@")[0], known)]
        if not (found := find_sweep(name, known)):
            hint = suggest(name, [one.name for one in known])
            hint = f"It has {', '.join(versions)}." if versions else hint
            raise InputError(f"`{self.name}` has no sweep `{name}`. {hint}")
        sweep = Sweep(self._control, found.name)
        if found.family == name and versions[1:]:
            chosen = address_of(found.name, known)
            others = ", ".join(version for version in versions if version != chosen)
            sweep.notices.append(f"{name} is {chosen}, its newest version. Before it: {others}.")
        return sweep

    def other_versions(self, sweep: Sweep) -> list[Sweep]:
        """The sweeps that were submitted under the same name, with other code or data."""
        self._control.hosting.refresh()
        with self._control.store() as store:
            known = store.sweeps()
        family = next(one.family for one in known if one.name == sweep.name)
        names = (one.name for one in versions_of(family, known))
        return [Sweep(self._control, name) for name in names if name != sweep.name]

    def unfinished(self) -> dict[str, int]:
        """How many trials are queued or running, for each sweep that has any."""
        self._control.hosting.refresh()
        with self._control.store() as store:
            return store.unfinished()

    def _to_shut_down(self, delete_storage: bool) -> Control:
        """With a state that cannot be read, the nodes say whose the cluster is."""
        control, known = self._unchecked, None
        with contextlib.suppress(ClusterToolError, OSError):
            known = deadline.from_disk(control.state.path, control.state.read)
        check_may_shut_down(known, control.config, delete_storage)
        is_elsewhere = known and known.config.provider != self.provider
        if known and is_elsewhere and (known.launched or not self._operations):
            return _control_for(known.config, control.pool.keyring)
        return control

    def _provisioner(self) -> Provisioner:
        control = self._control
        deployment = msgspec.structs.replace(control.deployment(), nodes=control.nodes())
        return Provisioner(deployment, control.state, control.hosting.secrets(), open_bucket)

    def _one(self, host: str) -> Node:
        nodes = self._control.select(host)
        if len(nodes) > 1:
            raise InputError(
                f"--hosts {host} is {len(nodes)} nodes. Name one, as in {nodes[0].name}."
            )
        return nodes[0]


def _control_for(config: ClusterConfig, keyring: Keyring) -> Control:
    if not config.cloud:
        return Control(config, keyring)
    from clustertool.providers.cloud.context import AwsControl  # slow to import, so only if needed

    return AwsControl(config, keyring)


def _on_aws(control: Control) -> Operations | None:
    if not control.config.cloud:
        return None
    from clustertool.providers.cloud.provider import Operations

    return Operations(control)
