"""Find each step of a trace in its script, and the status that belongs to it."""

from __future__ import annotations

import collections
import contextlib
import os
import re
from typing import Iterator

from .calls import Handling, handling_at
from .programs import expanded, is_program, is_within
from .recipes import may_fail
from .syntax import Script, SyntaxNode
from .trace import StartedChild, Step, Trace, after

MOST_SCRIPT_BYTES = 1 << 20
# Bash prints these in a way of its own, so only the text before them can be compared.
_REWRITTEN = re.compile(r"\$\(|\$'|[<>]\(|=\(|\$\"")
_DOWNLOADERS = ("curl", "wget")  # of an installer, which has its own ways with failures


class Run:
    """One start of one command."""

    def __init__(self, step: Step, source: Source, node: SyntaxNode, caller: Run | None) -> None:
        self.step, self.source, self.node, self.caller = step, source, node, caller
        self.words = expanded(source.words_as_run(node, step.text), step.values)
        self.status: int | None = None
        self.last_status: int | None = None  # of its pipeline's last stage
        self.job: list[str] = []  # the pids, if it was started in the background

    def callers(self) -> Iterator[Run]:
        run = self.caller
        while run:
            yield run
            run = run.caller

    def is_program(self, trial_folder: str) -> bool:
        return is_program(self.words, self.step.folder, self.step.path, trial_folder)


class Source(Script):
    def __init__(self, text: str, name: str = "", first_line: int = 1) -> None:
        """`name` is empty unless it is a file."""
        super().__init__(text)
        self.name, self._first_line = name, first_line
        self._by_key: dict[str, list[SyntaxNode]] = collections.defaultdict(list)
        self._unaliased: dict[SyntaxNode, list[str]] = {}
        commands = list(self.root.commands())
        defined = (
            each.partition("=")
            for node in commands
            if node.name == "alias"
            for each in map(_unquoted, node.words[1:])
        )
        aliases = {name: _words_in(value) for name, _, value in defined}
        for node in commands:
            self._by_key[key_of(node.words)].append(node)
            if aliases.get(node.name):
                at, words = node.words.index(node.name), node.words
                self._unaliased[node] = [*words[:at], *aliases[node.name], *words[at + 1 :]]
                self._by_key[key_of(self._unaliased[node])].append(node)

    def words_as_run(self, node: SyntaxNode, text: str) -> list[str]:
        """`text` is as bash printed it, which shows whether it expanded an alias."""
        words = self._unaliased.get(node)
        return words if words and key_of(words) == key_of(_words_in(text)) else node.words

    def nearest(self, words: list[str], line: int) -> list[SyntaxNode]:
        """Bash numbers a command of several lines by any of them, and strays in `$(...)`."""
        line += 1 - self._first_line
        alike = self._by_key.get(key_of(words)) or [
            node
            for key, nodes in self._by_key.items()
            if key[-1:] == "…" and key[:-1] and key_of(words).startswith(key[:-1])
            for node in nodes
        ]
        off = {n: max(self.line_at(n.start) - line, line - self.line_at(n.end), 0) for n in alike}
        return [node for node in alike if off[node] == min(off.values())]


class Runs:
    def __init__(self, trace: Trace, command: str, trial_folder: str) -> None:
        self.all: dict[str, Run] = {}  # by position, in the order of their starts
        self.sources: dict[tuple[str, str, int], Source] = {}
        self._trace, self._command, self._trial_folder = trace, command, trial_folder
        self._trainers = trace.trainers
        self._folders: dict[str, None] = {}
        self._handlings: dict[tuple[str, int, bool], Handling] = {}
        for step in trace.steps.values():
            if step.position in trace.calls:
                self.all[step.position] = self._called(step)
            elif step.shell in trace.shells and (run := self._located(step)):
                self.all[step.position] = run
                self._find_status(run)

    def handling_of(self, run: Run) -> Handling | None:
        """What the make or the Python that started it does about its failure, if one did."""
        step = run.step
        if step.position in self._trace.calls:
            if not (call := self._trace.calls[step.position]):
                return Handling.ALLOWS
            key = (call.file, call.line, step.pid in self._trainers)
            if key not in self._handlings:  # a helper may fail at every step
                self._handlings[key] = handling_at(text_of(call.file), *key[1:])
            return self._handlings[key]
        if step.shell not in self._trace.recipes or (
            run.caller and run.caller.step.shell == step.shell
        ):
            return None
        shell = self._trace.shells[step.shell]
        files = (os.path.join(shell.folder, name) for name in self._trace.recipes[step.shell])
        is_optional = any(may_fail(shell.text, text_of(file)) for file in files)
        return Handling.ALLOWS if is_optional else Handling.TESTS

    def place_of(self, run: Run) -> str:
        """Where the user wrote it, unless that is the trial's command."""
        if run.source.name:
            return f"{os.path.basename(run.source.name)}, line {run.source.line_at(run.node.start)}"
        for frame in (run, *run.callers()):
            if call := self._trace.calls.get(frame.step.position):
                return f"{os.path.basename(call.file)}, line {call.line}"
            if start := self._trace.starts.get(frame.step.position):
                return place_in(start)
            if makefiles := self._trace.recipes.get(frame.step.shell):
                return f"a recipe of {os.path.basename(makefiles[0])}"
        return ""

    def _called(self, step: Step) -> Run:
        """Of several commands, its status is only the last's. Their shell has a step for each."""
        source, call = self._source(step.text), self._trace.calls[step.position]
        commands = list(source.root.commands())
        caller = self.all.get(self._trace.shells[step.shell].caller)
        run = Run(step, source, commands[0] if len(commands) == 1 else source.root, caller)
        run.status = call.status if call else None
        return run

    def _located(self, step: Step) -> Run | None:
        shell, previous = self._trace.shells[step.shell], self.all.get(step.previous)
        self._folders[step.folder] = None
        caller = self.all.get(step.caller) or self.all.get(shell.caller)
        words = _words_in(step.text)
        for source in self._sources_of(step, previous, caller) if words else ():
            if not (nodes := source.nearest(words, step.line)):
                continue
            if step.is_echo:  # real only if the same command is written twice in a row
                nodes = [node for node in nodes if previous and _follows(node, previous)]
            elif previous and previous.source is source:
                nodes.sort(key=lambda node: node.start <= previous.node.start)
            is_evaluated = (
                previous and previous.words[:1] == ["eval"] and previous.source is not source
            )
            if previous and (is_evaluated or previous.source is source):
                caller = previous if is_evaluated else previous.caller
            return Run(step, source, nodes[0], caller) if nodes else None
        return None

    def _sources_of(self, step: Step, previous: Run | None, caller: Run | None) -> Iterator[Source]:
        shell = self._trace.shells[step.shell]
        for run in (previous, previous and previous.caller, caller):
            if run and run.words[:1] == ["eval"]:
                yield self._source(" ".join(run.words[1:]))
        if file := self._file_of(step):
            # Not such files as conda's, whose functions have their own ways with failures.
            if step.file == shell.script or is_within(file, self._trial_folder):
                yield self._source("", file)
        elif shell.top:
            yield self._source(self._command, first_line=int(shell.top))
        else:
            starter = self.all.get(shell.caller)
            if starter and not shell.text:
                yield self._input_of(starter, self._trace.inputs.get(step.shell, ""))
            else:
                yield self._source(shell.text)
            for run in (caller, *caller.callers()) if caller else ():  # for an exported function
                yield run.source

    def _input_of(self, run: Run, copy: str) -> Source:
        """The script that a shell reads from its standard input."""
        node = run.node
        feeder = node.parent.children[node.place - 1] if node.parent and node.place else node
        is_piped = feeder is not node and feeder.name == "cat"
        node = feeder if is_piped else node
        word = node.input_file or (node.words[1] if is_piped and len(node.words) == 2 else "")
        names = expanded([word], run.step.values)
        file = os.path.join(run.step.folder, names[0]) if names else ""
        if os.path.isfile(file):
            return self._source("", file)
        stages = run.node.parent.children if run.node.parent else []
        if copy and not any(stage.name in _DOWNLOADERS for stage in stages):
            return self._copied(copy)
        return self._source(node.input_text)

    def _copied(self, file: str) -> Source:
        if (key := ("", file, 1)) not in self.sources:
            self.sources[key] = Source(text_of(file))
        return self.sources[key]

    def _file_of(self, step: Step) -> str:
        """Its name is relative to where the shell was when it read it."""
        shell = self._trace.shells[step.shell]
        folders = [shell.folder] if step.file == shell.script else reversed(list(self._folders))
        files = (os.path.join(folder, step.file) for folder in folders)
        is_string = step.file == shell.script and (shell.top or shell.text)
        return "" if is_string else next(filter(os.path.isfile, files), "")

    def _source(self, text: str, file: str = "", first_line: int = 1) -> Source:
        key = (text, file, first_line)
        if key not in self.sources:
            self.sources[key] = Source(text or text_of(file), file, first_line)
        return self.sources[key]

    def _find_status(self, run: Run) -> None:
        if run.words[:1] == ["eval"]:  # the next step is inside it
            return
        self._read_status(run, run.node, run.step.position)
        # A subshell becomes its only command, and so only its parent learns the status.
        if run.status is None and run.step.fork and (stage := _stage_that_is(run.node)):
            self._read_status(run, stage, run.step.fork)
        # And so does a job its last command, in `cd a && python t.py &`.
        if run.status is None and not run.job and run.step.position not in self._trace.endings:
            is_alone = run.node.parent and len(run.node.parent.children) == 1
            run.status = self._trace.exits.get(run.step.pid) if is_alone else None

    def _read_status(self, run: Run, stage: SyntaxNode, position: str) -> None:
        pipeline = stage.parent
        if not (pipeline and pipeline.kind == "pipeline" and pipeline.parent):
            return
        # Bash makes a step for each plain command of a pipeline, before any of them has ended.
        position = after(position, sum(later.kind == "command" for later in stage.later))
        count = len(pipeline.children)
        statuses: list[int | None] = [None] * count
        if pipeline.parent.is_background and not pipeline.parent.operators:
            is_itself = stage is not run.node and not stage.later
            last = run.step.pid if is_itself else self._trace.jobs.get(position, "")
            run.job = self._trace.stages.get(last, [last])
            statuses = [*statuses, *map(self._trace.exits.get, run.job)][-count:]
        else:
            for ending in self._trace.endings.get(position, []):
                is_own = position.startswith(f"{ending.pid}.")
                if ending.order > run.step.order and (
                    is_own or not _is_part(ending.before, pipeline)
                ):
                    statuses = [*ending.statuses] if len(ending.statuses) == count else statuses
                    break
        run.status, run.last_status = statuses[stage.place], statuses[-1]


def place_in(start: StartedChild) -> str:
    return "".join(f"{os.path.basename(at.file)}, line {at.line}" for at in start.stack[:1])


def text_of(file: str) -> str:
    with contextlib.suppress(OSError), open(file, "rb") as opened:
        return os.fsdecode(opened.read(MOST_SCRIPT_BYTES))
    return ""


def key_of(words: list[str]) -> str:
    """The same for a command in its script, and as bash prints it."""
    text, *rest = _REWRITTEN.split(" ".join(words), maxsplit=1)
    return re.sub(r"[\s\\'\"]", "", text[:1000]) + "…" * bool(rest)


def _unquoted(word: str) -> str:
    return re.sub(r"""'([^']*)'|"([^"]*)\"""", lambda found: found[1] or found[2] or "", word)


def _words_in(text: str) -> list[str]:
    return next((node.words for node in Script(text).root.commands()), [])


def _is_part(text: str, pipeline: SyntaxNode) -> bool:
    """A process that began with such a command was forked before the pipeline's end."""
    if text.startswith(("for ", "case ", "((", "[[")):
        return any(stage.kind != "command" for stage in pipeline.children)
    key = text and key_of(_words_in(text))
    inside = (
        node
        for stage in pipeline.children
        for node in stage.commands()
        if node is not stage or len(pipeline.children) > 1
    )
    return bool(text) and any(key_of(node.words) == key for node in inside)


def _follows(node: SyntaxNode, previous: Run) -> bool:
    """True if bash runs it right after that."""
    earlier = previous.node
    for parent in previous.node.ancestors():
        if earlier.later:
            operator = parent.operators[earlier.place] if parent.kind == "chain" else ""
            is_skipped = operator == ("&&" if previous.status else "||")
            is_next = next(earlier.later[0].commands(), None) is node
            return is_next and not is_skipped and parent.kind in ("pipeline", "chain", "list")
        earlier = parent
    return False


def _stage_that_is(node: SyntaxNode) -> SyntaxNode | None:
    """The subshell, piped group or assignment of a `$(...)` with only this command in it."""
    for parent in node.ancestors():
        if parent.kind == "subshell" or (parent.kind == "group" and parent.later):
            return parent
        if parent.kind == "substitution":
            command = parent.parent
            is_assignment = command and command.kind == "command" and not command.name
            return command if is_assignment and not parent.later else None
        if len(parent.children) > 1 or parent.kind not in ("pipeline", "chain", "list"):
            break
    return None
