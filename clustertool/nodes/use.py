"""Ask a node what would be lost with it."""

from __future__ import annotations

from clustertool.model.node import Node
from clustertool.model.scaling import NodeUse
from clustertool.nodes.group import NodeGroup
from clustertool.nodes.protocol import FindUse
from clustertool.store.cluster_state import Deployment

PATIENCE_S = 600.0  # the first walk over a disk that is still loading from its image is slow


def use_of(group: NodeGroup, deployment: Deployment, node: Node) -> NodeUse:
    config = deployment.config
    call = FindUse(config.idle, config.shared or "", deployment.workdir, config.env)
    return group.agent(node).call(call, PATIENCE_S)
