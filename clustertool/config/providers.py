"""The providers that a cluster file may name, and what each can do."""

from __future__ import annotations

import dataclasses
import re

from clustertool.config import aws
from clustertool.config.cloud import CloudSyntax, one_matching
from clustertool.config.item import Item
from clustertool.errors import InputError
from clustertool.model.capabilities import Capabilities

# A line here registers a cloud. Its code is `PROVIDER` in providers/NAME/provider.py.
CLOUDS: dict[str, CloudSyntax] = {"aws": aws.SYNTAX}

_ANY_CLOUD = Capabilities(scales=True, rents_nodes=True, tags_resources=True, caches_data=True)
_OTHERS = {
    "local": Capabilities(scales=True, on_this_machine=True),
    "ssh": Capabilities(uses_own_logins=True),
    "slurm": Capabilities(uses_own_logins=True, queues_jobs=True),
}


def provider_for_flags(provider: str | None, hosts: str | None, region: str | None) -> str:
    """The one that the flags of `init` name or imply."""
    chosen = "ssh" if hosts else "aws" if region else "local"
    if provider is not None:
        flag = Item(provider, "the command line", "--provider", quoted=True)
        chosen = flag.choice(provider_names(), "")
    with_hosts = [name for name in provider_names() if capabilities_of(name).uses_own_logins]
    with_region = [name for name in provider_names() if capabilities_of(name).rents_nodes]
    for name, value, takers in (("hosts", hosts, with_hosts), ("region", region, with_region)):
        if value is not None and chosen not in takers:
            others = " and ".join(f"`{one}`" for one in takers)
            raise InputError(f"--{name} has no meaning on `{chosen}`. It is for {others}.")
    return chosen


def read_region(cloud: str, flag: Item) -> str:
    """One, or several with commas between them, as a cluster file writes that."""
    named = (
        dataclasses.replace(flag, value=name) for name in re.split(r"[,\s]+", flag.text().strip())
    )
    regions = list(
        dict.fromkeys(filter(None, (one_matching(one, *CLOUDS[cloud].region) for one in named)))
    )
    if not regions:
        raise flag.wrong(CLOUDS[cloud].region[1])
    return regions[0] if len(regions) == 1 else f"[{', '.join(regions)}]"


def provider_names() -> tuple[str, ...]:
    return (*_OTHERS, *CLOUDS)


def capabilities_of(provider: str) -> Capabilities:
    return _ANY_CLOUD if provider in CLOUDS else _OTHERS[provider]
