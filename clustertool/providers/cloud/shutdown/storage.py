"""What `shutdown` does with the shared storage, short of removing a file system."""

from __future__ import annotations

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import NodeError
from clustertool.model.node import Node
from clustertool.model.node_results import problem_of
from clustertool.nodes.protocol import CheckMount
from clustertool.nodes.scripts import run_script, script
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.cost import storage_text
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.ssh.commands import remote_path
from clustertool.util.deadline import attempt


def delete_our_folder(context: CloudContext, master: Node | None) -> dict[str, str]:
    """On storage that is the user's, that folder is all that we made. Returns the leftovers."""
    limit_s = context.config.timeouts.launch_s
    kept, cause = attempt(limit_s, lambda: _delete(context, master))
    return {"storage": f"its folder was not deleted: {cause}"} if kept is None else kept


def _delete(context: CloudContext, master: Node | None) -> dict[str, str]:
    cache = context.account.cache
    if context.config.file_system == "create" or not (master or (cache and cache.spec)):
        return {}
    folder = context.deployment().storage
    if not master:
        return {folder: "no master runs to delete it. First: fab launch --workers 0"}
    group, path = context.node_group(), remote_path(folder)

    def run(text: str, doing: str) -> None:
        run_script(group.link(master), script("system.sh") + text, doing)

    try:
        group.agent(master).call(CheckMount(context.config.shared or ""))
        # Or it would make the folder again.
        run("as_root systemctl stop clustertool-supervisor", "stop the supervisor")
        if problem := problem_of(group.clean([master], [folder])[0]):
            return {folder: problem}
        # The folder above may be root's, so that ours was only emptied.
        run(f"[ ! -e {path} ] || as_root rmdir {path}", "delete it")
    except NodeError as error:
        return {folder: str(error)}
    return {}


def kept_storage_text(
    cloud: Cloud, config: ClusterConfig, identity: ClusterIdentity, is_stale: bool, limit_s: float
) -> list[str]:
    deletion = "fab shutdown --delete-storage"
    kept, _ = attempt(limit_s, lambda: cloud.file_system(identity))
    if kept and not kept.is_deleting:
        lines = [f"Kept: {storage_text(cloud, kept.id, kept.bytes)}"]
    elif config.file_system != "create":
        place = config.nfs or config.file_system
        lines = [f"The trials' files are kept in {identity.name}-{identity.id} on {place}."]
        deletion = f"fab launch --workers 0, then {deletion}"
    else:
        return []
    if is_stale:
        lines.append(
            "The results here may lack the last trials. To get those: fab results --collect"
        )
    return [
        *lines,
        "To bring files here: fab fetch --collect. To work with them: fab launch. "
        f"To delete them: {deletion}",
    ]
