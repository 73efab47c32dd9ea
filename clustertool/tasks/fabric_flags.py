"""Fabric's own flags, which it does not pass on to a task.

Left alone, `fab -H a,b kill-python` runs the task twice with no hosts, `--dry` stops nothing,
and `fab launch --config other.yaml` launches the default cluster.
"""

from __future__ import annotations

import inspect
import weakref
from typing import Any

from fabric import Connection
from invoke.context import Context
from invoke.exceptions import Exit
from invoke.executor import Executor

from clustertool.errors import InputError

NO_REMAINDER = "`--` is not used, so nothing was done. Give a command as: --command '...'"
_REFUSED = {
    "config": "Name a cluster file with --cluster, and a sweep file with --sweep.",
    "identity": "Set `ssh.key` in the cluster file.",
    "ssh-config": "Set `ssh.config` in the cluster file.",
    "connect-timeout": "Set `timeouts.connect` in the cluster file.",
    "command-timeout": "Use run-command's --timeout.",
}

_repeats_left: weakref.WeakKeyDictionary[Executor, int] = weakref.WeakKeyDictionary()


def apply_fabric_flags(
    context: Context, task: Any, accepted: set[str], flags: dict[str, Any]
) -> dict[str, Any] | None:
    """None when Fabric calls again for the next host of -H: the first call did them all."""
    name = task.name.replace("_", "-")
    executor = _executor_running(task)
    core = executor.core[0].args if executor and executor.core else {}
    for flag, advice in _REFUSED.items():
        if flag in core and core[flag].got_value:
            raise InputError(f"--{flag} is Fabric's flag, and `{name}` does not use it. {advice}")

    hosts = core["hosts"].value if "hosts" in core else None
    if executor and hosts:
        left = _repeats_left.get(executor, 0)
        _repeats_left[executor] = left - 1 if left else hosts.count(",")
        if left:
            return None
    elif not executor and isinstance(context, Connection) and "hosts" in accepted:
        # A user's own task, run once a host, is calling ours.
        flags = {**flags, "hosts": flags.get("hosts") or context.original_host}
    if hosts is not None:
        if "hosts" not in accepted:
            raise InputError(f"`{name}` acts on the whole cluster, and takes no -H or --hosts.")
        if flags.get("hosts") not in (None, hosts):
            raise InputError("-H and --hosts are both given. Keep one of them.")
        flags = {**flags, "hosts": hosts}

    if context.config.run.dry:
        if "dry_run" not in accepted:
            raise InputError(f"`{name}` has no dry run, so nothing was done. Leave out --dry.")
        flags = {**flags, "dry_run": True}
    return flags


def refuse_remainder(task: Any) -> None:
    """Fabric would crash on `fab TASK -- CMD`, or with -H run CMD with no check of host keys."""
    executor = _executor_running(task)
    if executor and executor.core is not None and executor.core.remainder:
        raise Exit(NO_REMAINDER, 2)


def _executor_running(task: Any) -> Executor | None:
    """Fabric keeps the parsed command line on its executor, which no task is handed."""
    frame = inspect.currentframe()
    while frame:
        owner, call = frame.f_locals.get("self"), frame.f_locals.get("call")
        if isinstance(owner, Executor) and call is not None:
            return owner if call.task is task else None
        frame = frame.f_back
    return None
