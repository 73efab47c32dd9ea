"""`shutdown_when_done` on one of the user's own hosts: the master cleans up after itself.

Each step is safe to repeat. The service goes last, so after a crash it is all done again.
"""

from __future__ import annotations

import contextlib
import logging
import time

from clustertool.nodes.cluster_key.key import ClusterKey
from clustertool.nodes.group import NodeGroup
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.supervisor.hosting.leftovers import write_leftovers
from clustertool.supervisor.hosting.secrets_file import SecretsFile
from clustertool.supervisor.hosting.store_transfer import CLOSING
from clustertool.supervisor.hosting.user_service import remove_own_service
from clustertool.util.deadline import attempt

REMOVAL_S = 60.0

log = logging.getLogger(__name__)


def clean_up(state: StateFolder) -> None:
    """The store stays, for the user's machine to take."""
    deployment = state.read()
    assert deployment
    assert deployment.supervisor_node
    _, why = attempt(REMOVAL_S, SecretsFile(deployment.label).delete)
    problems = (
        {deployment.supervisor_node.name: f"the secrets were not deleted: {why}"} if why else {}
    )
    if (state.path / CLOSING).exists():  # else `fab` did it, and the nodes may be in use again
        problems = _leave_nodes(deployment) | problems
        with contextlib.suppress(OSError):  # a full disk must not keep the service
            write_leftovers(state, deployment, problems)
        (state.path / CLOSING).unlink(missing_ok=True)
    for node, problem in problems.items():
        log.warning("shutdown_when_done: %s: %s", node, problem)
    remove_own_service(deployment.label)
    time.sleep(REMOVAL_S)  # until that ends us: a process that exits is started again


def _leave_nodes(deployment: Deployment) -> dict[str, str]:
    """Returns what may be left, by node."""
    timeouts, master = deployment.config.timeouts, deployment.supervisor_node
    assert master
    pool = Pool(Keyring(cluster=deployment.label), timeouts.connect_s, timeouts.silence_s)

    def clean() -> dict[str, str]:
        results = NodeGroup(pool, deployment).clean(deployment.nodes, [])
        return {one.node: f"it was not cleaned: {one.error}" for one in results if one.error}

    def revoke() -> dict[str, str]:
        return ClusterKey(pool, deployment, master).revoke(deployment.nodes)

    problems: dict[str, str] = {}
    for step in (clean, revoke):
        left, why = attempt(timeouts.launch_s, step)
        problems |= {master.name: f"its clean-up was cut short: {why}"} if why else left or {}
    pool.close()
    return problems
