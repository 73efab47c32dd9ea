"""A supervisor that is installed with no root, and has not been given a cluster."""

import shlex
from pathlib import Path

from msgspec.structs import replace

from clustertool.supervisor.hosting.locator import MasterLocator
from clustertool.supervisor.hosting.protocol import GetDeployment
from clustertool.supervisor.hosting.ssh_client import SshClient
from clustertool.supervisor.hosting.user_service import (
    check_service,
    install_service,
    remove_service,
)
from clustertool.supervisor.protocol import PROTOCOL, Envelope
from clustertool.supervisor.versions import negotiate
from tests.support import lab

SUPERVISOR, WATCHDOG = "daemons.node_supervisor", "daemons.watchdog run"

# For root on a guest, which has a kernel of its own and so sees none of the lab's folders.
GUEST_PACKAGES = f"""
set -e
echo {shlex.quote(f"none /run/lab/unpacked hostfs {lab.UNPACKED.resolve()} 0 0")} >>/etc/fstab
mount --mkdir /run/lab/unpacked
"""


def guest_pip():
    """A script that gives a guest's user the lab's quick pip."""
    text = Path(lab.__file__).with_name("quick_pip.py").read_text()
    return (
        'pip=$(python3 -m site --user-site)/pip; mkdir -p "$pip" && touch "$pip/__init__.py" && '
        f'printf %s {shlex.quote(text)} >"$pip/__main__.py"'
    )


class Master(MasterLocator):
    """Whichever host its name leads to."""

    def __init__(self, project, lab, host="node1", **keys):
        cluster = project.on(lab, [host], **keys)
        self.context, (self.node,) = cluster._context, cluster._provider.nodes()
        self.deployment = replace(self.context.deployment(), supervisor_node=self.node)
        self.context.state.write(self.deployment)
        self.label = self.deployment.label

    def find(self):
        return self.node

    @property
    def link(self):
        self.context.pool.close()
        self.context.pool.reread_settings()
        return self.context.pool.link(self.node.target)

    def install(self):
        return install_service(self.link, self.deployment)

    def remove(self):
        return remove_service(self.link, self.label)

    def checks(self):
        return [(one.result, one.detail) for one in check_service(self.link, self.deployment)]

    def answers(self):
        """It has been given no cluster, and says so."""
        assert self.link
        client = SshClient(self, self.context.state, self.context.pool)
        return negotiate(Envelope(PROTOCOL, GetDeployment()), client._send).code == "not_deployed"
