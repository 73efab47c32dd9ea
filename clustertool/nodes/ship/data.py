"""`data`: stage each version of each source once, and tell trials where it is."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import threading
from collections.abc import Callable, Iterable

from clustertool.config.cluster_file import DataFolder
from clustertool.errors import NodeError
from clustertool.model.sweeps import DataEntry
from clustertool.nodes.agent import Agent
from clustertool.nodes.protocol import (
    DataStamp,
    FindEarlierData,
    PruneData,
    Receive,
    ShowData,
    Stamp,
)
from clustertool.nodes.ship.data_versions import DataVersions, Source, version_of
from clustertool.nodes.ship.mirror import UPLOAD_PATIENCE_S, mirror, reporting
from clustertool.nodes.ship.snapshots import digest
from clustertool.nodes.ship.uploaded_data import leave_listing, open_uploaded
from clustertool.store.cluster_state import Deployment

Report = Callable[[str], None]


def unversioned(data: DataFolder) -> DataEntry:
    return DataEntry(data.path, data.source, data.on_node)


class DataStager:
    def __init__(
        self,
        deployment: Deployment,
        versions: DataVersions,
        open_bucket: Callable[[str], Source],
        is_on_master: bool = False,
    ) -> None:
        """`is_on_master`: this is one of the user's hosts, and its own copy is the source."""

        def source(data: DataEntry) -> Source:
            if is_on_master:
                return open_uploaded(deployment, self._folder(data), data)
            return open_bucket(data.source) if data.is_in_s3 else versions.open(data)

        self._deployment = deployment
        self._config = deployment.config
        self._listing, self._staging = threading.Lock(), threading.Lock()
        self._source = functools.cache(source)

    def of(self, pinned: tuple[DataEntry, ...] | None) -> tuple[DataEntry, ...]:
        """What a sweep or a deployment sees. One that was stored without any has the file's."""
        return tuple(map(unversioned, self._config.data)) if pinned is None else pinned

    def links(self, seen: Iterable[DataEntry]) -> dict[str, str]:
        """By the path that a trial uses. Each is a link to the best copy that the node has."""
        return {data.path: data.source if data.on_node else self._link(data) for data in seen}

    def stage(
        self,
        agent: Agent,
        data: DataEntry,
        report: Report,
        repair: bool = False,
        leaves_listing: bool = False,
    ) -> None:
        """With `repair`, what has changed on the node since the last round is sent again.

        With `leaves_listing`, the node can then pass it on to others.
        """
        if self._is_staged(agent, data, repair):
            return
        # On shared storage the first node does it, and the others need not go through it again.
        with self._staging if self._config.shared else contextlib.nullcontext():
            if not self._is_staged(agent, data, repair):
                if leaves_listing:  # first, since the upload ends by marking it as done
                    folder = self._folder(data)
                    leave_listing(agent.link, self._deployment, folder, self._open(data))
                self._upload(agent, data, report)

    def show(self, agent: Agent, data: DataEntry) -> None:
        """Make the node's link: to the storage, or to a copy on its own disk."""
        cache = self._config.capabilities.caches_data and agent.node.slots != 0
        folder, link = self._folder(data), self._link(data)
        agent.call(ShowData(folder, link, cache), UPLOAD_PATIENCE_S)

    def keep_only(self, agent: Agent, wanted: Iterable[DataEntry]) -> None:
        folder = posixpath.join(self._deployment.storage, "data")
        names = [self._name(data) for data in wanted if not data.on_node]
        agent.call(PruneData(folder, names, self._deployment.data_round), UPLOAD_PATIENCE_S)

    def _is_staged(self, agent: Agent, data: DataEntry, repair: bool) -> bool:
        stamp = agent.call(Stamp(self._folder(data)))
        if not (stamp and repair and data.version) or stamp.round == self._deployment.data_round:
            return bool(stamp)
        with contextlib.suppress(NodeError):  # without the source, the node's copy is all there is
            self._open(data)
            return False
        return True

    def _open(self, data: DataEntry) -> Source:
        with self._listing:
            entries, read, file = self._source(data)
        if data.version not in ("", version_of(entries, file)):
            raise NodeError(
                f"{data.source}, the `data` for {data.path}, has changed, and this node has no "
                "copy of it as it was. To use it as it is now, run the sweep again"
            )
        return entries, read, file

    def _upload(self, agent: Agent, data: DataEntry, report: Report) -> None:
        folder, (entries, read, file) = self._folder(data), self._open(data)
        earlier = agent.call(FindEarlierData(folder))
        read = reporting(read, f"uploading {data.path}", report)
        mirror(agent, Receive(folder, reuse=earlier, link=True), entries, read)
        size, this_round = sum(entry.size for entry in entries), self._deployment.data_round
        agent.call(Stamp(folder, DataStamp(this_round, version_of(entries, file), size, file)))

    def _link(self, data: DataEntry) -> str:
        """With a cache, each node has its own. Without, nodes' homes may lie at different paths."""
        is_cached = self._config.capabilities.caches_data
        root = self._deployment.home if is_cached else self._deployment.storage
        return f"{root}/data-links/{self._name(data)}"

    def _folder(self, data: DataEntry) -> str:
        return posixpath.join(self._deployment.storage, "data", self._name(data))

    def _name(self, data: DataEntry) -> str:
        """The same for a colleague whose checkout lies elsewhere."""
        if data.version:
            return f"{digest(data.path)}-{data.version}"
        here = os.path.relpath(data.source, self._config.workdir)
        return digest(data.source if data.is_in_s3 else here)
