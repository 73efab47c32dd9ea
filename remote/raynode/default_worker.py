"""Ray's worker process, on a node that has its own copy of the trial's code.

Ray gives a worker the driver's folders to import from, and those are on the head. The file has the
name of Ray's own, by which Ray knows its workers.
"""

from __future__ import annotations

import importlib.util
import os
import pkgutil
import runpy
import sys
from typing import Any


def find_in_our_copy(entry: str) -> Any:
    heads, ours = os.environ["CLUSTERTOOL_HEAD_DIR"], os.environ["CLUSTERTOOL_TRIAL_DIR"]
    is_heads = f"{entry}/".startswith(f"{heads}/")
    if finder := is_heads and pkgutil.get_importer(os.path.realpath(ours) + entry[len(heads) :]):
        return finder
    raise ImportError


if __name__ == "__main__":
    sys.path_hooks.insert(0, find_in_our_copy)
    ray: Any = importlib.util.find_spec("ray")
    sys.path[0] = os.path.join(os.path.dirname(ray.origin), "_private", "workers")
    runpy.run_path(os.path.join(sys.path[0], "default_worker.py"), run_name="__main__")
