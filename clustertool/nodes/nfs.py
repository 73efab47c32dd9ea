"""Mount the shared storage, and check that it is shared. EFS and `shared.nfs` go the same way."""

from __future__ import annotations

import contextlib
import secrets

from clustertool.errors import NodeError
from clustertool.model.node import Node
from clustertool.model.node_results import Mount
from clustertool.nodes.group import NodeGroup
from clustertool.nodes.scripts import run_script, script
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment

OPTIONS = "nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport"
NEW_SERVER_S = 180  # an EFS mount target may not answer for a minute or two after it is made
OLD_SERVER_S = 5
INSTALL_S = 1800
LOOK_S = 60


def mount(link: Link, deployment: Deployment, node: Node, may_cover: bool) -> Mount:
    assert node.nfs
    text = mount_script(deployment, node.nfs, may_cover)
    doing = f"mount {node.nfs} at {deployment.config.shared}"
    said = run_script(link, text, doing, INSTALL_S).split()
    return Mount("kept" in said, "covered" in said)


def mount_script(deployment: Deployment, export: str, may_cover: bool, is_new: bool = False) -> str:
    """With `is_new`, the server gets as long to answer as EFS always does."""
    config = deployment.config
    assert config.shared
    return f"point={remote_path(config.shared)}\n" + script(
        "system.sh",
        "mount_nfs.sh",
        source=export,
        options=OPTIONS,
        folder=deployment.label,
        may_cover=may_cover,
        owns_root=config.file_system == "create",
        patience_s=NEW_SERVER_S if config.file_system or is_new else OLD_SERVER_S,
    )


def check_sharing(
    group: NodeGroup, deployment: Deployment, nodes: list[Node], folder: str | None = None
) -> dict[str, str]:
    """The first node writes, and the others read. Returns the problems, by node."""
    # A new name each time: NFS remembers for half a minute that a file was missing.
    token = secrets.token_hex(8)
    path = remote_path(f"{folder or deployment.storage}/.check-{token}")

    def run(node: Node, text: str, doing: str) -> str:
        return run_script(group.link(node), text, f"{doing} {deployment.config.shared}", LOOK_S)

    def read(node: Node) -> None:
        doing = f"read what {nodes[0].name} wrote in"
        if run(node, f"cat {path}", doing) != token:
            raise NodeError(f"it reads something other than {nodes[0].name} wrote")

    results = group.each(nodes[:1], lambda node: run(node, f"printf {token} >{path}", "write in"))
    if nodes and not results[0].error:
        try:
            return {r.node: r.error for r in group.each(nodes[1:], read) if r.error}
        finally:
            with contextlib.suppress(NodeError):
                run(nodes[0], f"rm -f {path}", "write in")
    return {result.node: str(result.error) for result in results}
