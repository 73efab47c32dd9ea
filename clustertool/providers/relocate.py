"""Give a cluster that this machine knows to the folder that its project has moved to."""

from __future__ import annotations

from pathlib import Path

from msgspec.structs import replace

from clustertool.errors import DamagedStateError
from clustertool.model.node import Node
from clustertool.model.outcomes import Attached
from clustertool.providers.context import Context
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import origin_of, project_folder
from clustertool.store.ownership import other_owner


def take_from_folder(context: Context) -> Attached | None:
    """If the cluster here belongs to another folder, it is this one's from now on."""
    try:
        if not other_owner(context.state.read(), context.config):
            return None
    except DamagedStateError:
        return None
    with context.state.locked():
        known = context.state.read_or_create(context.config)
        before = known.origin or origin_of(known.config)
        context.state.write(relocated(known, context))
    state = "running" if known.launched else "stopped"
    notes = [f"It no longer belongs to {before.folder}."]
    return Attached(
        known.id, str(before), "", state, len(known.nodes) * known.launched, notes=notes
    )


def relocated(known: Deployment, context: Context) -> Deployment:
    """Files that lay in the project, such as an SSH key, have come along."""
    config, old = context.config, Path(known.config.file or known.config.workdir).parent

    def moved(path: str | None) -> str | None:
        if path and Path(path).is_relative_to(old):
            new = Path(project_folder(config), Path(path).relative_to(old))
            return str(new) if new.exists() else path
        return path

    def node(one: Node) -> Node:
        target = replace(one.target, key=moved(one.target.key), config=moved(one.target.config))
        return one if known.config.capabilities.on_this_machine else replace(one, target=target)

    ssh = known.config.ssh
    ssh = replace(ssh, key=moved(ssh.key), config=moved(ssh.config))
    return replace(
        known,
        config=replace(known.config, file=config.file, workdir=config.workdir, ssh=ssh),
        nodes=list(map(node, known.nodes)),
        former=list(map(node, known.former)),
        supervisor_node=known.supervisor_node and node(known.supervisor_node),
        former_masters=list(map(node, known.former_masters)),
        origin=origin_of(config),
    )
