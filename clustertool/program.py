"""The `clustertool` program: the same tasks, with no fabfile."""

from __future__ import annotations

from importlib.metadata import version

from fabric import Config, Executor
from fabric.main import Fab
from invoke.collection import Collection

from clustertool import tasks


def main() -> None:
    Fab(
        name="clustertool",
        version=version("clustertool"),
        namespace=Collection.from_module(tasks),
        executor_class=Executor,
        config_class=Config,
    ).run()
