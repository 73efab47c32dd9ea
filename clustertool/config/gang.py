"""The sweep file's keys for a trial on several nodes."""

from __future__ import annotations

import re

from clustertool.config.item import Item
from clustertool.model.plan import Gang

LAUNCHERS = ("torchrun", "ray")
MAX_NODES = 1024

_HAS_LAUNCHER = re.compile(
    r"(^|[;&|(\n])\s*(\w+=\S*\s+)*(\S*/)?(torchrun|deepspeed|accelerate\s+launch)\s"
    r"|-m\s+torch\.distributed\.(run|launch)\b"
)
_BARE_SCRIPT = re.compile(r"\s*([\w-][\w./-]*\.py)(\s|$)")


def read_gang(root: Item, is_forced: bool) -> Gang | None:
    """None for a plain trial. With `is_forced`, even one node is told its rank."""
    nodes = root.get("nodes").integer(1, least=1, most=MAX_NODES)
    launcher = root.get("launcher").choice(LAUNCHERS, "") if root.get("launcher") else ""
    if nodes == 1 and not (launcher or is_forced):
        for key in filter(root.get, ("processes", "join_timeout", "allow_open_ports")):
            raise root.get(key).error(f"`{key}` does nothing without `nodes` or `launcher`.")
        return None
    command, processes = root.get("command"), root.get("processes")
    if launcher == "torchrun" and _HAS_LAUNCHER.search(command.text()):
        raise command.error(
            "`launcher: torchrun` starts the command once a GPU, and this one would start them "
            "again. Write what each rank runs, such as: python train.py"
        )
    if launcher == "torchrun" and (script := _BARE_SCRIPT.match(command.text())):
        raise command.error(f"the command runs in bash. Start it with: python {script[1]}")
    if launcher == "ray" and processes:
        raise processes.error("`processes` does nothing with `launcher: ray`. Remove it.")
    if launcher != "ray" and (allowing := root.get("allow_open_ports")):
        raise allowing.error("`allow_open_ports` does nothing without `launcher: ray`. Remove it.")
    return Gang(
        nodes,
        launcher,
        takes_whole_nodes=not root.get("gpus"),
        processes=processes.integer(0, least=1, most=1024),
        join_timeout_s=root.get("join_timeout").duration_s(Gang(1).join_timeout_s),
        allows_open_ports=root.get("allow_open_ports").boolean(),
    )
