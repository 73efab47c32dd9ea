"""`setup-nfs`: mount the shared storage where it is missing."""

from __future__ import annotations

from clustertool.errors import InputError
from clustertool.model.node_results import Mount, NodeResult
from clustertool.nodes import nfs
from clustertool.nodes.selection import Hosts
from clustertool.providers.base import Provider
from clustertool.supervisor import protocol as r


def setup_nfs(provider: Provider, hosts: Hosts) -> list[NodeResult[Mount]]:
    context = provider.context
    if not (context.config.nfs or context.config.file_system):
        raise InputError(
            f"`{context.config.name}` has no storage to mount. On `ssh`, name it in the cluster "
            "file, as in `shared: {path: /mnt/shared, nfs: 10.0.0.5:/export}`."
        )
    nodes, group, deployment = provider.select(hosts), context.node_group(), context.deployment()
    results = group.each(nodes, lambda n: nfs.mount(group.link(n), deployment, n, may_cover=True))
    mounted = [node for node, result in zip(nodes, results, strict=True) if result.value]
    problems = nfs.check_sharing(group, deployment, mounted)
    if context.is_launched and mounted:
        context.hosting.client.ask(r.Configure())  # nodes that were refused trials are tried again
    return [
        NodeResult(o.node, error=problems[o.node]) if o.node in problems else o for o in results
    ]
