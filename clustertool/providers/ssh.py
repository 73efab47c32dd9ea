"""Machines that the user already has: the hosts of `ssh`, or the login node of `slurm`."""

from __future__ import annotations

import contextlib

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.model.node import Node
from clustertool.model.ssh_target import Target
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment
from clustertool.util.fanout import fan_out

RESOLVING_THREADS = 16


class OwnHosts:
    def __init__(self, config: ClusterConfig, pool: Pool) -> None:
        self._config = config
        self._pool = pool

    def plan(self, workers: int | None) -> list[Node]:
        if workers is not None and self._config.slurm:
            raise InputError("--workers has no meaning on `slurm`. Edit `slurm.max_jobs`.")
        if workers is not None:
            raise InputError("--workers has no meaning on `ssh`. Edit `hosts` in the cluster file.")
        return self._nodes({})

    def _nodes(self, addresses: dict[Target, str]) -> list[Node]:
        config, ssh = self._config, self._config.ssh
        targets = [
            Target(host.host, host.user or ssh.user, host.port, ssh.key, ssh.config)
            for host in config.hosts
        ]
        unknown = [target for target in targets if target not in addresses]
        resolved = fan_out(self._pool.settings, unknown, RESOLVING_THREADS)
        if sum(isinstance(settings, Exception) for settings in resolved) == len(targets):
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

    def create(self, workers: int | None) -> list[Node]:
        return self.plan(workers)

    def running(self, deployment: Deployment | None) -> list[Node]:
        """An address takes one `ssh -G` a host, so those from the launch are kept."""
        known = deployment.nodes if deployment and deployment.launched else []
        return self._nodes({node.target: node.address for node in known})

    def visit(self, nodes: list[Node]) -> contextlib.AbstractContextManager[list[Node]]:
        return contextlib.nullcontext(nodes)

    def release(self, delete_storage: bool) -> None:
        """The machines are the user's, and stay as they are."""

    def location(self, path: str) -> str:
        return f"{path} on the {'login node' if self._config.slurm else 'nodes'}"
