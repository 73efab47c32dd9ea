"""Stop the supervisor and all that runs on the nodes. No step here depends on our state."""

from __future__ import annotations

import contextlib
from pathlib import Path

from msgspec import Struct

from clustertool.errors import ClusterToolError, NodeError
from clustertool.nodes.access import Access, call
from clustertool.nodes.group import this_process
from clustertool.nodes.protocol import StopAll
from clustertool.providers.hosts.base import HostSet
from clustertool.providers.hosts.discovery import SeenCluster, find_clusters, on_each
from clustertool.providers.hosts.shutdown.master import find_masters, revoke_keys, stop_masters
from clustertool.providers.hosts.shutdown.scope import ShutdownScope
from clustertool.store.cluster_state import StateFolder
from clustertool.store.origin import origin_of
from clustertool.supervisor.client import supervisor_daemon
from clustertool.supervisor.daemon import Daemon, StillRunningError
from clustertool.util import deadline
from clustertool.util.progress import progress


class Stopped(Struct):
    ours: list[SeenCluster] = []
    others: list[SeenCluster] = []
    unreached: dict[str, str] = {}  # by node: why it is not known what runs there
    failed: dict[str, str] = {}  # by node or process: why it may still run
    notes: list[str] = []

    @property
    def is_anothers(self) -> bool:
        """Then a state folder that cannot be read may be that one's too, and its supervisor."""
        return any(one.running_on for one in self.others) and not self.ours


def stop_work(hosts: HostSet, scope: ShutdownScope) -> Stopped:
    """The cluster that our state knows, and any that this machine launched from this folder."""
    config, state, known, grace_s = (
        hosts.context.config,
        hosts.context.state,
        scope.known,
        scope.grace_s,
    )
    find_nodes = hosts.busy_finder(scope.nodes, has_agent=scope.is_certain)
    stopped, origin = Stopped(), origin_of(config)
    if known:
        stopped.failed |= stop_daemon(supervisor_daemon(state))
    progress.begin("looking at what runs on the nodes")
    found, stopped.unreached = find_clusters(config, find_nodes())
    for one in found:
        (stopped.ours if one.is_ours(origin, known) else stopped.others).append(one)
    if not known and not stopped.is_anothers:
        stopped.failed |= stop_daemon(supervisor_daemon(state))
    for one in stopped.ours:
        if one.running_on and one.record and one.record.state not in ("", str(state.path)):
            stopped.failed |= _stop_elsewhere(StateFolder(Path(one.record.state)), one.id)
    # Also those that seemed idle: a supervisor may have started something before it was stopped.
    ids = {one.id for one in stopped.ours}
    if known and known.id not in {one.id for one in found}:
        ids.add(known.id)
    masters = find_masters(config, scope, stopped.ours, ids)
    skipped = scope.forget | stopped.unreached.keys()
    stopped.failed |= stop_masters(hosts.context, masters, skipped, stopped.notes)

    def stop(node: Access) -> None:
        poll_s = config.job_poll_s
        stop_all = StopAll(grace_s, this_process(), poll_s)
        patience_s = 2 * (grace_s + poll_s) + hosts.stop_patience_s
        survivors = [pid for one in ids for pid in call(node, one, stop_all, patience_s)]
        if survivors:
            raise NodeError(f"survived KILL: pid {', '.join(map(str, survivors))}")

    progress.begin("stopping processes")
    nodes = [node for node in find_nodes() if node.name not in stopped.unreached]
    stopped.failed |= on_each(config, nodes, stop)[1]
    answering = [node for node in scope.nodes if node.name not in stopped.unreached]
    stopped.failed = revoke_keys(hosts.context, masters, answering) | stopped.failed
    for name in stopped.unreached if masters else ():
        is_master = any(master.node.name == name for master in masters)
        left = "the supervisor, with its secrets and key" if is_master else "the cluster's key"
        stopped.unreached[name] = f"{stopped.unreached[name].rstrip('.')}. It may keep {left}"
    return stopped


def stop_daemon(daemon: Daemon) -> dict[str, str]:
    """Returns the problem, if it may still run."""
    try:
        daemon.kill()
        try:  # its files tell of one that is being started, or that runs on another machine
            deadline.from_disk(daemon.name, daemon.stop)
        except StillRunningError:
            raise
        except (ClusterToolError, OSError):
            daemon.kill()
    except StillRunningError as error:
        return {daemon.name: str(error)}
    return {}


def _stop_elsewhere(state: StateFolder, cluster_id: str) -> dict[str, str]:
    """It was launched under another $CLUSTERTOOL_HOME, whose supervisor would start more trials."""
    with contextlib.suppress(ClusterToolError, OSError):
        if theirs := deadline.from_disk(state.path, state.read):
            if theirs.id != cluster_id:
                return {}
            deadline.from_disk(state.path, lambda: state.mark_stopped(theirs))
    return stop_daemon(supervisor_daemon(state))
