"""`@command` makes a Fabric task: the common flags, its help, and errors as exit statuses."""

from __future__ import annotations

import atexit
import contextlib
import copy
import functools
import gc
import inspect
import io
import os
import sys
import termios
import time
from collections.abc import Callable, Iterator
from typing import Any

from fabric import Task
from invoke.context import Context
from invoke.exceptions import Exit
from invoke.parser.argument import Argument

from clustertool.errors import ClusterToolError, InputError
from clustertool.model.text import plain
from clustertool.report.hints import hinting, pasteable, program_name
from clustertool.tasks.examples import EXAMPLES
from clustertool.tasks.fabric_flags import apply_fabric_flags, refuse_remainder
from clustertool.tasks.invocation import Invocation
from clustertool.tasks.terminal.ticker import aside

_HELP = {
    "cluster": "The cluster file. Default: $CLUSTERTOOL_CLUSTER, ./cluster.yaml, or a local one.",
    "hosts": "Names, ranges (worker-[1-4]), ids, addresses, workers, idle, busy, all; with commas.",
    "verbose": "Show SSH commands and AWS calls on standard error, with secrets hidden.",
    "json": "Print one JSON value and nothing else.",
    "yes": "Do not ask first.",
    "dry_run": "Show what would be done, and do nothing.",
    "name": "The sweep: NAME is its newest version, NAME@1 its first. Default: the latest.",
    "trial": "One trial, by its id or the start of it.",
    "collect": "On aws, if no master runs: start one alone, bring the rest, and stop it again.",
    "output": "The folder to write in. Default: under ./clustertool-results/.",
}


class _Flag(Argument):
    def __repr__(self) -> str:
        """invoke puts this in its errors."""
        return f"--{self.names[0].replace('_', '-')}"

    def __deepcopy__(self, memo: dict[int, Any]) -> _Flag:
        """invoke copies every flag of every task before it parses, which slows each command."""
        twin = _Flag.__new__(_Flag)
        vars(twin).update(
            vars(self), _value=copy.copy(self._value), raw_value=copy.copy(self.raw_value)
        )
        return twin


class _Task(Task):  # type: ignore[misc]
    @property
    def pre(self) -> list[Any]:
        """Fabric reads this as it plans the calls: our only turn before it handles `-- CMD`."""
        refuse_remainder(self)
        return self._pre

    @pre.setter
    def pre(self, tasks: list[Any]) -> None:
        self._pre = tasks

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        described = dict(self.help)  # which invoke empties
        flags: list[Argument] = super().get_arguments(ignore_unknown_help)
        self.help.update(described)
        for flag in flags:
            flag.__class__ = _Flag
        return flags


def command(**flag_help: str) -> Callable[..., Any]:
    """Make a Fabric task of a function that returns whether all went well, or an exit status."""

    def decorate(body: Callable[..., bool | int]) -> Any:
        own = inspect.signature(body).parameters
        common = {
            name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in (("cluster", None), ("verbose", False))
        }

        @functools.wraps(body)
        def run(
            context: Context, cluster: str | None = None, verbose: bool = False, **flags: Any
        ) -> None:
            # The collector would go through every imported module as we import more, and again
            # at the exit, which is a quarter of a short command's time.
            gc.freeze()
            atexit.register(gc.freeze)
            if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
                sys.stdout.reconfigure(errors="backslashreplace")
            invocation = Invocation(cluster)
            with (
                hinting(EXAMPLES, cluster),
                _exit_statuses(),
                _terminal_restored(),
                contextlib.closing(invocation),
                _traced(verbose),
            ):
                applied = apply_fabric_flags(context, task, set(own), flags)
                outcome = applied is None or body(invocation, **applied)
                sys.stdout.flush()
            if status := int(not outcome if isinstance(outcome, bool) else outcome):
                raise Exit(code=status)

        run.__signature__ = inspect.Signature([*own.values(), *common.values()])  # type: ignore[attr-defined]
        run.__doc__ = _with_examples(body)
        described = {name: {**_HELP, **flag_help}[name] for name in [*own, *common][1:]}
        # No positionals and no short flags: with them, `--help` and `-h` can run the task.
        task = _Task(run, help=described, iterable=["set"], positional=[], auto_shortflags=False)
        return task

    return decorate


def _with_examples(body: Callable[..., object]) -> str:
    examples = EXAMPLES.get(body.__name__.replace("_", "-"), [])
    lines = [f"  {program_name()} {example}" for example in examples]
    return "\n".join([inspect.getdoc(body) or "", "", "For example:", *lines])


def _traced(verbose: bool) -> contextlib.AbstractContextManager[None]:
    if not verbose:
        return contextlib.nullcontext()
    from clustertool.util.trace import showing

    stderr, began = sys.stderr, time.monotonic()

    def show(line: str) -> None:
        # A live view takes over sys.stderr, to print above itself. `2>FILE` must still get it.
        with contextlib.suppress(OSError), aside():
            out = sys.stderr if stderr.isatty() else stderr
            out.write(f"+ {time.monotonic() - began:.2f}s {plain(line)}\n")
            out.flush()

    return showing(show)


@contextlib.contextmanager
def _exit_statuses() -> Iterator[None]:
    try:
        yield
    except ClusterToolError as error:
        raise Exit(pasteable(str(error)), 2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        raise Exit(code=130) from None
    except BrokenPipeError:  # as in `fab logs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise Exit(code=141) from None
    except OSError as error:
        raise Exit(f"{error.filename or 'Error'}: {error.strerror or error}", 1) from None


@contextlib.contextmanager
def _terminal_restored() -> Iterator[None]:
    """Ctrl-C at a password prompt, which runs in another thread, would leave echo off."""
    modes = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        yield
    except KeyboardInterrupt:
        if modes and termios.tcgetattr(0) != modes:
            termios.tcsetattr(0, termios.TCSANOW, modes)
        raise
