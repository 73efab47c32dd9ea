"""Completion in real shells."""

import os
import pty
import re
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import wait_until

BIN = Path(sys.executable).parent
SHELLS = {"bash": ["--norc"], "zsh": ["-f"], "fish": ["--no-config"]}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_and_files(project, shell):
    if not shutil.which(shell):
        pytest.skip(f"there is no {shell}; `make labs` installs it on Debian")
    project.write("wide.yaml", "")
    project.write("script", project.fab("completion", "--shell", shell).stdout)
    for program in ("fab", "clustertool"):  # each completes for real, and records what is run
        project.write(
            f"bin/{program}",
            f'#!/bin/sh\n[ "$1" != --complete ] || exec {BIN}/{program} "$@"\necho "$*" >>ran\n',
        ).chmod(0o755)
    typed = {
        "fab run-gr\t--det\t": "run-grid-search --detach",
        "clustertool run-grid-search --command 'a b' --swe\twi\t": (
            "run-grid-search --command a b --sweep wide.yaml"
        ),
        "fab launch --yes kill-a\t--gr\t": "launch --yes kill-all-python --grace",
    }
    ran, screen = project.write("ran", ""), []
    ours, theirs = pty.openpty()
    env = {"PATH": f"{project.folder}/bin:{os.defpath}", "HOME": project.folder, "TERM": "dumb"}
    process = subprocess.Popen(
        ["setsid", "--ctty", shutil.which(shell), *SHELLS[shell], "-i"],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        env=os.environ | env,
    )

    def lines_run():
        while select.select([ours], [], [], 0)[0]:
            screen.append(os.read(ours, 1 << 16).decode(errors="replace"))
        return ran.read_text().splitlines()

    try:
        for count, keys in enumerate(["source ./script; fab ready", *typed]):
            os.write(ours, f"{keys}\n".encode())
            wait_until(lambda count=count: len(lines_run()) > count)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    assert ran.read_text().splitlines()[1:] == list(typed.values()), re.sub(
        "\x1b", "^", "".join(screen)
    )
