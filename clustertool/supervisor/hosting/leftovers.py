"""What a master could not clean up when it shut the cluster down, kept until the user looks."""

from __future__ import annotations

import contextlib

import msgspec
from msgspec import Struct

from clustertool.nodes.scripts import run_script
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.supervisor.hosting.service_scripts import service_folder
from clustertool.util.files import write_atomically

CLEAN_UP_S = 45
_FILE = "leftovers.json"


class Leftovers(Struct):
    takeovers: int  # of the launch that left them; a later one takes the nodes in hand again
    problems: dict[str, str]  # by node


def write_leftovers(state: StateFolder, deployment: Deployment, problems: dict[str, str]) -> None:
    encoded = msgspec.json.encode(Leftovers(deployment.takeovers, problems))
    write_atomically(state.path / _FILE, encoded)


def take_leftovers(link: Link, deployment: Deployment, state: StateFolder) -> None:
    """It waits for a clean-up that is under way, which would undo a next launch."""
    service = remote_path(service_folder(deployment.label))
    text = (
        f"cd {remote_path(deployment.supervisor_folder)} || exit\n"
        # `ls` makes an NFS client look anew. The service goes last, or is marked as removed.
        f"while ls {service} >/dev/null 2>&1 && [ ! -e {service}/removed ] &&\n"
        f"    [ $SECONDS -lt {CLEAN_UP_S} ]; do sleep 0.2; done\n"
        f"ls >/dev/null; [ ! -e {_FILE} ] || cat {_FILE}"
    )
    if said := run_script(link, text, "read how the shutdown went", 2 * CLEAN_UP_S):
        write_atomically(state.path / _FILE, said.encode())


def read_leftovers(state: StateFolder) -> dict[str, str]:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        left = msgspec.json.decode((state.path / _FILE).read_bytes(), type=Leftovers)
        known = state.read()
        if known and not known.launched and known.takeovers == left.takeovers:
            return {node: f"{why}. To finish: fab shutdown" for node, why in left.problems.items()}
    return {}


def forget_leftovers(state: StateFolder) -> None:
    (state.path / _FILE).unlink(missing_ok=True)
