"""The providers that a cluster file may name, and what each can do."""

from __future__ import annotations

from clustertool.model.capabilities import Capabilities

CAPABILITIES = {
    "local": Capabilities(scales=True, on_this_machine=True),
    "ssh": Capabilities(uses_own_logins=True),
    "aws": Capabilities(scales=True, rents_nodes=True, tags_resources=True, caches_data=True),
    "slurm": Capabilities(uses_own_logins=True, queues_jobs=True),
}
