"""What `doctor` and `status` say of a master on machines that exist already."""

from __future__ import annotations

import contextlib

from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.check import FAILED, OK, Check
from clustertool.model.node import Node
from clustertool.model.text import counted
from clustertool.nodes.cluster_key.key import ClusterKey
from clustertool.nodes.cluster_key.problems import NAME
from clustertool.nodes.diagnosis import folded
from clustertool.providers.context import Context
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.hosting.user_service import check_service
from clustertool.supervisor.protocol import GetNodes


def check_master(context: Context, deployment: Deployment, answering: list[Node]) -> list[Check]:
    """A node that does not answer has its line already."""
    master = next((node for node in answering if node.role == "master"), None)
    if context.config.supervisor != "master" or not master:
        return []
    checks: list[Check] = []
    try:
        checks += check_service(context.pool.link(master.target), deployment)
        checks += _check_reach(context, deployment, master, answering)
    except NodeError as error:
        checks.append(Check(master.name, FAILED, str(error)))
    return checks


def _check_reach(
    context: Context, deployment: Deployment, master: Node, nodes: list[Node]
) -> list[Check]:
    others = [node for node in nodes if node != master]
    if not others:
        return []
    is_launched = bool(deployment.hosted_on and deployment.hosted_on.name == master.name)
    problems = ClusterKey(context.pool, deployment, master).check(nodes, is_launched)
    if not problems:
        return [
            Check(NAME, OK, f"{master.name} can log in to {counted(len(others), 'other node')}")
        ]
    return folded({name: [check] for name, check in problems.items()})


def lost_by_master(context: Context) -> dict[str, str]:
    """The nodes that it cannot log in to, and why. From here they may look well."""
    deployment = context.state.read()
    if deployment and deployment.hosted_on:
        with contextlib.suppress(ClusterToolError):  # `status` tells of a silent master itself
            nodes = context.hosting.client.ask(GetNodes())
            return {node.node: node.stage for node in nodes if node.settled and not node.connected}
    return {}
