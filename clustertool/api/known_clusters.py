"""The clusters in this machine's state, for when a cluster file no longer leads to them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from clustertool.config.cluster_file import (
    ClusterConfig,
    built_in_cluster,
    find_cluster,
    named_cluster_file,
)
from clustertool.errors import ClusterToolError
from clustertool.store.cluster_state import StateFolder, known_clusters
from clustertool.store.origin import real_path
from clustertool.util import deadline

ClusterFile = str | os.PathLike[str] | None


def find_or_as_launched(named: ClusterFile) -> tuple[ClusterConfig, str]:
    """A file that is invalid, missing or hung must not keep a cluster running.

    The text says so if the file as it was at the launch is used.
    """
    file = named_cluster_file(named)
    try:
        config = deadline.from_disk(file, lambda: find_cluster(named))
    except (ClusterToolError, OSError) as error:
        fault, launched = str(error), launched_from(named)
        if len(launched) != 1:
            raise
    else:
        fault, launched = f"{file} is missing.", [] if config.file else launched_from(named)
        if len(launched) != 1 or _is_launched(config):
            return config, ""
    (config,) = launched
    return config, f"{fault}\nUsing the file as it was when `{config.name}` was launched."


def launched_from(named: ClusterFile) -> list[ClusterConfig]:
    """What the file said when it launched each cluster that still runs."""
    file = named_cluster_file(named)
    place_of = Path if real_path(str(file.parent)) is None else _place_of

    def find() -> list[ClusterConfig]:
        return [c for c in _running() if c.file and place_of(Path(c.file)) == place_of(file)]

    with contextlib.suppress(deadline.HungError, OSError):
        return deadline.from_disk(file, find)
    return []


def left_behind() -> list[ClusterConfig]:
    """Built-in clusters that run although their folder, which their name comes from, is gone."""

    def find() -> list[ClusterConfig]:
        return [c for c in _running() if not c.file and not os.path.isdir(c.workdir)]

    with contextlib.suppress(deadline.HungError, OSError):
        return deadline.from_disk("The state", find)
    return []


def has_built_in(folder: Path) -> bool:
    return StateFolder.of(built_in_cluster("local", folder).name).path.exists()


def _running() -> Iterator[ClusterConfig]:
    for state in known_clusters():
        with contextlib.suppress(ClusterToolError, OSError):
            if (known := state.read()) and known.launched:
                yield known.config


def _is_launched(config: ClusterConfig) -> bool:
    known = StateFolder.of(config.name).read()
    return bool(known and known.launched)


def _place_of(file: Path) -> Path:
    """Two projects' files may be links to one."""
    return Path(os.path.realpath(file.parent), file.name)
