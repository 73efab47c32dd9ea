"""The serving side of a supervisor on a node."""

from __future__ import annotations

import socket
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path

from clustertool.errors import ClusterToolError
from clustertool.nodes.exec import ExecRequest
from clustertool.store import replica
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h
from clustertool.supervisor.hosting.install import link_snapshots, snapshots_folder
from clustertool.supervisor.loop import Supervisor

Request = r.Request | h.Deploy | h.Query


def answer_query(state: StateFolder, query: h.GetDeployment | h.GetRows) -> r.Reply:
    """From the disk, so that a loop that is busy or in trouble holds nothing up."""
    if isinstance(query, h.GetDeployment):
        return r.Reply(state.read())
    try:
        return r.answer(query, replica.page_after(state.store, query.after))
    except (sqlite3.Error, ClusterToolError) as error:
        return r.Reply(error=f"The master cannot read its store: {error}")


class NodeService:
    """For a cluster whose nodes are those that its deployment lists. It waits to be given one."""

    def __init__(
        self,
        state: StateFolder,
        make_loop: Callable[[], Supervisor],
        bucket_version: Callable[[str], str],
    ) -> None:
        self._state, self._make_loop, self._bucket_version = state, make_loop, bucket_version
        self._is_deployed, self._has_loop = threading.Event(), threading.Event()
        if state.read():
            self._is_deployed.set()

    def run(self) -> None:
        self._is_deployed.wait()
        self._loop = self._make_loop()  # in this thread, which alone may use its store
        self._has_loop.set()
        # The loop connects to no node before its first request, and `fab` may never come back.
        first = r.Envelope[r.Request](r.PROTOCOL, r.GetNodes())
        threading.Thread(target=self._loop.handle, args=(first,), daemon=True).start()
        self._loop.run(should_end=lambda: False)

    def answer(self, envelope: r.Envelope[Request]) -> r.Reply:
        try:
            return self._answer(envelope.request)
        except (ClusterToolError, OSError) as error:
            return r.Reply(error=f"master: {error}")

    def dispatch(self, request: ExecRequest, client: socket.socket) -> None:
        if self._has_loop.is_set():
            self._loop.dispatch(request, client)

    def _answer(self, request: Request) -> r.Reply:
        if isinstance(request, h.GetBucketVersion):  # a deployment is made from the answer
            return r.answer(request, self._bucket_version(request.url))
        if isinstance(request, h.Deploy):
            self._take(request.deployment)
            request = r.Configure(keeps_agents=True)
        if not self._is_deployed.is_set():
            return r.refusal(h.NotDeployedError())
        self._has_loop.wait()
        if isinstance(request, h.GetDeployment | h.GetRows):
            return answer_query(self._state, request)
        return self._loop.handle(r.Envelope(r.PROTOCOL, request))

    def _take(self, deployment: Deployment) -> None:
        link_snapshots(self._state, Path(snapshots_folder(deployment)).expanduser())
        self._state.write(deployment)
        self._is_deployed.set()
