"""Answers on a master from its process's start, and lets it in once it may take office."""

from __future__ import annotations

import logging
import socket
import threading
from collections.abc import Callable
from typing import Protocol

from clustertool.errors import ClusterToolError
from clustertool.nodes.exec import ExecRequest
from clustertool.providers import bucket_version
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.failover.takeover import Accession, NotYetError
from clustertool.providers.cloud.master.settings import Orders, Summons
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h

RETRY_S = 2.0

log = logging.getLogger(__name__)


class Office(Protocol):
    def run(self, started: threading.Event) -> None: ...
    def answer(self, request: q.MasterRequest) -> r.Reply: ...
    def dispatch(self, request: ExecRequest, client: socket.socket) -> None: ...


class Door:
    """A master gets its orders from `launch`, or, if it is a successor, from the backup."""

    def __init__(
        self, state: StateFolder, cloud_type: type[Cloud], build: Callable[[Orders, bool], Office]
    ) -> None:
        """`build` is also told whether the process has restarted in office."""
        self._state, self._cloud_type, self._build = state, cloud_type, build
        self._entering = threading.Lock()
        self._built, self._started = threading.Event(), threading.Event()
        self._accession: Accession | None = None
        self._master: Office | None = None
        self._summons = Summons.read(state)
        starting = h.handover_refusal("it is starting")
        self._refusal = starting if self._summons else r.refusal(h.NotDeployedError())

    def resume(self) -> None:
        if orders := Orders.read(self._state):
            self._master = self._build(orders, True)
            self._built.set()

    def answer(self, envelope: r.Envelope[q.Request]) -> r.Reply:
        request = envelope.request
        try:
            if isinstance(request, h.GetBucketVersion):  # `launch` asks before it gives orders
                return r.Reply(bucket_version(request.url))
            if isinstance(request, q.Deploy) and (spec := request.spec):
                master = request.master
                assert master
                self._enter(
                    spec.region,
                    spec.identity,
                    lambda accession: accession.by_launch(
                        master, spec, request.deployment, request.signers
                    ),
                )
            if not self._master:
                return self._refusal
            self._started.wait()
            return self._master.answer(request)
        except NotYetError as error:
            return h.handover_refusal(str(error))
        except (ClusterToolError, OSError) as error:
            return r.Reply(error=f"master: {error}")

    def dispatch(self, request: ExecRequest, client: socket.socket) -> None:
        if self._master and self._started.is_set():
            self._master.dispatch(request, client)

    def run(self) -> None:
        while self._summons and not self._master:
            self._follow(self._summons)
            self._built.wait(RETRY_S)
        self._built.wait()
        assert self._master
        self._master.run(self._started)

    def _follow(self, summons: Summons) -> None:
        """Whatever fails may pass. If it does not, the instance's deadline ends the tries."""
        try:
            self._enter(summons.region, summons.identity, lambda a: a.by_summons(summons))
        except (ClusterToolError, OSError) as error:
            refusal = h.handover_refusal(str(error).rstrip("."))
            if refusal != self._refusal:
                log.warning("%s", refusal.error)
            self._refusal = refusal

    def _enter(
        self, region: str, who: ClusterIdentity, accede: Callable[[Accession], Orders]
    ) -> None:
        with self._entering:
            if not self._master:
                self._accession = self._accession or Accession(
                    self._state, self._cloud_type(region), who
                )
                orders = Orders.read(self._state) or accede(self._accession)
                self._master = self._build(orders, False)
                self._built.set()
