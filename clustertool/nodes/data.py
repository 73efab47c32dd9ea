"""`data`: stage each source once, and tell trials where it is."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import threading
from collections.abc import Callable
from pathlib import Path

from clustertool.config.cluster_file import DataFolder
from clustertool.errors import NodeError
from clustertool.nodes.agent import Agent
from clustertool.nodes.mirror import UPLOAD_PATIENCE_S, Reader, from_files, mirror, reporting
from clustertool.nodes.snapshots import digest
from clustertool.nodes.workdir import Entry, list_data
from clustertool.state import Deployment

# The files, their reader, and the name of the file if the source is just one.
Source = tuple[list[Entry], Reader, str]


class DataStager:
    def __init__(self, deployment: Deployment, open_bucket: Callable[[str], Source]) -> None:
        self._deployment = deployment
        self._config = deployment.config
        self._listing, self._staging = threading.Lock(), threading.Lock()
        self._source = functools.cache(
            lambda source: (open_bucket if source.startswith("s3://") else _open_path)(source)
        )

    @property
    def links(self) -> dict[str, str]:
        """By the path that a trial uses. Each is a link to the best copy that the node has."""
        return {d.path: d.source if d.on_node else self._link(d) for d in self._config.data}

    def stage(self, agent: Agent, data: DataFolder, report: Callable[[str], None]) -> None:
        if self._is_staged(agent, data):
            return
        # On shared storage the first node does it, and the others need not go through it again.
        with self._staging if self._config.shared else contextlib.nullcontext():
            if not self._is_staged(agent, data):
                self._upload(agent, data, report)

    def show(self, agent: Agent, data: DataFolder) -> None:
        """Make the node's link. EFS is slow, and bills for each read, so `aws` nodes copy."""
        cache = self._config.provider == "aws" and agent.node.slots != 0
        folder, link = self._folder(data), self._link(data)
        agent.call("show", UPLOAD_PATIENCE_S, folder=folder, link=link, cache=cache)

    def _is_staged(self, agent: Agent, data: DataFolder) -> bool:
        stamp = agent.call("stamp", folder=self._folder(data))
        return bool(stamp) and (
            stamp["round"] == self._deployment.data_round or _is_elsewhere(data)
        )

    def _upload(self, agent: Agent, data: DataFolder, report: Callable[[str], None]) -> None:
        folder, this_round = self._folder(data), self._deployment.data_round
        if _is_elsewhere(data):
            raise NodeError(f"{data.source}, the `data` for {data.path}, does not exist")
        with self._listing:
            entries, read, file = self._source(data.source)
        mirror(agent, folder, entries, reporting(read, f"uploading {data.path}", report))
        size = sum(entry.size for entry in entries)
        stamp = {"round": this_round, "version": digest(entries), "bytes": size, "file": file}
        agent.call("stamp", folder=folder, value=stamp)

    def _link(self, data: DataFolder) -> str:
        """On `aws` each node has its own. Elsewhere, nodes' homes may lie at different paths."""
        root = self._deployment.home if self._config.aws else self._deployment.storage
        return f"{root}/data-links/{self._name(data)}"

    def _folder(self, data: DataFolder) -> str:
        return posixpath.join(self._deployment.storage, "data", self._name(data))

    def _name(self, data: DataFolder) -> str:
        """From the workdir, so that a colleague's checkout names the same folder."""
        here = os.path.relpath(data.source, self._config.workdir)
        return digest(here if data.is_here else data.source)


def _is_elsewhere(data: DataFolder) -> bool:
    return data.is_here and not os.path.exists(data.source)


def _open_path(source: str) -> Source:
    path = Path(source)
    root, file = (path.parent, path.name) if path.is_file() else (path, "")
    return list_data(path), from_files(lambda entry: root / entry.path), file
