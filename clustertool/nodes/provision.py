"""Bring a node to where it can run trials. Every step does only what is still missing."""

from __future__ import annotations

import functools
import posixpath
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from clustertool.config.cluster_file import DataFolder
from clustertool.config.command import Command
from clustertool.errors import NodeError
from clustertool.nodes.agent import PATIENCE_S, Agent
from clustertool.nodes.node import Node, node_variables
from clustertool.nodes.snapshots import Snapshots, digest
from clustertool.nodes.workdir import Entry, list_data
from clustertool.state import Deployment, StateFolder
from clustertool.sweep.model import Code, SweepRecord

# Nodes on the same storage take turns, so one may wait for the whole of another's upload.
UPLOAD_PATIENCE_S = 6 * 3600.0


class Shipped(msgspec.Struct, frozen=True):
    files: int
    bytes: int
    removed: int


class Provisioner:
    def __init__(
        self, deployment: Deployment, state: StateFolder, secrets: Mapping[str, str]
    ) -> None:
        self._deployment = deployment
        self._config = deployment.config
        self._state = state
        self._snapshots = Snapshots(state.snapshots)
        self._secrets = secrets
        self._listing = threading.Lock()
        self._snapshot = functools.lru_cache(4)(self._snapshots.read)
        self._data = functools.cache(list_data)

    def environment(self, node: Node) -> dict[str, str]:
        secrets = {
            name: self._secrets[name] for name in self._config.secrets if name in self._secrets
        }
        return {**self._config.env, **secrets, **node_variables(node, self._deployment.nodes)}

    def set_up(self, agent: Agent, report: Callable[[str], None]) -> None:
        # Read anew, or a reconnection would undo a `sync`.
        config, code = self._config, self._state.read_or_create(self._config).code
        assert code
        for name in sorted(set(config.secrets) - self._secrets.keys()):
            raise NodeError(f"the secret {name} was not given. Export it, then: fab resume")
        if config.shared:
            agent.call("storage", folders={config.shared: "`shared.path`"})
        report("shipping code")
        self.ship_code(agent, code)
        for data in config.data:
            if not data.on_node:
                report(f"uploading {data.path}")
                self._upload(agent, data)
        role = config.master if agent.node.role == "master" else config.workers
        named = {"setup": config.setup, f"{agent.node.role}.setup": role.setup}
        stages = [self._stage(name, lines, code) for name, lines in named.items() if lines]
        if stages or config.activate:
            report("running setup")
            self._call_with_shell(
                agent, "setup", {}, folder=self._deployment.workdir, stages=stages
            )
        # Last, because a set-up line may be what downloads it.
        on_node = {data.source: f"`data` for {data.path}" for data in config.data if data.on_node}
        if on_node:
            agent.call("storage", folders=on_node)

    def ship_code(self, agent: Agent, code: Code) -> Shipped:
        entries = self._snapshot(code).entries
        return _mirror(agent, self._deployment.workdir, entries, self._snapshots.content)

    def prepare(self, agent: Agent, sweep: SweepRecord) -> None:
        """Make the template from which the sweep's trials get their working directories."""
        template = self.template(agent.node, sweep, sweep.code)
        if agent.call("unseal", self._config.timeouts.launch_s + PATIENCE_S, template=template):
            return
        entries = self._snapshot(sweep.code).entries
        folder = f"{template}/{self.work_path}"
        _mirror(agent, folder, entries, self._snapshots.content, reuse=self._deployment.workdir)
        self._call_with_shell(
            agent,
            "template",
            sweep.plan.env,
            template=template,
            work=self.work_path,
            code=self._deployment.workdir,
            data=self._data_links,
            before=_scripts(sweep.plan.before),
        )

    def template(self, node: Node, sweep: SweepRecord, code: Code) -> str:
        # What `before` writes is the sweep's own, and it runs on every node.
        own = (sweep.name, node.name) if sweep.plan.before else None
        setup = (self._config.setup, self._config.master.setup, self._config.workers.setup)
        return f"{sweep.storage}/templates/{digest([code.snapshot, self._data_links, setup, own])}"

    @functools.cached_property
    def work_path(self) -> str:
        """Deep enough in the trial's folder that `../data` stays inside it."""
        paths = [data.path.split("/") for data in self._config.data]
        clash = any(".." in parts and {"work", "checkpoints"} & set(parts) for parts in paths)
        depth = max([1, *(parts.count("..") for parts in paths)]) + clash
        return "up/" * (depth - 1) + "work"

    @functools.cached_property
    def _data_links(self) -> dict[str, str]:
        def place(data: DataFolder) -> str:
            source = Path(data.source)
            return posixpath.join(self._data_folder(data), source.name if source.is_file() else "")

        return {d.path: d.source if d.on_node else place(d) for d in self._config.data}

    def _data_folder(self, data: DataFolder) -> str:
        return f"{self._deployment.storage}/data/{digest(data.source)}"

    def _upload(self, agent: Agent, data: DataFolder) -> None:
        source, folder = Path(data.source), self._data_folder(data)
        if agent.call("stamp", folder=folder) == self._deployment.data_round:
            return
        with self._listing:
            entries = self._data(source)
        root = source.parent if source.is_file() else source
        _mirror(agent, folder, entries, lambda entry: root / entry.path)
        agent.call("stamp", folder=folder, value=self._deployment.data_round)

    def _stage(self, name: str, lines: tuple[Command, ...], code: Code) -> dict[str, Any]:
        # `pip install -r requirements.txt` must run again when that file changes.
        words = re.findall(r"[\w./-]+", " ".join(line.text for line in lines))
        named = {posixpath.normpath(word) for word in words}
        files = [entry for entry in self._snapshot(code).entries if entry.path in named]
        scripts = _scripts(lines)
        version = digest([scripts, self._config.activate, files])
        return {"name": name, "lines": scripts, "version": version}

    def _call_with_shell(
        self, agent: Agent, mode: str, env: dict[str, str], **arguments: Any
    ) -> None:
        limit_s = self._config.timeouts.launch_s
        agent.call(
            mode,
            3 * limit_s + PATIENCE_S,
            activate=self._config.activate,
            env={**self.environment(agent.node), **env},
            timeout_s=limit_s,
            **arguments,
        )


def _scripts(lines: tuple[Command, ...]) -> list[str]:
    return [line.script({})[0] for line in lines]


def _mirror(
    agent: Agent,
    folder: str,
    entries: list[Entry],
    content: Callable[[Entry], Path],
    reuse: str = "",
) -> Shipped:
    by_path = {entry.path: entry for entry in entries}
    listed = msgspec.to_builtins(entries)
    with agent.open(
        "receive", UPLOAD_PATIENCE_S, folder=folder, entries=listed, reuse=reuse
    ) as talk:
        missing = talk.hear()["missing"]
        talk.patience_s = PATIENCE_S
        for path, offset in missing:
            entry = by_path[path]
            try:
                with content(entry).open("rb") as file:
                    file.seek(offset)
                    while remaining := entry.size - file.tell():
                        chunk = file.read(min(remaining, 1 << 20))
                        if not chunk:
                            raise NodeError(f"{content(entry)} shrank while it was being sent")
                        talk.upload(chunk)
            except OSError as error:
                raise NodeError(f"could not read {content(entry)}: {error.strerror}") from None
        return msgspec.convert(talk.hear()["result"], Shipped)
