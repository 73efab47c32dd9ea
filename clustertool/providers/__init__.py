"""The registry of providers. Each is imported only when it is used, since some load slowly."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

from clustertool.nodes.ship.data_versions import Source, version_of_source

if TYPE_CHECKING:
    from clustertool.config.cluster_file import ClusterConfig
    from clustertool.providers.base import Provider
    from clustertool.ssh.logins import Keyring

# Any other is a cloud, which config/providers.py lists and its folder provides.
_CLASSES = {
    "local": "clustertool.providers.local.provider:LocalProvider",
    "ssh": "clustertool.providers.ssh:SshProvider",
    "slurm": "clustertool.providers.slurm:SlurmProvider",
}


def provider_class(name: str) -> type[Provider]:
    place = _CLASSES.get(name, f"clustertool.providers.{name}.provider:PROVIDER")
    found: type[Provider] = pkgutil.resolve_name(place)
    return found


def provider_for(config: ClusterConfig, keyring: Keyring) -> Provider:
    return provider_class(config.provider)(config, keyring, open_bucket)


def open_bucket(url: str) -> Source:
    """`data` may lie in S3 whatever the provider."""
    from clustertool.providers.aws.resources.s3 import open_s3

    return open_s3(url)


def bucket_version(url: str) -> str:
    return version_of_source(open_bucket(url))
