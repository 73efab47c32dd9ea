"""A successor installs the supervisor by itself, from its user data."""

from __future__ import annotations

import re

import msgspec

from clustertool.nodes import nfs
from clustertool.nodes.scripts import run_script, script
from clustertool.providers.cloud.master.settings import SUCCESSOR_FILE, SuccessorSettings
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.hosting.install import MAKE_STATE, STATE, install_from

MODULE = "clustertool.daemons.master"  # what a cloud's master runs, with the provider's name
_BOOTSTRAP = "/var/lib/clustertool/bootstrap"  # as in successor.sh


def bootstrap(
    deployment: Deployment, export: str, successor: SuccessorSettings, kit_sha256: str
) -> str:
    """What a successor runs, as the login user, to do for itself what `launch` would do."""
    mount = nfs.mount_script(deployment, export, may_cover=True, is_new=True)
    text = (
        f"(\n{mount}) || exit\n{MAKE_STATE} || exit\n"
        + script(successor=msgspec.json.encode(successor).decode())
        + f'printf %s "$successor" >{remote_path(f"{STATE}/{SUCCESSOR_FILE}")} || exit\n'
        + install_from(successor.folder, kit_sha256)
    )
    return re.sub(r"(?m)^ *# .*\n", "", text)  # user data holds 16 KB


def call_off_bootstrap(link: Link, patience_s: float) -> None:
    """A try that is under way may end first: two installations at once would spoil each other."""
    text = f"[ ! -d {_BOOTSTRAP} ] || flock {_BOOTSTRAP} rm -f {_BOOTSTRAP}/script"
    run_script(link, text, "wait for its own installation", patience_s)
