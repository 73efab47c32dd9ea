"""The packages of the `search` extra, which an `aws` master installs when it first needs one.

With its other packages, they would make every launch and every change of master slower.
"""

from __future__ import annotations

import importlib
import subprocess
import sys
import threading
from pathlib import Path

from clustertool.errors import ClusterToolError

INSTALL_S = 600

_installing = threading.Lock()


def provide(package: str) -> None:
    """Call it before the import, and not in the supervisor's loop. Elsewhere it does nothing."""
    offer = Path(sys.prefix, "clustertool-extras")  # as in supervisor_python.sh
    lines = offer.read_text().splitlines() if offer.exists() else []
    wanted = [line for line in lines if line.startswith(package)]
    done = offer.with_name(f"clustertool-has-{package}")
    if not wanted or done.exists():
        return
    with _installing:
        if not done.exists():
            _install(package, wanted)
            importlib.invalidate_caches()
            done.touch()


def _install(package: str, requirements: list[str]) -> None:
    options = ["--quiet", "--no-compile", "--disable-pip-version-check"]
    try:
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, *requirements],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=INSTALL_S,
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        is_late = isinstance(error, subprocess.TimeoutExpired)
        said = "no end" if is_late else str(error.stderr).strip().rpartition("\n")[2]
        raise ClusterToolError(
            f"the master cannot install {package}. It needs a way to a package index (pip: {said})"
        ) from None
