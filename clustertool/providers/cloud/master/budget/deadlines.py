"""Move the time at which a node powers itself off."""

from __future__ import annotations

from clustertool.nodes.scripts import run_script, script
from clustertool.ssh.link import Link


def set_deadline(link: Link, deadline: float) -> None:
    text = script("system.sh") + f"as_root /usr/local/sbin/clustertool-deadline {int(deadline)}"
    run_script(link, text, "move its deadline", 30)
