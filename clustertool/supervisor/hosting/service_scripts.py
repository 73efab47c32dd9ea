"""The scripts that manage a supervisor with no root, and what they answer."""

from __future__ import annotations

import shlex

from clustertool.nodes.scripts import run_script, script
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.hosting.lease import EXPIRY_S
from clustertool.supervisor.hosting.secrets_file import deletion_script

Facts = dict[str, str]  # as the scripts `say` them


def service_folder(label: str) -> str:
    """Outside the cluster's own, which may be deleted while a login node has yet to hear of it."""
    return f"~/.clustertool/services/{label}"


def control_script(label: str) -> str:
    return (
        f"state={remote_path(f'~/.clustertool/{label}/supervisor')}\n"
        f"delete_local_secrets() (\n{deletion_script(label, keep_in_home=True)})\n"
    ) + script("supervisor_autostart.sh", "supervisor_control.sh", label=label, expiry_s=EXPIRY_S)


def python_script(deployment: Deployment, name: str, **values: str | bool) -> str:
    """The script `name`, after those that find a Python."""
    config, python = deployment.config, deployment.config.python or ""
    return (
        f"named={remote_path(python) if '/' in python else shlex.quote(python)}\n"
        f"workdir={remote_path(deployment.workdir)}\n"
        f"extra=({shlex.join(map('='.join, config.env.items()))})\n"
    ) + script(
        *("supervisor_autostart.sh", "supervisor_find_python.sh", name),
        label=deployment.label,
        activate=config.activate,
        **values,
    )


def ask(link: Link, text: str, doing: str, patience_s: float) -> Facts:
    lines = run_script(link, text, doing, patience_s).splitlines()
    return {name: value.strip() for name, _, value in (line.partition("\t") for line in lines)}
