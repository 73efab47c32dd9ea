"""A supervisor on one of the lab's hosts."""

import re
from pathlib import Path

from tests.support.helpers import wait_until

SUPERVISOR = "-m clustertool.daemons.node_supervisor"
_LAST_AGENT = re.compile(r"/agent-\w+ (clean|halt) ")
_LEFT = """
grep -h clustertool .ssh/authorized_keys
find .clustertool/{secrets,keys,services} .config/systemd /var/tmp/clustertool-$UID -type f | head
true"""


def left_on(host):
    """The processes, crontab lines, keys and secrets of ours that a shutdown must not leave."""
    # The agent that tidies up answers first, and then takes a moment to end.
    wait_until(lambda: not any(map(_LAST_AGENT.search, host.processes().values())))
    processes = [one for one in host.processes().values() if "clustertool" in one]
    processes = [one for one in processes if "host.sh" not in one]
    lines = [line for line in (host.crontab() or "").splitlines() if "clustertool" in line]
    return processes + lines + host.run(_LEFT).splitlines()


def supervisor_folder(host) -> Path:
    (folder,) = host.home.glob(".clustertool/test-*/supervisor")
    return folder
