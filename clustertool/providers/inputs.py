"""What is refused before anything starts, on any provider."""

from __future__ import annotations

import os

from clustertool.config.cluster_file import DataFolder
from clustertool.errors import InputError
from clustertool.nodes.ship.data_versions import list_without_keys
from clustertool.nodes.ship.workdir import Entry, list_workdir
from clustertool.providers.context import Context
from clustertool.supervisor.notify.send import check_addresses


def check_inputs(context: Context) -> list[Entry]:
    """Returns the files to ship."""
    config = context.config
    context.check_provider()
    for name in config.secrets:
        if name not in context.hosting.secrets():
            raise InputError(f"{config.file}: `secrets` names {name}, which is not set. Export it.")
    check_addresses(config, context.hosting.secrets() if config.notify.names else {})
    for data in config.data:
        is_needed = data.is_here and not _has_master_a_copy(context, data)
        if is_needed and not os.path.exists(data.source):
            raise InputError(
                f"{data.where}: {data.source} does not exist on this machine. "
                "For a folder on the nodes, write node:/folder."
            )
        if is_needed and not (config.capabilities.on_this_machine or context.is_launched):
            list_without_keys(data, config)  # as each upload does, but before anything is rented
    files = list_workdir(config)
    for link in (entry for entry in files if entry.kind == "link"):
        for data in config.data:
            if data.path.startswith(f"{link.path}/"):
                raise InputError(
                    f"{data.where}: `{data.path}` lies behind the link `{link.path}` in the "
                    "workdir. Name that link in .gitignore, or give another path."
                )
    return files


def _has_master_a_copy(context: Context, data: DataFolder) -> bool:
    """A colleague may have no other. But a source that was changed here means other data."""
    config, known = context.config, context.state.read()
    if not (config.supervisor == "master" and known and known.launched):
        return False
    earlier = known.config.data if known.config.workdir == config.workdir else ()
    return not any(
        one.path == data.path and one.source != data.source and os.path.exists(one.source)
        for one in earlier
    )
