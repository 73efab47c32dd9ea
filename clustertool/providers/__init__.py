"""Providers list, create and remove nodes."""

from __future__ import annotations

import contextlib
from typing import Protocol

from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.node import Node
from clustertool.nodes.ship.data_versions import Source, version_of
from clustertool.providers.local.provider import LocalProvider
from clustertool.providers.ssh import OwnHosts
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment, StateFolder


class Provider(Protocol):
    def plan(self, workers: int | None) -> list[Node]:
        """The nodes that `create` would give, the master first. It starts nothing."""

    def create(self, workers: int | None) -> list[Node]:
        """Make the nodes that are missing."""

    def running(self, deployment: Deployment | None) -> list[Node]:
        """The nodes that commands can be sent to now."""

    def visit(self, nodes: list[Node]) -> contextlib.AbstractContextManager[list[Node]]:
        """Reach these nodes for a moment, to get at their files, even after `release`."""

    def release(self, delete_storage: bool) -> None:
        """Give the nodes back. Nothing of the cluster runs on them any more."""

    def location(self, path: str) -> str:
        """A path on the nodes, as the user would look for it."""


def provider_for(config: ClusterConfig, state: StateFolder, pool: Pool) -> Provider:
    return LocalProvider(config, state) if config.provider == "local" else OwnHosts(config, pool)


def open_bucket(url: str) -> Source:
    """`data` may lie in S3 whatever the provider."""
    from clustertool.providers.aws.resources.s3 import open_s3  # slow to import

    return open_s3(url)


def bucket_version(url: str) -> str:
    entries, _, file = open_bucket(url)
    return version_of(entries, file)
