"""Decide which failure of a program was a crash: one that the shell never tested."""

from __future__ import annotations

import os
import re
import signal

from .calls import Handling
from .programs import runs_own_script, starts_shell
from .runs import Run, Runs
from .syntax import ASSIGNMENT, SyntaxNode
from .trace import Trace

TIMED_OUT = 124  # `timeout` stopped it, as the script asked
_STOPPED = {128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)}
_TESTS = ("[", "[[", "((", "test")
_DECLARATIONS = ("", "export", "local", "declare", "readonly")
_JUMPS = ("break", "continue", "exit", "return")
_LOOPS = ("for", "while", "until")
_KILLS_BY_NAME = re.compile(r"\b(pkill|killall|xargs.* kill)\b")
_IMPORTS = re.compile(r"((import|from) [\w., ]+;? *)+")


class CrashFinder:
    def __init__(self, trace: Trace, runs: Runs, trial_folder: str) -> None:
        self._trace, self._trial_folder = trace, trial_folder
        self._runs, self._handling_of = list(runs.all.values()), runs.handling_of
        self._followed = {run.step.previous for run in self._runs if not run.step.fork}
        self._tries: dict[tuple[SyntaxNode, str], list[Run]] = {}
        for run in self._runs:
            self._tries.setdefault((run.node, run.step.shell), []).append(run)
        self._kills_by_name = any(_KILLS_BY_NAME.search(s.text) for s in runs.sources.values())

    def first_crash(self) -> Run | None:
        """Not a script, if a command in it crashed."""
        crashes = [run for run in self._runs if run.status and self.is_crash(run)]
        callers = {caller for run in crashes for caller in run.callers()}
        return next((run for run in crashes if run not in callers), None)

    def is_crash(self, run: Run) -> bool:
        if not self._counts(run) or any(map(self._was_stopped, [run, *run.callers()])):
            return False
        if run.status == 128 + signal.SIGPIPE and run.node.later:  # its reader had read enough
            return False
        return not self._is_tested(run) or self._is_last_retry(run)

    def excuses(self, run: Run) -> bool:
        """Whether a crash somewhere inside it is allowed, or its own failure was tested."""
        frames = (run, *run.callers())
        if any(self._handling_of(frame) is Handling.ALLOWS for frame in frames):
            return True
        return any(map(self._was_stopped, frames)) or self._is_tested(run, run.status != 0)

    def _counts(self, run: Run) -> bool:
        frames = (run, *run.callers())
        shells = {frame.step.shell for frame in frames}
        if shells & self._trace.calls.keys() and not runs_own_script(
            run.words, run.step.folder, self._trial_folder
        ):
            return False
        if any(self._handling_of(frame) is Handling.ALLOWS for frame in frames):
            return False
        shells -= self._trace.calls.keys()
        starters = (self._trace.shells[shell].caller for shell in shells)
        is_ours = all(
            starts_shell(caller.words)
            for position in starters
            for caller in run.callers()
            if caller.step.position == position
        )
        return is_ours and run.is_program(self._trial_folder)

    def _was_stopped(self, run: Run) -> bool:
        """By the script, on purpose."""
        if run.status == TIMED_OUT and "timeout" in map(os.path.basename, run.words):
            return True
        is_background = any(node.is_background for node in run.node.ancestors())
        if is_background and run.status in _STOPPED and self._kills_by_name:
            return True
        # A subshell that is killed later may have had a real crash before.
        is_last = run.step.position not in self._followed
        return bool(self._trace.killed & {*run.job, *[run.step.pid] * is_last})

    def _is_tested(self, run: Run, is_known: bool = True) -> bool:
        """Follows the status outwards, for as long as the shell still has it."""
        status = _Status(is_known)
        for frame in (run, *run.callers()):
            if frame is not run:
                status.returns_to(frame, is_shell=frame.step.shell != run.step.shell)
            node = frame.node
            while node.parent and node.kind != "function":
                if node.is_background:
                    return status.is_known and self._is_waited_for(frame)
                if status.is_tested_around(node, frame, run):
                    return True
                node = node.parent
            if status.is_known and self._handling_of(frame) is Handling.TESTS:
                return True
        return False

    def _is_waited_for(self, run: Run) -> bool:
        """By a `wait` whose status is tested."""
        waits = [
            r for r in self._runs if r.words[:1] == ["wait"] and r.step.shell == run.step.shell
        ]
        waited_at = self._trace.waited_at.get((run.job or [run.step.pid])[-1], -1)
        own = [wait for wait in waits if wait.step.order < waited_at][-1:]
        for_any = [wait for wait in waits if "-n" in wait.words and wait.status == run.status]
        return any(wait.status and self._is_tested(wait) for wait in own + for_any)

    def _is_last_retry(self, run: Run) -> bool:
        """A loop gave up on it, and no other program did its work."""
        tries = self._tries[run.node, run.step.shell]
        if len(tries) < 2 or tries[-1] is not run or not all(r.status for r in tries):
            return False
        if _is_probe(run) or not any(_is_retry_loop(r.node) for r in (run, *run.callers())):
            return False
        later = (r for r in self._runs if r.step.order > run.step.order and r.status == 0)
        return not any(r.is_program(self._trial_folder) for r in later)


class _Status:
    """A failure's status on its way out of the commands around it."""

    def __init__(self, is_known: bool) -> None:
        self.is_known = is_known  # no later status has replaced it
        self._is_leaving = False  # by `|| exit 1`

    def returns_to(self, caller: Run, is_shell: bool) -> None:
        if caller.status is not None:
            self.is_known, self._is_leaving = bool(caller.status), False
        self._is_leaving &= not is_shell

    def is_tested_around(self, node: SyntaxNode, frame: Run, run: Run) -> bool:
        """Goes from the node to its parent."""
        parent, options = node.parent, frame.step.options
        assert parent
        if parent.kind == "pipeline":
            last = parent.children[-1]
            has_failed_too = node is frame.node and frame.last_status
            if node.later and not (":pipefail:" in options or has_failed_too or _is_search(last)):
                self.is_known = False
            self._is_leaving &= len(parent.children) == 1
            return parent.is_negated and self.is_known
        if parent.kind == "chain":
            return not self._is_leaving and self._is_tested_in_chain(node, parent, run)
        if parent.kind == "list":
            if node.later and _tests_status(node.later[0], frame, self.is_known):
                return True
            if node.later and not (self._is_leaving or ":errexit:" in options):
                self.is_known = False
            return parent.is_condition and self.is_known and not self._is_leaving
        if parent.kind in _LOOPS and not (self._is_leaving or ":errexit:" in options):
            self.is_known = False
        if parent.kind in ("subshell", "substitution"):
            self._is_leaving = False
        if node.kind == "substitution":
            self.is_known &= parent.kind == "command" and not parent.name
            return parent.name in _TESTS
        return False

    def _is_tested_in_chain(self, pipeline: SyntaxNode, chain: SyntaxNode, run: Run) -> bool:
        rest = list(zip(chain.operators[pipeline.place :], pipeline.later))
        if handler := next((later for operator, later in rest if operator == "||"), None):
            last = _last_command(handler)
            self._is_leaving = self.is_known and _leaves_with_failure(last)
            # `|| true` says that nothing before it matters.
            return last.words in (["true"], [":"]) or (self.is_known and not self._is_leaving)
        # In `train && copy` nothing is done about a failure. In `train && break`, something is.
        names = (_last_command(later).name for _, later in rest)
        is_decision = any(name in _JUMPS + _DECLARATIONS for name in names)
        return self.is_known and bool(rest) and (is_decision or _is_probe(run))


def _last_command(node: SyntaxNode) -> SyntaxNode:
    while node.kind in ("pipeline", "chain", "list", "group") and node.children:
        node = node.children[-1]
    return node if node.kind == "command" else _NO_COMMAND


_NO_COMMAND = SyntaxNode("command", None, 0)
_NO_COMMAND.words = ["("]


def _leaves_with_failure(command: SyntaxNode) -> bool:
    return command.name in ("exit", "return") and command.words[1:] != ["0"]


def _is_search(stage: SyntaxNode) -> bool:
    """`grep -q`, which turns the output before it into an answer."""
    return stage.name in ("grep", "egrep") and any(re.match(r"-\w*q", w) for w in stage.words)


def _is_probe(run: Run) -> bool:
    """It only asks whether something is installed."""
    last = run.words[-1] if run.words else ""
    return last in ("--version", "-V") or (
        run.words[-2:-1] == ["-c"] and bool(_IMPORTS.fullmatch(last))
    )


def _tests_status(chain: SyntaxNode, frame: Run, is_known: bool) -> bool:
    """True if it starts by testing `$?`, or by keeping that in a variable which is tested."""
    stage = chain.children[0].children[0]
    first = stage if stage.kind == "case" else next(stage.commands(), stage)
    reading = re.compile(r"PIPESTATUS|\$\{?\?" if is_known else "PIPESTATUS")
    words = [word for word in first.words if reading.search(word)]
    if words and (first.kind == "case" or first.name in _TESTS):
        return True
    names = [re.split(r"\W", word)[0] for word in words if ASSIGNMENT.match(word)]
    tests = " ".join(
        " ".join(node.words) for node in frame.source.root.commands() if node.name in _TESTS
    )
    tests += " ".join(re.findall(r"\bcase (\S+)", frame.source.text))
    return any(re.search(rf"\b{name}\b", tests) for name in names)


def _is_retry_loop(node: SyntaxNode) -> bool:
    """True if a loop around it ends once it succeeds."""
    for parent in node.ancestors():
        if parent.kind in _LOOPS:
            if node.is_condition:
                return parent.kind == "until"
            return any(each.name in ("break", "exit", "return") for each in parent.commands())
        node = parent
    return False
