"""`shutdown_when_done` on one of the user's own hosts: the master cleans up after itself.

Each step is safe to repeat. The service goes last, so after a crash it is all done again.
"""

from __future__ import annotations

import logging
import time

from clustertool.nodes.cluster_key.key import ClusterKey
from clustertool.nodes.group import NodeGroup
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.supervisor.hosting.secrets_file import SecretsFile
from clustertool.supervisor.hosting.store_transfer import CLOSING
from clustertool.supervisor.hosting.user_service import remove_own_service
from clustertool.util.deadline import BestEffort

REMOVAL_S = 60.0

log = logging.getLogger(__name__)


def clean_up(state: StateFolder) -> None:
    """The store stays, for the user's machine to take."""
    deployment, steps = state.read(), BestEffort()
    assert deployment
    limit_s = deployment.config.timeouts.launch_s
    steps.within(limit_s, "The secrets were not deleted", SecretsFile(deployment.label).delete)
    if (state.path / CLOSING).exists():  # else `fab` did it, and the nodes may be in use again
        _leave_nodes(deployment, steps)
        (state.path / CLOSING).unlink(missing_ok=True)
    for warning in steps.warnings:
        log.warning("shutdown_when_done: %s To finish: fab shutdown", warning)
    remove_own_service(deployment.label)
    time.sleep(REMOVAL_S)  # until that ends us: a process that exits is started again


def _leave_nodes(deployment: Deployment, steps: BestEffort) -> None:
    timeouts, master = deployment.config.timeouts, deployment.supervisor_node
    assert master
    pool = Pool(Keyring(cluster=deployment.label), timeouts.connect_s, timeouts.silence_s)

    def clean() -> dict[str, str]:
        results = NodeGroup(pool, deployment).clean(deployment.nodes, [])
        return {result.node: result.error for result in results if result.error}

    def revoke() -> dict[str, str]:
        return ClusterKey(pool, deployment, master).revoke(deployment.nodes)

    for failure, step in (("was not cleaned", clean), ("keeps the cluster's key", revoke)):
        problems = steps.within(timeouts.launch_s, f"Some node {failure}", step) or {}
        steps.warnings += [f"{node} {failure}: {why}." for node, why in problems.items()]
    pool.close()
