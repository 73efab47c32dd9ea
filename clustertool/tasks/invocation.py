"""What all tasks share: the cluster flag, questions, errors and exit statuses."""

from __future__ import annotations

import atexit
import contextlib
import copy
import functools
import gc
import getpass
import inspect
import io
import os
import sys
import termios
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fabric import Task
from invoke.context import Context
from invoke.exceptions import Exit
from invoke.parser.argument import Argument

from clustertool.config.item import Item
from clustertool.errors import ClusterToolError, InputError
from clustertool.model.text import plain
from clustertool.report.hints import hinting, pasteable, program_name
from clustertool.tasks.examples import EXAMPLES
from clustertool.tasks.fabric_flags import apply_fabric_flags, refuse_remainder
from clustertool.tasks.terminal.ticker import aside

if TYPE_CHECKING:
    from clustertool.api.cluster import Cluster
    from clustertool.api.sweep import Sweep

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


class Invocation:
    """Handed to a task in place of Fabric's context."""

    def __init__(self, cluster_file: str | None) -> None:
        self.cluster_file = cluster_file
        self.on_terminal = sys.stdin is not None and sys.stdin.isatty()
        self._ask = _ask_secret if self.on_terminal else None

    @functools.cached_property
    def cluster(self) -> Cluster:
        return self._load(or_as_launched=False)

    def sweep(self, name: str | None) -> Sweep:
        """It says which version the name means."""
        sweep = self.cluster.sweep(name)
        while sweep.notices:
            note(sweep.notices.pop(0))
        return sweep

    def tolerate_a_broken_file(self) -> None:
        """A cluster file that is invalid, missing or hung must not keep a cluster running."""
        self.cluster = self._load(or_as_launched=True)

    def confirm(self, question: str, yes: bool) -> None:
        if self.on_terminal and not yes and not self.agrees(question):
            raise ClusterToolError("Nothing was changed.")

    def agrees(self, question: str) -> bool:
        """With no terminal to ask on, the answer is no."""
        if not self.on_terminal:
            return False
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def close(self) -> None:
        if "cluster" in self.__dict__:
            self.cluster.close()

    def _load(self, or_as_launched: bool) -> Cluster:
        from clustertool.api.cluster import Cluster

        cluster = Cluster.load(self.cluster_file, ask=self._ask, or_as_launched=or_as_launched)
        for text in cluster.notices:
            note(text)
        return cluster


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


def note(text: str) -> None:
    """For the user, and not part of the output."""
    with aside():
        print(pasteable(text), file=sys.stderr, flush=True)


def tell(text: str) -> None:
    """Output that is for people, and may name the next command."""
    print(pasteable(text), flush=True)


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


def required(flag: str, value: str | None, example: str) -> str:
    if not value:
        raise InputError(f"--{flag} is needed, as in --{flag} {example}")
    return value


def or_all(hosts: str | None) -> str:
    """An empty `--hosts "$UNSET"` stays empty, and is refused."""
    return "all" if hosts is None else hosts


def whole_number(flag: str, value: object, least: int = 0, most: int = 65535) -> int | None:
    return None if value is None else _item(flag, value).integer(least=least, most=most)


def seconds(flag: str, value: object) -> float | None:
    return None if value is None else _item(flag, value).duration_s(0)


def _item(flag: str, value: object) -> Item:
    return Item(str(value), "the command line", f"--{flag}", quoted=True)


def _ask_secret(question: str) -> str:
    try:
        with aside():
            return getpass.getpass(question)
    except EOFError:
        return ""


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
