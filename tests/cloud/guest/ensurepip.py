"""Stands in for `python -m ensurepip` by linking to what the real one once installed."""

import sys
import sysconfig
from pathlib import Path

(seed,) = Path("/run/lab/unpacked/seed/lib").glob("*/site-packages")
for entry in seed.iterdir():
    Path(sysconfig.get_path("purelib"), entry.name).symlink_to(entry)
for name in ("pip", "pip3"):
    script = Path(sys.prefix, "bin", name)
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I /run/lab/guest/cached_pip.py "$@"\n')
    script.chmod(0o755)
