"""Faults on lab hosts."""

import contextlib
import re


def kill_one(host, record):
    for path in host.home.glob(f".clustertool/*/nodes/*/{record}"):
        with contextlib.suppress(FileNotFoundError):
            pid = int(re.search(r'"pid": (\d+)', path.read_text())[1])
            if pid in host.runs(" serve ") and host.run(f"kill -9 {pid} && echo killed; true"):
                return True
    return False
