"""Other releases of clustertool."""

import os
import re
import shutil
import subprocess

from clustertool.store import schema
from clustertool.supervisor.protocol import PROTOCOL
from tests.support.helpers import (
    FAB,
    ROOT,
    said,
)


def release(folder, protocol=PROTOCOL, store=schema.FORMAT):
    """A copy of this one with another agent and other versions. Returns its `fab`."""
    for name in ("clustertool", "remote"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path, name, value in (
        ("supervisor/protocol", "PROTOCOL", protocol),
        ("store/schema", "FORMAT", store),
    ):
        file = folder / f"clustertool/{path}.py"
        file.write_text(re.sub(rf"(?m)^{name} = \d+", f"{name} = {value}", file.read_text()))
    with (folder / "remote/agent/attempt/runner.py").open("a") as file:
        file.write(f"# {folder.name}\n")

    def fab(*words, expect=0):
        env = os.environ | {"PYTHONPATH": str(folder)}
        done = subprocess.run(
            [FAB, *words], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == expect, said(done)
        return said(done)

    return fab
