"""Start a user's command in bash, with the cluster's marks and activation."""

from __future__ import annotations

import functools
import os
import shlex
import subprocess
from pathlib import Path
from typing import IO, Any

from .scope import OWNER, Scope
from .transfer.repository import ceiling_for


@functools.lru_cache(maxsize=None)
def on_python_path(name: str) -> str:
    """Shell that adds a folder which came with the agent. Last, so the user's modules win."""
    folder = shlex.quote(str(Path(__file__).parent.parent / name))
    return f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{folder}; '


def activated(activate: str, command: str, required: bool = True) -> str:
    command = on_python_path("lib") + command  # after `activate`, which may set the path afresh
    if not activate:
        return command
    on_failure = "{ echo 'clustertool: the `activate` line failed' >&2; exit 1; }"
    return (
        f"clustertool_folder=$PWD\n{{ {activate}\n}} || {on_failure if required else 'true'}\n"
        f'cd "$clustertool_folder"\n{command}'
    )


def start_bash(
    scope: Scope,
    script: str,
    folder: Path,
    env: dict[str, str],
    output: int | IO[Any],
    is_terminal: bool = False,
    keeps_jobs: bool = False,
) -> subprocess.Popen[bytes]:
    """With `keeps_jobs`, it remembers the jobs that have ended, which under `-c` it does not."""
    if not keeps_jobs:
        source = output if is_terminal else subprocess.DEVNULL
        return _start(scope, ["-c", script], folder, env, source, output)
    import tempfile  # which would slow every runner's start

    with tempfile.TemporaryFile() as file:
        file.write(os.fsencode(f"{{ {script}\n}} <{'&1' if is_terminal else '/dev/null'}"))
        file.seek(0)
        return _start(scope, ["-s"], folder, env, file, output)


def _start(
    scope: Scope,
    words: list[str],
    folder: Path,
    env: dict[str, str],
    source: int | IO[Any],
    output: int | IO[Any],
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["bash", "--noprofile", "--norc", *words],
        cwd=folder,
        env={
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            # As at a prompt. Under sshd, a `bash -c` with no shell above it reads ~/.bashrc.
            "SHLVL": "1",
            **ceiling_for(folder, scope.cluster),
            **env,
            OWNER: scope.owner,
        },
        stdin=source,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
