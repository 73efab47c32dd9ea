"""Bring a node to where it can run trials. Every step does only what is still missing."""

from __future__ import annotations

import functools
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Mapping

from clustertool.errors import NodeError
from clustertool.model.command.template import Command
from clustertool.model.node import Node, node_variables
from clustertool.model.node_results import Shipped
from clustertool.model.readiness import SetUpStep
from clustertool.model.sweeps import Code, DataEntry, SweepRecord
from clustertool.nodes import nfs
from clustertool.nodes.agent import PATIENCE_S, Agent
from clustertool.nodes.protocol import (
    CheckStorage,
    CheckTemplate,
    DescribeSweep,
    FinishSweep,
    FinishTemplate,
    Patch,
    Receive,
    SetUp,
    SetUpStage,
    Shell,
)
from clustertool.nodes.set_up_outcomes import SetUpOutcomes
from clustertool.nodes.ship.checked_snapshots import CheckedSnapshots
from clustertool.nodes.ship.data import DataStager
from clustertool.nodes.ship.data_versions import DataVersions, Source
from clustertool.nodes.ship.mirror import from_files, mirror, reporting
from clustertool.nodes.ship.snapshots import Snapshots, digest
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.util.masking import masked

MOUNTING = "mounting"

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "uv.lock", "poetry.lock", "pdm.lock")
_INSTALLS = re.compile(r"\b(install|develop)\b")
_INSTALLS_HERE = re.compile(r"\b(uv|poetry|pdm)\b.*\b(sync|install|run)\b")


class Provisioner:
    def __init__(
        self,
        deployment: Deployment,
        state: StateFolder,
        secrets: Mapping[str, str],
        open_bucket: Callable[[str], Source],
        data_in_use: Callable[[], list[tuple[DataEntry, ...] | None]] = list,
    ) -> None:
        self._deployment = deployment
        self._config = deployment.config
        self._state = state
        self._snapshots = Snapshots(state.snapshots)
        if self._config.supervisor == "master" and state.snapshots.is_symlink():  # to the storage
            self._snapshots = CheckedSnapshots(state.snapshots, state.path / "checked")
        self._secrets = secrets
        self.nodes = deployment.nodes
        self.staged = threading.Event()  # some node has the storage, and the data is in it
        self.outcomes = SetUpOutcomes()
        self._snapshot = functools.lru_cache(4)(self._snapshots.read)
        self._data = DataStager(
            deployment, DataVersions(state.data), open_bucket, bool(deployment.supervisor_node)
        )
        self._data_in_use = data_in_use
        self._read = from_files(self._snapshots.content)

    def environment(self, node: Node) -> dict[str, str]:
        secrets = {
            name: self._secrets[name] for name in self._config.secrets if name in self._secrets
        }
        return {**self._config.env, **secrets, **node_variables(node, self.nodes)}

    def set_up(self, agent: Agent, report: Callable[[SetUpStep], None]) -> None:
        def report_upload(text: str) -> None:
            report(SetUpStep("upload", text, is_percentage=True))

        # Read anew, or a reconnection would undo a `sync`.
        config, code = self._config, self._state.read_or_create(self._config).code
        assert code
        for name in sorted(set(config.secrets) - self._secrets.keys()):
            raise NodeError(f"the secret {name} was not given. Export it, then: fab resume")
        if agent.node.nfs:
            report(SetUpStep("mount", MOUNTING))
            nfs.mount(
                agent.link, self._deployment, agent.node, may_cover=config.capabilities.rents_nodes
            )
        if config.shared:
            folders = {config.shared: "`shared.path`"}
            agent.call(CheckStorage(folders, self._deployment.storage))
        report(SetUpStep("ship", "shipping code"))
        self.ship_code(agent, code, report_upload)
        today = self._data.of(self._deployment.data)
        staged = [data for data in today if not data.on_node]
        for data in staged:
            if self._is_ours_to_upload(data, agent.node):
                report(SetUpStep("upload", f"uploading {data.path}"))
                self._data.stage(agent, data, report_upload, repair=True)
        self.staged.set()
        if staged:
            in_use = (data for pinned in self._data_in_use() for data in self._data.of(pinned))
            self._data.keep_only(agent, [*today, *in_use])
        for data in staged:
            report(SetUpStep("cache", f"caching {data.path}"))
            self._data.show(agent, data)
        role = config.master if agent.node.role == "master" else config.workers
        named = {"setup": config.setup, f"{agent.node.role}.setup": role.setup}
        stages = [self._stage(name, lines, code) for name, lines in named.items() if lines]
        if stages or config.activate:
            report(SetUpStep("run", "running setup" if stages else "running activate"))
            shell = self._shell(agent.node, {}, config.timeouts.launch_s)
            agent.call(SetUp(self._deployment.workdir, stages, shell), _patience_s(shell))
        # Last, because a set-up line may be what downloads it.
        on_node = {data.source: f"`data` for {data.path}" for data in config.data if data.on_node}
        if on_node:
            agent.call(CheckStorage(on_node))

    def ship_code(
        self, agent: Agent, code: Code, report: Callable[[str], None] = lambda _: None
    ) -> Shipped:
        entries = self._snapshot(code).entries
        unchanged = Patch(code.snapshot, code.snapshot)
        read = reporting(self._read, "uploading code", report)
        return mirror(agent, Receive(self._deployment.workdir, unchanged), entries, read)

    def prepare(self, agent: Agent, sweep: SweepRecord) -> None:
        """Make the template from which the sweep's trials get their working directories."""
        if agent.node.nfs and sweep.shared and sweep.storage != self._deployment.storage:
            raise NodeError(
                f"the sweep keeps its files in {sweep.storage}, which is no longer mounted. "
                "Change `shared.path` back, or run the sweep under another --name"
            )
        template = self.template(agent.node, sweep, sweep.code)
        patience_s = self._config.timeouts.launch_s + PATIENCE_S
        is_ready = agent.call(CheckTemplate(template, self.mount_of(agent.node)), patience_s)
        if not self._config.capabilities.rents_nodes:  # else the store is copied to the storage
            agent.call(DescribeSweep(sweep.storage, sweep))
        for data in self._data.of(sweep.code.data):
            if not data.on_node:
                self._data.stage(agent, data, lambda _: None)
                self._data.show(agent, data)
        if is_ready:
            return
        links, work = self._links(sweep.code), self.work_path(sweep.code)
        # `data` that was added since the snapshot takes the place of what lay at its path.
        covered = tuple(f"{path}/" for path in links)
        entries = self._snapshot(sweep.code).entries
        entries = [entry for entry in entries if not f"{entry.path}/".startswith(covered)]
        optional = self._snapshot(sweep.code).optional_links.items()
        folder = f"{template}/{work}"
        mirror(agent, Receive(folder, reuse=self._deployment.workdir), entries, self._read)
        call = FinishTemplate(
            template=template,
            work=work,
            code=self._deployment.workdir,
            data=links,
            copies=self._deployment.code_copies,
            optional_links={p: to for p, to in optional if not f"{p}/".startswith(covered)},
            before=_scripts(sweep.plan.before),
            shell=self._shell(agent.node, sweep.plan.env, self._config.timeouts.launch_s),
        )
        agent.call(call, _patience_s(call.shell))

    def finish(
        self, agent: Agent, sweep: SweepRecord, round: int, tables: dict[str, str], best_dir: str
    ) -> dict[str, str]:
        """Run the sweep's `on_finish`. Returns the failures, by hook."""
        finish, hooks = sweep.plan.finish, sweep.hooks_due
        env = {**sweep.plan.env, "CLUSTERTOOL_SWEEP": sweep.name}
        call = FinishSweep(
            sweep_dir=f"{sweep.storage}/sweeps/{sweep.name}",
            best_dir=best_dir,
            mount=self.mount_of(agent.node),
            code=self._deployment.workdir,
            round=round,
            lines={hook.text: hook.script({})[0] for hook in hooks},
            tables=tables,
            shell=self._shell(agent.node, env, finish.timeout_s),
        )
        # Twice, since an earlier call may still be at it.
        failures = agent.call(call, 2 * len(hooks) * finish.timeout_s + PATIENCE_S)
        return {hook: masked(text, self._secrets.values()) for hook, text in failures.items()}

    def mount_of(self, node: Node) -> str:
        """The path that must be mounted before anything is written, if there is one."""
        return (self._config.shared or "") if node.nfs else ""

    def template(self, node: Node, sweep: SweepRecord, code: Code) -> str:
        # What `before` writes is the sweep's own, and it runs on every node.
        machine = (node.name, node.instance.id) if node.instance else (node.name,)
        own = (sweep.name, *machine) if sweep.plan.before else None
        setup = (self._config.setup, self._config.master.setup, self._config.workers.setup)
        return f"{sweep.storage}/templates/{digest([code.snapshot, self._links(code), setup, own])}"

    def work_path(self, code: Code) -> str:
        """Deep enough in the trial's folder that `../data` stays inside it."""
        paths = [data.path.split("/") for data in self._data.of(code.data)]
        clash = any(".." in parts and {"work", "checkpoints"} & set(parts) for parts in paths)
        depth = max([1, *(parts.count("..") for parts in paths)]) + clash
        return "up/" * (depth - 1) + "work"

    def _is_ours_to_upload(self, data: DataEntry, node: Node) -> bool:
        """A master lacks the user's folders. `fab` leaves them on it, or on the shared storage."""
        if master := self._deployment.supervisor_node:
            return node.name != master.name
        return data.is_in_s3 or not self._config.capabilities.rents_nodes

    def _links(self, code: Code) -> dict[str, str]:
        return self._data.links(self._data.of(code.data))

    def _stage(self, name: str, lines: tuple[Command, ...], code: Code) -> SetUpStage:
        named = files_read_by(line.text for line in lines)
        files = [entry for entry in self._snapshot(code).entries if entry.path in named]
        scripts = _scripts(lines)
        version = digest([scripts, self._config.activate, files])
        return SetUpStage(name, scripts, version)

    def _shell(self, node: Node, env: dict[str, str], timeout_s: float) -> Shell:
        return Shell(self._config.activate, {**self.environment(node), **env}, timeout_s)


def files_read_by(lines: Iterable[str]) -> set[str]:
    """Set-up runs again when one changes: those it names, and those of a project it installs."""
    files: set[str] = set()
    for line in lines:
        named = {posixpath.normpath(word) for word in re.findall(r"[\w./-]+", line)}
        is_here = bool(_INSTALLS_HERE.search(line))
        projects = named | {"."} if is_here else named if _INSTALLS.search(line) else set()
        files |= named
        files |= {
            posixpath.normpath(f"{top}/{name}") for top in projects for name in _PROJECT_FILES
        }
    return files


def _patience_s(shell: Shell) -> float:
    return 3 * shell.timeout_s + PATIENCE_S


def _scripts(lines: tuple[Command, ...]) -> list[str]:
    return [line.script({})[0] for line in lines]
