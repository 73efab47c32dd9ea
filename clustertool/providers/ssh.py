"""The `ssh` provider: machines that the user already has."""

from __future__ import annotations

from clustertool.errors import InputError
from clustertool.model.node import Node
from clustertool.providers.base import Template
from clustertool.providers.hosts.provider import HostsProvider
from clustertool.providers.hosts.resolve import listed_nodes

_CLUSTER_FILE = """\
# Your own machines. Each trial gets a GPU that nobody is using, or a node that has none.
name: {name}
provider: ssh
hosts: {hosts}  # whatever `ssh HOST` reaches; the first is the master
{activate}
# setup: [{install}]  # once a node, after `activate`
# shared: {{path: /nfs/me/runs}}  # a folder that all nodes see, so a trial can resume on another
# data: {{data: "node:/nfs/datasets"}}  # appears as ./data in every trial
"""


class SshProvider(HostsProvider):
    template = Template(_CLUSTER_FILE, ("gpu[01-02].example",), "Name your machines.")

    def plan_nodes(self, workers: int | None) -> list[Node]:
        if workers is not None:
            raise InputError("--workers has no meaning on `ssh`. Edit `hosts` in the cluster file.")
        return listed_nodes(self.context)

    def location(self, path: str) -> str:
        return f"{path} on the nodes"
