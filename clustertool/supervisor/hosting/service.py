"""The serving side of a supervisor on a node."""

from __future__ import annotations

import socket
import sqlite3
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, DamagedStoreError
from clustertool.nodes.exec import ExecRequest
from clustertool.ssh.logins import Credentials
from clustertool.store import replica
from clustertool.store.cluster_state import StateFolder
from clustertool.store.records import opened
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h
from clustertool.supervisor.hosting.secrets_file import SecretsFile
from clustertool.supervisor.hosting.store_transfer import CLOSING
from clustertool.supervisor.loop import Supervisor
from clustertool.supervisor.versions import fingerprint

EXPECT_WORK_S = 60.0  # how long a submission that has announced itself holds a shutdown off
END_S = 20.0

Request = r.Request | h.Deploy | h.GetDeployment | h.GetRows | h.ToOwnHost
OnDone = Callable[[Credentials, str], None]


def answer_query(state: StateFolder, query: h.GetDeployment | h.GetRows) -> r.Reply:
    """From the disk, so that a loop that is busy or in trouble holds nothing up."""
    if isinstance(query, h.GetDeployment):
        return r.Reply(state.read())
    try:
        return r.answer(query, replica.page_after(state.store, query.after))
    except (sqlite3.Error, ClusterToolError) as error:
        return r.Reply(error=f"The master cannot read its store: {error}")


class NodeService:
    """On one of the user's own hosts. It waits to be given a store and a deployment."""

    def __init__(
        self, state: StateFolder, secrets: SecretsFile, make_loop: Callable[[OnDone], Supervisor]
    ) -> None:
        self._state, self._make_loop, self._secrets_file = state, make_loop, secrets
        self._secrets = secrets.read()
        self._fingerprint = fingerprint()  # now, since an upgrade will change the files
        self._is_deployed, self._has_loop = threading.Event(), threading.Event()
        self._has_stopped = threading.Event()
        self._taking_work = threading.Condition()  # a shutdown and new work exclude each other
        self._expects_work_until = 0.0
        self._damage: DamagedStoreError | None = None
        if (known := state.read()) and not known.launched:
            self._has_stopped.set()
        elif known and state.store.exists():
            self._is_deployed.set()

    def run(self) -> None:
        """Returns once the cluster is on record as stopped, as by `shutdown_when_done`."""
        if self._has_stopped.is_set():
            return
        self._is_deployed.wait()
        self._loop = self._make_loop(self._on_done)  # in this thread, which alone may use its store
        self._has_loop.set()
        # The loop connects to no node before its first request, and `fab` may never come back.
        first = r.Envelope[Request](r.PROTOCOL, r.GetNodes())
        threading.Thread(target=self.answer, args=(first,), daemon=True).start()
        self._loop.run(should_end=lambda: self._has_stopped.is_set() or bool(self._damage))
        if self._damage:
            raise self._damage

    def answer(self, envelope: r.Envelope[Request]) -> r.Reply:
        try:
            if isinstance(envelope.request, h.ExpectWork | h.Deploy | r.Submit | r.Resume):
                with self._taking_work:
                    return self._take_work(envelope)
            return self._answer(envelope)
        except (ClusterToolError, OSError) as error:
            return r.Reply(error=f"master: {error}")

    def dispatch(self, request: ExecRequest, client: socket.socket) -> None:
        if self._has_loop.is_set():
            self._loop.dispatch(request, client)

    def _take_work(self, envelope: r.Envelope[Request]) -> r.Reply:
        request = envelope.request
        if isinstance(request, h.ExpectWork | h.Deploy):
            is_announced = isinstance(request, h.ExpectWork) or self._expects_work_until
            self._expects_work_until = time.monotonic() + EXPECT_WORK_S if is_announced else 0
        else:
            self._expects_work_until = 0
            self._taking_work.notify_all()
        if isinstance(request, h.Deploy) and not self._has_stopped.is_set():
            if not self._state.store.exists():
                return r.refusal(h.NotDeployedError())
            self._state.write(request.deployment)
            self._is_deployed.set()
            envelope = replace(envelope, request=r.Configure(keeps_agents=True))
        return self._answer(envelope)

    def _answer(self, envelope: r.Envelope[Request]) -> r.Reply:
        request = envelope.request
        if self._has_stopped.is_set():
            return r.refusal(h.NotDeployedError())
        if isinstance(request, h.SetSecrets):
            path = self._secrets_file.write(request.secrets, request.shared)
            self._secrets = request.secrets
            return r.answer(request, path)
        if isinstance(request, h.GetSecrets):
            return r.answer(request, self._secrets)
        if not self._is_deployed.is_set() or isinstance(request, h.Deploy):
            return r.refusal(h.NotDeployedError())
        self._has_loop.wait()
        if isinstance(request, h.ExpectWork):
            return r.answer(request, self._fingerprint)
        if isinstance(request, h.SetCode):
            deployment = self._state.read()
            assert deployment
            self._state.write(replace(deployment, code=request.code))
            return r.Reply()
        if isinstance(request, h.GetDeployment | h.GetRows):
            reply = answer_query(self._state, request)
            if reply.error:
                self._end_if_damaged()
            return reply
        return self._loop.handle(
            r.Envelope(r.PROTOCOL, request, secrets=self._secrets, callers=envelope.callers)
        )

    def _end_if_damaged(self) -> None:
        """A loop that has nothing to write would never notice, and `launch` could not repair it."""
        try:
            with opened(self._state.store) as store:
                store.verify()
        except DamagedStoreError as error:
            self._damage = error
            time.sleep(END_S)  # the request is sent again, to the process that follows this one

    def _on_done(self, credentials: Credentials, output: str) -> None:
        threading.Thread(target=self._stop_if_done, daemon=True).start()

    def _stop_if_done(self) -> None:
        with self._taking_work:
            while (left_s := self._expects_work_until - time.monotonic()) > 0:
                self._taking_work.wait(left_s)
            with opened(self._state.store) as store:
                is_done = store.scheduler_state(0).is_done()  # a sweep may have come in
            if not (is_done and (deployment := self._state.read())):
                return
            (self._state.path / CLOSING).touch()
            self._state.mark_stopped(deployment)
            self._has_stopped.set()
