"""What a shutdown is to stop, as far as our state can still tell."""

from __future__ import annotations

import contextlib
import os

from msgspec import Struct
from msgspec.structs import replace

from clustertool.errors import ClusterToolError, InputError, suggest
from clustertool.model.node import Node
from clustertool.model.plan import DEFAULT_GRACE_S
from clustertool.model.sweeps import SweepRecord
from clustertool.providers.hosts.context import HostsContext
from clustertool.providers.hosts.join import follow_relaunch, last_master
from clustertool.providers.hosts.resolve import listed_nodes
from clustertool.providers.hosts.shutdown.best_effort import ShutdownSteps
from clustertool.store.cluster_state import Deployment
from clustertool.util import deadline
from clustertool.util.progress import progress

LOCK_S = 20.0
SUPERVISOR_S = 30.0


class ShutdownScope(Struct, frozen=True, kw_only=True):
    """As it was before anything was stopped."""

    delete_storage: bool
    forget: frozenset[str]  # the nodes that are gone for good
    known: Deployment | None = None
    nodes: list[Node] = []  # those to visit
    is_replica_stale: bool = False  # the supervisor is on a node, and does not answer
    # From the store:
    has_store: bool = False
    sweeps: list[SweepRecord] = []
    unfinished: int = 0
    reached: set[str] = set()  # the nodes that we have logged in to
    used: set[str] = set()  # those that may have a trial's files

    @property
    def was_running(self) -> bool:
        return bool(self.known and self.known.launched)

    @property
    def is_certain(self) -> bool:
        """Whether we know which nodes have anything of ours."""
        return bool(self.known and self.has_store and self.known.nodes + self.known.former)

    @property
    def grace_s(self) -> float:
        return max((sweep.plan.stop_grace_s for sweep in self.sweeps), default=DEFAULT_GRACE_S)


def read_scope(
    context: HostsContext,
    steps: ShutdownSteps,
    asked: ShutdownScope,
    lock: contextlib.ExitStack | None,
) -> ShutdownScope:
    """It tries to enter the state's lock in `lock`. None means that the caller holds it."""
    state = context.state

    def read() -> Deployment | None:
        state.check_not_lost()
        return state.read()

    known = steps.on_state("Could not read the state", read)
    if known and lock:
        progress.begin("waiting for other commands on this cluster")
        steps.within(
            LOCK_S + deadline.FILE_S,
            "It went on without the lock",
            lambda: lock.enter_context(state.locked(wait_s=LOCK_S)),
        )
        known = steps.on_state("Could not read the state", read)
    if last_master(known):
        deadline.attempt(SUPERVISOR_S, lambda: follow_relaunch(context))
        known = steps.on_state("Could not read the state", read) or known
    is_stale = False
    if known and known.hosted_on:
        progress.begin("asking the supervisor")
        takeovers, _ = deadline.attempt(SUPERVISOR_S, lambda: _catch_up(context))
        known = steps.on_state("Could not read the state", read) or known
        known.takeovers, is_stale = max(known.takeovers, takeovers or 0), takeovers is None
    scope = replace(asked, known=known, is_replica_stale=is_stale)
    if known:
        stored = steps.on_state("Could not read the store", lambda: with_store(context, scope))
        scope = stored or scope
    try:
        listed = listed_nodes(context, known)
    except ClusterToolError:
        if not (known and known.former + known.nodes):
            raise
        listed = []
    return replace(scope, nodes=_nodes_to_visit(scope, listed))


def _catch_up(context: HostsContext) -> int:
    """Returns the master's count of takeovers: another machine may have launched it since."""
    if failure := context.hosting.refresh():
        raise failure
    return context.hosting.deployed().takeovers


def with_store(context: HostsContext, scope: ShutdownScope) -> ShutdownScope:
    known = scope.known
    masters = [*filter(None, [known.supervisor_node]), *known.former_masters] if known else []
    with context.store() as store:
        unfinished, sweeps = sum(store.unfinished().values()), store.sweeps()
        kept = (sweep.name for sweep in sweeps if not sweep.files_deleted)
        return replace(
            scope,
            has_store=True,
            sweeps=sweeps,
            unfinished=unfinished,
            used={attempt.node for name in kept for attempt in store.attempts(name)},
            reached=store.reached() | {node.name for node in masters},
        )


def _nodes_to_visit(scope: ShutdownScope, listed: list[Node]) -> list[Node]:
    """`listed` are those that the cluster file has now."""
    known = scope.known
    stored = known.former_masters + known.former + known.nodes if known else []
    nodes = {node.name: node for node in stored}
    for node in listed:
        if node.name in nodes and _has_moved(nodes[node.name]):
            nodes[node.name] = replace(nodes[node.name], target=node.target)
        elif scope.delete_storage or not scope.is_certain:
            nodes.setdefault(node.name, node)
    for name in sorted(scope.forget - nodes.keys()) if scope.is_certain else ():
        raise InputError(f"--forget: there is no node `{name}`. {suggest(name, nodes)}")
    wanted = set(nodes)
    if known and scope.is_certain and not scope.delete_storage:
        # A node may have been reached an instant before that could be recorded.
        wanted = scope.reached | {node.name for node in known.nodes if known.launched}
    return [node for name, node in nodes.items() if name in wanted - scope.forget]


def _has_moved(node: Node) -> bool:
    """Its key or its SSH configuration has, with the project."""
    return not all(map(os.path.exists, filter(None, (node.target.key, node.target.config))))
