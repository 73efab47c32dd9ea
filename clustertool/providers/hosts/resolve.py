"""From `hosts` in the cluster file to nodes."""

from __future__ import annotations

from clustertool.errors import InputError
from clustertool.model.node import Node
from clustertool.model.ssh_target import Target
from clustertool.providers.context import Context
from clustertool.store.cluster_state import Deployment
from clustertool.util.fanout import fan_out

RESOLVING_THREADS = 16


def listed_nodes(context: Context, known: Deployment | None = None) -> list[Node]:
    """An address takes one `ssh -G` a host, so those from the launch are kept."""
    config, ssh = context.config, context.config.ssh
    addresses = {n.target: n.address for n in (known.nodes if known and known.launched else [])}
    targets = [
        Target(host.host, host.user or ssh.user, host.port, ssh.key, ssh.config)
        for host in config.hosts
    ]
    unknown = [target for target in targets if target not in addresses]
    resolved = fan_out(context.pool.settings, unknown, RESOLVING_THREADS)
    if resolved and sum(isinstance(one, Exception) for one in resolved) == len(targets):
        raise InputError(str(resolved[0]))
    for target, settings in zip(unknown, resolved, strict=True):
        addresses[target] = getattr(settings, "hostname", target.host)
    return [
        Node(
            name=host.name,
            role="worker" if rank else "master",
            rank=rank,
            address=addresses[targets[rank]],
            target=targets[rank],
            slots=config.slots_for(rank) if host.slots is None else host.slots,
            shares_gpus=host.shares_gpus or config.slots_for(rank) is not None,
            gpus=host.gpus,
            nfs=config.nfs,
        )
        for rank, host in enumerate(config.hosts)
    ]
