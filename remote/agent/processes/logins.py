"""Who is logged in, and what they have left running. No I/O."""

from __future__ import annotations

import re

from .ownership import is_agent, is_tool, origin_of
from .table import Process, Table, lineage

_SSHD = re.compile(r"^(\S*/)?sshd(-\w+)?(:|$)")
# These come with a login and may outlast it, but hold no work.
_SERVICE = re.compile(
    r"(^|/)(systemd|\(sd-pam\)|dbus-[\w-]+|ssh-agent|gpg-agent|dirmngr|keyboxd|nvidia-cuda-mps-\w+)$"
)
_WATCHING = ("serve", "inspect", "relay", "use")


def sessions(table: Table, own_pid: int) -> list[Process]:
    """What runs directly under sshd, less the agents that only watch.

    Whoever asks may have more under way on the same connection, and does not mean that.
    """
    connection = _connection_of(own_pid, table)
    return [
        process
        for process in table.values()
        if _is_sshd(table.get(process.parent)) and not _is_sshd(process)
        if process.parent != connection
        if not (is_agent(process) and process.argv[-3] in _WATCHING)
    ]


def started_by_hand(table: Table, own_pid: int) -> list[Process]:
    """The login user's processes that neither we nor set-up started, such as tmux or an editor."""
    connection, uid = _connection_of(own_pid, table), table[own_pid].uid

    def is_ours(process: Process) -> bool:
        above = list(lineage(process, table))
        is_service = any(p.command.endswith("systemd --user") for p in above)
        is_asking = any(p.pid == connection for p in above)
        return is_service or is_asking or is_tool(process) or bool(origin_of(process, table).owner)

    return [
        process
        for process in table.values()
        if process.uid == uid and not (process.is_exiting or _is_sshd(process))
        if not (_SERVICE.search(process.argv[0]) or is_ours(process))
    ]


def left_running(table: Table, own_pid: int) -> list[Process]:
    """Those of them that have outlasted their login, as with `nohup`."""
    found = started_by_hand(table, own_pid) if own_pid in table else []
    return [process for process in found if _connection_of(process.pid, table) is None]


def _is_sshd(process: Process | None) -> bool:
    return bool(process and _SSHD.search(process.argv[0]))


def _connection_of(pid: int, table: Table) -> int | None:
    above = lineage(table[pid], table) if pid in table else ()
    return next((process.pid for process in above if _is_sshd(process)), None)
