"""The `clustertool` program: the same tasks, with no fabfile."""

from __future__ import annotations

from importlib.metadata import version

from fabric import Config, Executor
from fabric.main import Fab
from invoke.collection import Collection
from invoke.exceptions import Exit, ParseError

from clustertool import tasks
from clustertool.errors import nearest
from clustertool.tasks.fabric_flags import NO_REMAINDER

_START = """\
Usage: clustertool COMMAND [--flags] [COMMAND [--flags] ...]

Runs a training script with many settings on many machines. In the script's folder:

  clustertool init              # write a cluster file and a sweep file
  clustertool doctor            # check them, and the machines
  clustertool run-grid-search   # run every setting, and rank them
  clustertool shutdown

For a command's flags and examples: clustertool COMMAND --help
"""


class _Program(Fab):  # type: ignore[misc]
    def print_help(self) -> None:
        """Without Fabric's own flags, most of which the tasks refuse."""
        print(_START)
        self.list_tasks()

    def parse_core(self, argv: list[str] | None) -> None:
        super().parse_core(argv)
        # Fabric would run the rest by itself, with no check of host keys.
        if "--" in self.argv and not self.args.complete.value:
            raise Exit(NO_REMAINDER, 2)

    def parse_tasks(self) -> None:
        try:
            super().parse_tasks()
        except ParseError as error:
            raise ParseError(f"{error}\n{self._advice(error)}", error.context) from None

    def _advice(self, error: ParseError) -> str:
        word, task = str(error).partition("'")[2].rpartition("'")[0], error.context
        if task is not None and task.name:
            near = nearest(word, list(task.flags)) if word.startswith("-") else None
            advice = f"Each value needs its flag. For the flags: clustertool {task.name} --help"
        else:
            near = None if word.startswith("-") else nearest(word, list(self.collection.tasks))
            advice = "A command comes first, then its flags. For the commands: clustertool --help"
        return f"Did you mean `{near}`? {advice}" if near else advice


def main() -> None:
    _Program(
        name="clustertool",
        version=version("clustertool"),
        namespace=Collection.from_module(tasks),
        executor_class=Executor,
        config_class=Config,
    ).run()
