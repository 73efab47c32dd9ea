"""How the trials of a sweep are run and ranked: the sweep file, less its settings."""

from __future__ import annotations

import re
from collections.abc import Mapping

from msgspec import Struct, field

from clustertool.model.command.args_json import ParameterFormats
from clustertool.model.command.bash_syntax import PLACEHOLDER
from clustertool.model.command.template import Command
from clustertool.model.search_method import SearchMethod
from clustertool.model.space import Setting, texts, typed

_PYTHON = re.compile(r"\s*(\w+=[\w.,/-]*\s+)*((?:~?/|\.)[\w./+-]*/python[\d.]*)\s")


class Gang(Struct, frozen=True):
    nodes: int
    launcher: str = ""
    takes_whole_nodes: bool = True  # else `gpus` on each
    processes: int = 0  # on each node; 0 is one a GPU
    join_timeout_s: float = 300
    allows_open_ports: bool = False  # of a Ray that has no tokens

    @property
    def is_served(self) -> bool:
        """Only the first node runs the command, and the others may be of any kind."""
        return self.launcher == "ray"


def python_of(command: str) -> str:
    """The interpreter, if the command names it by its path. It is safe to give to bash."""
    found = _PYTHON.match(command)
    return found[2] if found else ""


class ResumeRules(Struct, frozen=True):
    command: Command | None = None  # with `resume_args`; None if there are none
    start: str = ""  # `resume_from`
    pattern: str = ""
    keep: int = 0  # 0 keeps all

    def start_for(self, params: Mapping[str, str]) -> str:
        return PLACEHOLDER.sub(lambda match: params.get(match[1], ""), self.start)

    @property
    def names(self) -> set[str]:
        return set(PLACEHOLDER.findall(self.start)) | (
            self.command.names if self.command else set()
        )


class TimeLimits(Struct, frozen=True):
    """Zero is no limit."""

    stall_after_s: float = 0
    startup_s: float = 0
    on_stall: str = "stop"
    progress: tuple[str, ...] = ()
    slice_s: float = 0
    max_slices: int = 0
    timeout_s: float = 0


class OnFinish(Struct, frozen=True):
    hooks: tuple[Command, ...] = ()
    timeout_s: float = 3600
    shutdown: bool = False


DEFAULT_GRACE_S = 30.0


class Metric(Struct, frozen=True):
    name: str
    goal: str = "minimize"
    pattern: str = ""
    rank_by: str = "last"  # or "best"
    target: float | None = None  # once a trial reaches it, no more are started
    allow_crashes: bool = False  # a trial may win although a part of it crashed


class SweepPlan(Struct, frozen=True):
    """How every trial of a sweep is run and ranked."""

    command: Command
    metric: Metric | None = None
    before: tuple[Command, ...] = ()
    env: dict[str, str] = {}
    retries: int = 0
    stop_signal: str = "TERM"
    stop_grace_s: float = DEFAULT_GRACE_S
    pause_after: int = 3
    plot: tuple[str, ...] = ()
    resuming: ResumeRules = ResumeRules()
    clocks: TimeLimits = TimeLimits()
    finish: OnFinish = OnFinish()
    method: SearchMethod = SearchMethod()
    repeat_over: str = ""
    gpus: int = 1
    max_parallel: int = 0
    formats: ParameterFormats = field(default=ParameterFormats(), name="handover")
    gang: Gang | None = None
    tty: bool = False

    @property
    def names(self) -> set[str]:
        return self.command.names | self.resuming.names

    def scripts(self, setting: Setting) -> tuple[str, str, dict[str, str]]:
        """For bash: a fresh start, a resumption, and the variables that both read."""
        prologue, variables = self.formats.prologue(setting, self.names - setting.keys())
        given = texts(setting), typed(setting), self.formats.hydra
        fresh, values = self.command.script(*given)
        resumed, more = (self.resuming.command or self.command).script(*given)
        return prologue + fresh, prologue + resumed, {**variables, **values, **more}

    def command_line(self, setting: Setting, built_ins: Mapping[str, str]) -> str:
        """For people to read."""
        known = {**self.formats.built_ins(setting, self.command.names), **built_ins}
        return self.command.filled(texts(setting), known, typed(setting), self.formats.hydra)
