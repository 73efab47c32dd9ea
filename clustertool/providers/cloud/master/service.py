"""The master's one deciding thread, and the socket's threads, which pass it the requests."""

from __future__ import annotations

import itertools
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn

from clustertool.errors import ClusterToolError
from clustertool.nodes.exec import ExecRequest
from clustertool.nodes.ship.data_versions import Source, version_of_source
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.fleet.instances import read_instances
from clustertool.providers.cloud.fleet.inventory import Inventory
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.backup.archive import is_damaged
from clustertool.providers.cloud.master.failover.takeover import Standby
from clustertool.providers.cloud.master.io import MasterIO, step_down
from clustertool.providers.cloud.master.settings import MasterSettings, SuccessorSettings
from clustertool.providers.cloud.master.state import MasterState
from clustertool.providers.cloud.master.step import TICK_S, Observation, step
from clustertool.providers.cloud.runner import ActionRunner
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h
from clustertool.supervisor.server import listen

_Question = tuple[q.MasterRequest | a.MayExec, Future[r.Reply]]


class MasterService:
    def __init__(
        self,
        folder: StateFolder,
        make_cloud: Callable[[str], Cloud],
        open_bucket: Callable[[str], Source],
    ) -> None:
        """`make_cloud` is given the region."""
        self._folder, self._open_bucket = folder, open_bucket
        self._io = MasterIO(folder, make_cloud, open_bucket)
        self._runner = ActionRunner[_Question](self._io.perform)

    def run(self) -> NoReturn:
        state: Standby | MasterState = _standby(self._folder)
        callers: dict[int, Future[r.Reply]] = {}
        ids, is_listening, loop = itertools.count(), False, self._io.supervisor
        observations: list[Observation] = []
        while True:
            workload = loop.result().workload if loop.done() else r.Workload()
            state, actions = step(state, observations, workload, time.time(), time.monotonic())
            self._runner.start(action for action in actions if not isinstance(action, a.Answer))
            for action in actions:
                if isinstance(action, a.Answer):
                    callers.pop(action.id).set_result(action.reply)
            # One that has restarted is no new master, so it is silent until it can go on.
            if not (is_listening or (isinstance(state, Standby) and state.is_restart)):
                listen(self._folder.socket, r.Envelope[q.Request], self._answer, self._dispatch)
                is_listening = True
            observations = []
            for posted in self._runner.observations(TICK_S):
                if isinstance(posted, tuple):
                    asked = a.Asked(next(ids), posted[0])
                    callers[asked.id] = posted[1]
                    observations.append(asked)
                else:
                    observations.append(posted)

    def _answer(self, envelope: r.Envelope[q.Request]) -> r.Reply:
        if not isinstance(envelope.request, h.GetBucketVersion):
            return self._ask(envelope.request)
        try:  # `launch` needs it to make the deployment, so it is asked of a standby too
            return r.Reply(version_of_source(self._open_bucket(envelope.request.url)))
        except (ClusterToolError, OSError) as error:
            return r.Reply(error=f"master: {error}")

    def _dispatch(self, request: ExecRequest, client: socket.socket) -> None:
        if not self._ask(a.MayExec()).error:
            self._io.supervisor.result().dispatch(request, client)

    def _ask(self, request: q.MasterRequest | a.MayExec) -> r.Reply:
        reply = Future[r.Reply]()
        self._runner.post((request, reply))
        return reply.result()


def _standby(folder: StateFolder) -> Standby:
    if (settings := MasterSettings.read(folder)) and is_damaged(folder.store):
        step_down(folder, settings)
        settings = None
    inventory = Inventory(read_instances(folder.path))
    return Standby(inventory, settings, SuccessorSettings.read(folder), is_restart=bool(settings))
