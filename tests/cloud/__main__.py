"""`python -m tests.cloud [COMMAND...]` runs a command, or a shell, against the stand-in."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cloud import why_unavailable
from tests.support import lab


def main(command):
    if not os.environ.get(lab.INSIDE) and not lab.why_not_isolated():
        lab.run_isolated([sys.executable, "-m", "tests.cloud", *command])
    if reason := why_unavailable():
        return reason

    from tests.cloud.account import Cloud
    from tests.cloud.server import Server

    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        # Clusters end with the stand-in, so their state must not mix with the user's own.
        patch.setenv("CLUSTERTOOL_HOME", f"{folder}/state")
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
        cloud = Cloud(Server(), Path(folder, "cloud"), patch)
        try:
            status = subprocess.run(command or ["bash"]).returncode
        finally:
            cloud.close()
    return "\n".join(cloud.problems) or status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
