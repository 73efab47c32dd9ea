"""The `clustertool` program: the same tasks, with no fabfile."""

from __future__ import annotations

import sys
from importlib.metadata import version

from fabric import Config, Executor
from fabric.main import Fab
from invoke.collection import Collection

from clustertool import tasks


def main() -> None:
    if "--" in sys.argv:  # Fabric would run the rest by itself, with no check of host keys
        print("`--` is not used. Give the command as: --command '...'", file=sys.stderr)
        sys.exit(2)
    Fab(
        name="clustertool",
        version=version("clustertool"),
        namespace=Collection.from_module(tasks),
        executor_class=Executor,
        config_class=Config,
    ).run()
