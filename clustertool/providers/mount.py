"""`setup-nfs`, and the check that ends a launch."""

from __future__ import annotations

from msgspec.structs import replace

from clustertool.errors import InputError
from clustertool.model.node_results import Mount, NodeResult
from clustertool.model.readiness import Readiness
from clustertool.nodes import nfs
from clustertool.nodes.selection import Hosts
from clustertool.providers.context import Control
from clustertool.supervisor import protocol as r


def setup_nfs(control: Control, hosts: Hosts) -> list[NodeResult[Mount]]:
    if not (control.config.nfs or control.config.file_system):
        raise InputError(
            f"`{control.config.name}` has no storage to mount. On `ssh`, name it in the cluster "
            "file, as in `shared: {path: /mnt/shared, nfs: 10.0.0.5:/export}`."
        )
    nodes, group, deployment = control.select(hosts), control.node_group(), control.deployment()
    results = group.each(nodes, lambda n: nfs.mount(group.link(n), deployment, n, may_cover=True))
    mounted = [node for node, result in zip(nodes, results, strict=True) if result.value]
    problems = nfs.check_sharing(group, deployment, mounted)
    if control.is_launched and mounted:
        control.hosting.client.tell(r.Configure())  # nodes that were refused trials are tried again
    return [
        NodeResult(o.node, error=problems[o.node]) if o.node in problems else o for o in results
    ]


def with_sharing_checked(control: Control, nodes: list[Readiness]) -> list[Readiness]:
    if not (control.config.nfs or control.config.file_system):
        return nodes
    ready = {node.node for node in nodes if node.ready}
    checked = [node for node in control.nodes() if node.name in ready]
    problems = nfs.check_sharing(control.node_group(), control.deployment(), checked)
    return [
        replace(n, stage=problems[n.node], ready=False) if n.node in problems else n for n in nodes
    ]
