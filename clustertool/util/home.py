"""Where this machine keeps its state."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def state_home() -> Path:
    chosen = os.environ.get("CLUSTERTOOL_HOME")
    return Path(chosen or platformdirs.user_state_dir("clustertool")).expanduser().absolute()
