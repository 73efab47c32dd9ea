"""What acts on chosen nodes and changes no sweep: commands, copies, tunnels and host files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from clustertool.config.command import read_node_command
from clustertool.errors import ClusterToolError, InputError, NodeError
from clustertool.model.node import Inspection, Node
from clustertool.model.node_results import CommandResult, NodeResult
from clustertool.nodes.group import OnOutput
from clustertool.nodes.hostfiles import host_files
from clustertool.nodes.protocol import VISITED
from clustertool.nodes.provision import Provisioner
from clustertool.nodes.selection import Hosts
from clustertool.nodes.ship.key_check import check_folder
from clustertool.providers import open_bucket
from clustertool.providers.base import Provider
from clustertool.ssh import transfer
from clustertool.ssh.forward import forward
from clustertool.store.result_folders import node_folder


def run(
    provider: Provider,
    command: str,
    hosts: Hosts,
    timeout_s: float | None,
    on_output: OnOutput | None,
    on_result: Callable[[CommandResult], None] | None,
) -> list[CommandResult]:
    context, parsed = provider.context, read_node_command(command)
    nodes = provider.select(hosts)
    deployment = replace(context.deployment(), nodes=provider.nodes())
    provisioner = Provisioner(deployment, context.state, context.hosting.secrets(), open_bucket)
    group = context.node_group()
    return group.run(nodes, parsed, provisioner.environment, timeout_s, on_output, on_result)


def put(
    provider: Provider, local: str | os.PathLike[str], remote: str, hosts: Hosts
) -> list[NodeResult[str]]:
    source = Path(os.path.abspath(os.path.expanduser(local)))
    if not local or not source.exists():
        raise InputError(f"`{local}` does not exist on this machine.")
    check_folder(provider.context.config, source)
    nodes, group = provider.select(hosts), provider.context.node_group()
    home = provider.context.deployment().home

    def copy(node: Node) -> str:
        return transfer.put(group.link(node), source, remote, f"{home}/nodes/{node.name}/{VISITED}")

    return group.each(nodes, copy)


def get(provider: Provider, remote: str, root: Path, hosts: Hosts) -> list[NodeResult[list[Path]]]:
    nodes, group = provider.select(hosts), provider.context.node_group()
    label = provider.context.deployment().label

    def copy(node: Node) -> list[Path]:
        link = group.link(node)
        return transfer.get(link, remote, node_folder(root, node.name, label, remote))

    return group.each(nodes, copy)


def forward_port(
    provider: Provider,
    host: str,
    port: int,
    local_port: int,
    on_error: Callable[[NodeError], None] | None,
) -> contextlib.AbstractContextManager[int]:
    node, group = _one_node(provider, host), provider.context.node_group()
    try:
        group.link(node)
    except NodeError as error:
        raise ClusterToolError(f"{node.name}: {error}") from None
    report = on_error or (lambda _: None)
    return forward(lambda: group.link(node).tunnel("localhost", port), local_port, report)


def ssh_command(provider: Provider, host: str) -> list[str]:
    target = _one_node(provider, host).target
    return ["ssh", *target.arguments(), "--", target.host]


def write_host_files(provider: Provider, folder: Path) -> tuple[list[Path], dict[str, str]]:
    nodes = provider.select("all")
    seen = provider.context.node_group().inspect(nodes, addresses=True)
    files = host_files([(node, look) for node, look in seen if isinstance(look, Inspection)])
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    missing = {node.name: str(look) for node, look in seen if isinstance(look, Exception)}
    return [folder / name for name in files], missing


def _one_node(provider: Provider, host: str) -> Node:
    nodes = provider.select(host)
    if len(nodes) > 1:
        raise InputError(f"--hosts {host} is {len(nodes)} nodes. Name one, as in {nodes[0].name}.")
    return nodes[0]
