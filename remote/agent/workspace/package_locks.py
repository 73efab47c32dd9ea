"""The package manager's locks, which a new machine holds for minutes while it updates itself.

No option makes `apt-get update` wait for its lock, and `sudo` drops whatever we could put in the
environment or on the path. So a line waits for the locks, and is run again if it lost a race.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

LOCKS = (
    "/var/lib/dpkg/lock-frontend",
    "/var/lib/dpkg/lock",
    "/var/lib/apt/lists/lock",
    "/var/cache/apt/archives/lock",
)
_CALL = re.compile(r"(?<![\w.-])(apt|apt-get|add-apt-repository|dpkg)\s")
_REFUSAL = re.compile(
    r"^(E|Error): (Could not get lock /var/|Failed to obtain the transaction lock)"
    r"|^dpkg: error: .* locked by another process"
)


def calls_apt(line: str) -> bool:
    return bool(_CALL.search(line))


def was_locked_out(log: Path) -> bool:
    with log.open(errors="replace") as lines:
        return any(_REFUSAL.match(line) for line in lines)


def held_lock() -> str | None:
    """Only root may open these files, but anyone can find them in the kernel's list."""
    for path in LOCKS:
        with contextlib.suppress(OSError):
            file = os.stat(path)
            name = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino}"
            if name in Path("/proc/locks").read_text().split():
                return path
    return None
