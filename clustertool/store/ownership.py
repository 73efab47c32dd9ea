"""A cluster belongs to the project folder that launched it.

The state is kept by the cluster's name, so a copy of the project finds the original's.
"""

from __future__ import annotations

import os

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import project_folder, real_path


class OtherProjectError(InputError):
    pass


def other_owner(known: Deployment | None, config: ClusterConfig) -> str | None:
    """The folder that the cluster of this name belongs to, unless that is this project's."""
    if not known or not known.was_ever_launched:
        return None  # it has been looked at, but never launched
    if not (known.config.file or config.file):
        return None  # a built-in cluster is named after its folder
    if (file := config.file) and file == known.config.file and not real_path(os.path.dirname(file)):
        return None  # its disk hangs, so the path is all that there is to go by
    theirs = known.origin.folder if known.origin else project_folder(known.config)
    return None if _is_same(theirs, project_folder(config)) else theirs


def check_owner(known: Deployment | None, config: ClusterConfig) -> None:
    if known and (folder := other_owner(known, config)):
        # An earlier release let a project move freely, and its results must go on opening.
        has_moved_before = not (known.origin or known.launched or os.path.isdir(folder))
        if not has_moved_before:
            raise _refusal(config, folder)


def check_may_shut_down(known: Deployment | None, config: ClusterConfig, deletes: bool) -> None:
    """Once its folder is gone, any other may stop it. Its files may be a moved project's."""
    if (folder := other_owner(known, config)) and (deletes or os.path.isdir(folder)):
        raise _refusal(config, folder)


def _is_same(one: str, other: str) -> bool:
    try:
        return one == other or os.path.samefile(one, other)
    except OSError:
        return False


def _refusal(config: ClusterConfig, folder: str) -> OtherProjectError:
    is_gone = not os.path.isdir(folder)
    lines = [
        f"`{config.name}` belongs to the project in {folder}{', which is gone' * is_gone}. "
        "Nothing was changed.",
        "If that project has moved here, take the cluster over: fab attach",
        f"For a new cluster, give this one another `name` in {config.file or 'cluster.yaml'}.",
        *["To stop it and keep its files: fab shutdown"] * is_gone,
    ]
    return OtherProjectError("\n".join(lines))
