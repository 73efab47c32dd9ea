"""Ask the supervisor on one of the user's own hosts, which is where the stored state says."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import TypeVar, cast

from clustertool.errors import NodeError
from clustertool.model.node import Node
from clustertool.nodes.protocol import Bridge
from clustertool.scheduler.wait_reasons import WaitStatus
from clustertool.ssh.pool import Pool
from clustertool.ssh.session import as_socket
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.hosting.locator import MasterLocator
from clustertool.supervisor.hosting.protocol import NoAnswerError, NoMasterError, NotDeployedError
from clustertool.supervisor.hosting.ssh_client import SshClient
from clustertool.supervisor.hosting.store_transfer import loss_there
from clustertool.supervisor.protocol import GetProgress, Message

T = TypeVar("T")


class StoredMaster(MasterLocator):
    def __init__(self, state: StateFolder) -> None:
        self._state = state

    def find(self) -> Node:
        known = self._state.read()
        if not (known and (master := known.hosted_on)):
            raise NoMasterError(f"`{self._state.path.name}` is not launched. Run: fab launch")
        return known.node_named(master.name) or master

    def explain_silence(self) -> str:
        return (
            " If it is up, the sweeps go on. If it is gone for good, take it out of `hosts`, "
            "then: fab launch"
        )


class HostClient(SshClient):
    def __init__(self, locator: MasterLocator, state: StateFolder, pool: Pool) -> None:
        super().__init__(locator, state, pool)
        self._launch: tuple[str, int] | None = None
        self._silent_since: float | None = None

    def master(self) -> Node:
        """Another command may have moved the supervisor, or launched it anew."""
        with self._lock:
            known = self._state.read()
            if known and (known.id, known.takeovers) != self._launch:
                self._launch = (known.id, known.takeovers)
                self.reset()
            return super().master()

    def ask(self, request: Message[T]) -> T:
        """Whoever follows a sweep waits for a master that reboots as for any other node."""
        try:
            answer = super().ask(request)
        except NotDeployedError:
            raise NotDeployedError(self._why_not_deployed()) from None
        except NoAnswerError:
            self._silent_since = self._silent_since or time.monotonic()
            silent_s = time.monotonic() - self._silent_since
            may_pass = silent_s < self._deployment().config.timeouts.node_lost_s
            if not (may_pass and isinstance(request, GetProgress)):
                raise
            obstacle = f"{self._locator.find().name}: the supervisor there does not answer"
            return cast(T, WaitStatus("", [obstacle], stuck=False))
        self._silent_since = None
        return answer

    def _why_not_deployed(self) -> str:
        with contextlib.suppress(NodeError, NoMasterError):
            link = self._pool.link(self._locator.find().target)
            if loss := loss_there(link, self._deployment()):
                return f"{loss}, so no trial starts. The cluster can go on from the copy here."
        return ""

    def connect(self) -> socket.socket:
        """Without asking it first, so that one that hangs is passed by."""
        return as_socket(self._agent(self.master()).open(Bridge(f"{self._folder()}/socket")))
