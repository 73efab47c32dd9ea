"""Lines that run once a node: `setup`, and a sweep's `before`."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import TYPE_CHECKING

from .. import AgentError
from ..files import locked, node_path, read_json, require_mount, tail_of, write_json
from ..scope import Scope
from ..shell import activated, start_bash
from .imports import LIST_SITES, WITH_STARTUP, import_variables, is_installable, mark_environments
from .own_folders import claim_folder, require_own
from .package_locks import calls_apt, held_lock, was_locked_out
from .set_up_times import setting_up

if TYPE_CHECKING:
    from ..protocol import CheckMount, CheckStorage, SetUp, Shell

LOCK_RETRY_S = 2.0


def check_storage(scope: Scope, request: CheckStorage) -> None:
    """Never create `folders`: a missing one is a typing mistake or a bare mount point."""
    for path, purpose in request["folders"].items():
        if not node_path(path).exists():
            raise AgentError(f"{path} ({purpose}) does not exist on this node")
    if request["own"]:
        claim_folder(node_path(request["own"]))


def check_mount(scope: Scope, request: CheckMount) -> None:
    require_mount(request["path"])
    require_own(node_path(request["path"]) / scope.cluster)


def set_up(scope: Scope, request: SetUp) -> None:
    """Run each stage that has not succeeded here in this version."""
    folder, shell = node_path(request["folder"]), request["shell"]
    with locked(scope.folder / "setup"):
        for stage in request["stages"]:
            stamp = scope.folder / f"{stage['name']}.done"
            if read_json(stamp) != stage["version"]:
                stamp.unlink(missing_ok=True)
                with setting_up(scope):
                    run_lines(scope, stage["name"], stage["lines"], folder, shell)
                    _mark_installs(scope, folder, shell)
                write_json(stamp, stage["version"])
        if shell["activate"]:
            unactivated: Shell = {**shell, "activate": ""}
            run_lines(scope, "activate", [shell["activate"]], folder, unactivated)


def run_before(
    scope: Scope, lines: list[str], template: Path, work: str, copies: list[str], shell: Shell
) -> None:
    """In the template, whose code it imports as the trials will."""
    if lines:
        env = {**import_variables(scope, template, work, template, copies), **shell["env"]}
        shell = {**shell, "env": env}
        with setting_up(scope):
            run_lines(scope, "before", lines, template / work, shell, prelude=WITH_STARTUP)
            _mark_installs(scope, template / work, shell)


def _mark_installs(scope: Scope, folder: Path, shell: Shell) -> None:
    if is_installable(folder):
        log = scope.folder / f"sites-{os.getpid()}.log"
        with contextlib.suppress(AgentError):  # there may be no Python of that name
            run_lines(scope, "sites", [LIST_SITES], folder, shell, log)
        mark_environments(folder, os.fsdecode(log.read_bytes()).splitlines())
        log.unlink()


def run_lines(
    scope: Scope,
    name: str,
    lines: list[str],
    folder: Path,
    shell: Shell,
    log: Path | None = None,
    limit: str = "timeouts.launch",
    prelude: str = "",
) -> None:
    log = log or scope.folder / f"{name}.log"
    activate, env, timeout_s = shell["activate"], shell["env"], shell["timeout_s"]
    deadline = time.monotonic() + timeout_s
    for line in lines:
        # A setup line may be the one that creates what `activate` needs.
        script = activated(activate, prelude + line, required=name in ("before", "on_finish"))
        if calls_apt(line):
            _wait_for_locks(log, deadline)
        while True:
            status = _run(scope, script, folder, env, log, deadline)
            has_time = deadline - time.monotonic() > 2 * LOCK_RETRY_S
            if not (status and has_time and was_locked_out(log)):
                break
            time.sleep(LOCK_RETRY_S)
            _wait_for_locks(log, deadline)
        if status != 0:
            problem = f"exit {status}" if status else f"did not end within {limit} ({timeout_s:g}s)"
            raise AgentError(f"`{name}` failed, {problem}: {line}\n{tail_of(log)}".rstrip())


def _run(
    scope: Scope, script: str, folder: Path, env: dict[str, str], log: Path, deadline: float
) -> int | None:
    """None if it was killed at the deadline."""
    log.unlink(missing_ok=True)  # a server that an earlier line started keeps the old file
    with log.open("ab") as output:
        child = start_bash(scope, script, folder, env, output)
    try:
        return child.wait(max(0.0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        return None


def _wait_for_locks(log: Path, deadline: float) -> None:
    """For half of the time that is left, as the line may turn out not to need them."""
    give_up = (time.monotonic() + deadline) / 2
    if lock := held_lock():
        with log.open("a") as output:
            print(f"clustertool: waiting for another program to release {lock}", file=output)
    while held_lock() and time.monotonic() < give_up:
        time.sleep(0.5)
