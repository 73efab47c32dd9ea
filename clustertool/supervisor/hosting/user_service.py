"""The supervisor as a service of the login user, on a host where we have no root.

`daemons/watchdog.py` keeps it alive, and systemd or cron keeps the watchdog alive. Each function
works from any machine that shares the home folder.
"""

from __future__ import annotations

import secrets
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from clustertool.nodes.scripts import script
from clustertool.ssh import transfer
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.hosting.install import pack, package_contents
from clustertool.supervisor.hosting.lease import EXPIRY_S
from clustertool.supervisor.hosting.service_checks import check_service, restart_check
from clustertool.supervisor.hosting.service_packages import install_packages
from clustertool.supervisor.hosting.service_scripts import ask, control_script, service_folder

__all__ = [
    "Installed",
    "check_service",
    "ensure_running",
    "install_service",
    "remove_own_service",
    "remove_service",
]

PATIENCE_S = EXPIRY_S + 180.0  # it may wait for a lease to end, and then for cron
_LEFT = {
    "cron-left-on": "Our two lines in its crontab start nothing, and go when it is back.",
    "lingering-left-on": "When it is back, run there: loginctl disable-linger",
}


class Installed(Struct, frozen=True):
    host: str  # the machine's own name; several may answer to the master's
    notes: list[str]


def install_service(
    link: Link, deployment: Deployment, report: Callable[[str], None] = lambda _: None
) -> Installed:
    """And start it. One that runs this version is left alone, and any other is replaced."""
    label, kit = deployment.label, f"draft-{secrets.token_hex(4)}.tar.gz"
    notes = install_packages(link, deployment, report)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, kit).write_bytes(pack(package_contents()))
        transfer.put(link, Path(folder, kit), f"{service_folder(label)}/{kit}")
    text = f"root={remote_path(service_folder(label))}\n" + script(
        "supervisor_activate.sh", kit=kit, control=control_script(label)
    )
    facts = ask(link, text, "start the supervisor", PATIENCE_S)
    check = restart_check(facts)
    detail = check.detail[0].upper() + check.detail[1:]
    return Installed(facts["host"], [f"{detail}. {check.fix}".strip(), *notes])


def ensure_running(link: Link, label: str) -> bool:
    """False if none is installed. A machine that has gone silent is waited for, then replaced."""
    text = (
        f"cd {remote_path(service_folder(label))} 2>/dev/null && ls >/dev/null && [ -s version ] "
        '|| exit 0\nexec "$BASH" service start'
    )
    return bool(ask(link, text, "start the supervisor", PATIENCE_S))


def remove_service(link: Link, label: str) -> list[str]:
    """The state folder stays. Raises if it may run or start again, and else returns notes."""
    facts = ask(link, _removal(label), "remove the supervisor", PATIENCE_S)
    left = (name.partition(" ") for name in facts)
    return [f"{host} does not answer. {_LEFT[what]}" for what, _, host in left if what in _LEFT]


def remove_own_service(label: str) -> None:
    """For the supervisor itself. It returns at once, and the removal then ends the caller."""
    with tempfile.TemporaryFile("w+") as file:
        file.write(f"{{ {_removal(label)}\n}}")
        file.seek(0)
        subprocess.Popen(["bash", "-s"], stdin=file, cwd="/", start_new_session=True)


def _removal(label: str) -> str:
    """Not the installed script, which may be damaged."""
    return f"set -- remove\n{control_script(label)}"
