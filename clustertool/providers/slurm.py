"""The `slurm` provider: its one node is the login node, whose slots are the cap on jobs."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from clustertool.errors import InputError, NodeError
from clustertool.model.check import FAILED, OK, Check
from clustertool.model.node import Node
from clustertool.model.readiness import Readiness
from clustertool.nodes.agent import Agent
from clustertool.nodes.examine import Facts
from clustertool.nodes.protocol import CheckSbatch
from clustertool.providers.base import OnReadiness, Template
from clustertool.providers.hosts.provider import HostsProvider
from clustertool.providers.hosts.resolve import listed_nodes
from clustertool.store.cluster_state import Deployment

_CLUSTER_FILE = """\
# A Slurm site. Each trial is one job.
name: {name}
provider: slurm
hosts: {hosts}  # the login node, as you would give it to ssh
slurm:
  gpus: 1  # for each job
  time: 4h
  # partition: gpu
  # account: my-lab
{activate}
# shared: {{path: /scratch/me}}  # for the trials' files, in place of your home
"""
_INSTEAD = {
    "kill-python": "To stop this cluster's jobs: fab cancel, or fab shutdown",
    "list-idle-instances": "For Slurm's idle nodes: fab run-command --command 'sinfo -t idle'",
    "get-hosts": "Slurm chooses each job's nodes, and a trial with `nodes` gets a hostfile.",
    "setup-nfs": "The site mounts its storage. Name a folder on it under `shared.path`.",
}


class SlurmProvider(HostsProvider):
    template = Template(_CLUSTER_FILE, ("me@login.example",), "Name your login node.")
    unsupported = _INSTEAD
    stop_patience_s = 300.0  # beyond the agent's own deadline for cancelling jobs

    def plan_nodes(self, workers: int | None) -> list[Node]:
        if workers is not None:
            raise InputError("--workers has no meaning on `slurm`. Edit `slurm.max_jobs`.")
        return listed_nodes(self.context)

    def location(self, path: str) -> str:
        return f"{path} on the login node"

    def launch(
        self, workers: int | None, on_change: OnReadiness, wait_for_checks: bool, backup: str
    ) -> list[Readiness]:
        nodes = super().launch(workers, on_change, wait_for_checks, backup)
        if nodes[0].ready:
            check = self._try_a_job(self.context.node_group().agent(self.nodes()[0]))
            if check.result == FAILED:
                return [replace(nodes[0], stage=check.detail, ready=False)]
        return nodes

    def check_nodes(self, deployment: Deployment, seen: Mapping[Node, Facts]) -> list[Check]:
        return super().check_nodes(deployment, seen) + [
            self._try_a_job(Agent(self.context.pool, deployment, login, is_passing=True))
            for login, facts in seen.items()
            if "agent" in facts
        ]

    def _try_a_job(self, login: Agent) -> Check:
        """Whether sbatch would take one, now or later, and its words. Nothing is submitted."""
        options = self.context.config.slurm
        assert options
        try:
            return Check("slurm", OK, login.call(CheckSbatch(options.arguments())))
        except NodeError as error:
            return Check("slurm", FAILED, str(error))
