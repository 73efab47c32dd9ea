"""Keep a master that was replaced while it was out of reach from running trials. No I/O.

The other nodes refuse it, by its key or by `takeovers`. But its own node never heard of the
change, and would run the trials that it still believes to be queued.
"""

from __future__ import annotations

from clustertool.errors import ClusterToolError
from clustertool.model.host_ranges import fold
from clustertool.scheduler import events as e
from clustertool.scheduler.wait_reasons import WaitStatus
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor import protocol as r


class Fence:
    def __init__(self) -> None:
        self._unheard: set[str] | None = None  # the other nodes, until one admits it
        self._admitted: set[str] = set()
        self._refused: set[str] = set()
        self._is_taken_over = False
        self._is_confirmed = False

    def observe(self, event: object, deployment: Deployment) -> None:
        if not (master := deployment.supervisor_node):
            return
        if self._unheard is None:
            self._unheard = {node.name for node in deployment.nodes} - {master.name}
        if not isinstance(event, e.NodeConnected | e.NodeDisconnected):
            return
        self._unheard.discard(event.node)
        if isinstance(event, e.NodeDisconnected):
            self._is_taken_over |= event.is_taken_over
            self._admitted.discard(event.node)
            if event.needs_login and event.node != master.name:
                self._refused.add(event.node)
        elif event.node != master.name:
            self._admitted.add(event.node)
            self._refused.clear()
            self._unheard.clear()
            self._is_confirmed = False  # from here on, a refusal is news

    @property
    def is_closed(self) -> bool:
        """Then no trial may start. After a reboot, its own node is the first to answer."""
        return bool(self._unheard) or self._is_shut_out

    @property
    def _is_shut_out(self) -> bool:
        is_doubted = bool(self._refused) and not (self._admitted or self._is_confirmed)
        return self._is_taken_over or is_doubted

    def answer(self, request: r.Request) -> r.Reply | None:
        """In the supervisor's place: work that a replaced master took would be lost."""
        if isinstance(request, r.Configure) and not request.keeps_agents:
            # From `launch`, which has read the nodes' records and knows of no later master.
            self._is_confirmed, self._is_taken_over, self._unheard = True, False, set()
        if self._is_shut_out and isinstance(request, r.GetProgress):
            return r.answer(request, WaitStatus("", [self._reason()], stuck=True))
        if self._is_shut_out and isinstance(request, r.Submit | r.Resume):
            return r.refusal(ClusterToolError(f"Nothing was queued: {self._reason()}"))
        return None

    def _reason(self) -> str:
        if self._is_taken_over:
            return "this master has been replaced. To follow the cluster: fab attach"
        return (
            f"the master's key is refused by {fold(sorted(self._refused))}, so it may have been "
            "replaced, and starts no trials. Run: fab launch"
        )
