"""What takes several lines to understand: tables, tracebacks, and lines under a heading. No I/O.

It sees every line of a flood, so a line's role is looked up by its shape, in which all digits
are alike. Each line that it passes on can then be read by itself.
"""

from __future__ import annotations

import enum
import re
from typing import Callable, Match, NamedTuple

from .coco import Coco, is_coco
from .labels import EVALUATION, PART, SETTINGS, SETTINGS_WORD, SPLIT, Label, as_word, split_in
from .lines import MAX_LINE_BYTES, Values
from .tables import Tables, cells_of, is_header, is_row

KNOWN_SHAPES = 2000
MAX_HEADING = 40  # characters, less any rules around it
MAX_IDLE_LINES = 4  # between a heading and its values
MAX_QUOTED_LINES = 20

_LOGGERS_PREFIX = re.compile(
    r"(?:\[(?:rank|default)\d+\]: ?)?(?:(?:\[[A-Z]+\|[\w.:]+\] [-\d :,]+>>"
    r"|.{0,80}?(?<![A-Za-z])(?:INFO|DEBUG|WARNING|ERROR)(?![A-Za-z])"
    r"(?::[\w.]+:| *\| [\w.:<>]+ -| - [\w.]+ -|\]? *[-:|\]](?![-=]))?"
    r"|\[?(?:\d{4}-)?\d\d[-/]\d\d[ T][\d:.,]{8,15}(?: [\w.]+)?\]?(?: -|:| \[info *\])?"
    r"|[IWE]\d{4} [\d:.]+ +\d+ [\w.]+:\d+\]) ?)?(?:copypaste: )?"
)
_MAY_HAVE_PREFIX = re.compile(r"[:\]]|INFO|DEBUG|WARNING|ERROR")
_RULE = re.compile(r"[-=_+*#~:| \u2500-\u257f]*")
_FRAME = re.compile(
    r' *(?:[|>] +)?File "[^"]+", line \d|\S+:\d+: \w*Warning: |(?:Cell In ?\[|File \S+:\d)'
)
_TRACEBACK = "Traceback (most recent call last):"
_PREFIXED_FRAME = re.compile(r'(.{1,100}?)  File "[^"]+", line \d')  # as behind srun's `0: `
_ANY_ERROR = re.compile(r"[\w.<>]*[A-Z]\w*(?:: |$)")
_MORE_MESSAGE = re.compile(r"  |.* [a-z]+ [a-z]+[.!]?$")  # indented, or a sentence
_DIGIT = re.compile(r"\d")
_BRANCH = ("├── ", "└── ")
_ERROR = re.compile(r"[\w.]*(?:Error|Exception)(?::|$)")
_ARROW = re.compile(r"-*> +\d+ ")
_PAIR = re.compile(r"[\w)\]'\"](?!(?<=\d):\d\d(?![\d.])) *[=:][ \t\[]*[-+]?[\d.]|[A-Za-z] \.{3,} ")
_MOVES_ON = re.compile(
    r"(?i)(?<![a-z_])(?:epoch|step|iter|iteration|batch)[ :=\['\"]+\d|\[ *\d+/ *\d+"
)
_LISTED_COUNTER = re.compile(r"(?: +['\"]?\w+['\"]? *[=:]|\w+ +=) *[\d.]+,?")  # among results
_MAY_BE_LAID_OUT = re.compile(r"[\d\t|*=#:({\u2500-\u257f]|  |--|[,;]\S")
_BAR = re.compile(r"\d%\||it/s|s/it|━")
_HEADING_WORDS = (
    rf"{SPLIT}|{SETTINGS_WORD}|results?|metrics|scores|performance|report|summary|stats|statistics"
    r"|(?:data)?set|data|split|phase|on|the|of|for|at|after|running|final|model|epoch|step|\d+"
    r"|(?<=ing |ion |est )on \d+ (?:samples|examples|images|batches)"
    rf"|(?:using|loaded|experiment|run|command[- ]line) (?:{SETTINGS_WORD})"
)
_HEADING = re.compile(
    r"(?i)(?:\[[a-z_]+\] )?[\W_]*"
    rf"(?:(?:{_HEADING_WORDS})(?:[\W_]+|$)){{1,8}}?(?:(?<=for )(\w+):)?"
)
# `Running inference on the val set...` heads the values that follow, as `Validation:` would.
_ANNOUNCEMENT = re.compile(
    r"(?i)(?:\[[a-z_]+\] )?[\W_]*(?:now )?"
    r"(?:(?:evaluat|validat|test|scor|predict)ing(?: [a-z]+){0,4}"
    r"|[a-z]+ing(?: [a-z]+){0,2} (?:inference|evaluation|metrics|predictions))"
    rf" (?:on|for) (?:the )?(?P<split>{SPLIT})"
    r"(?:[ _]?(?:(?:data)?set|data|split))?(?: \(\d[\d,]* [a-z]+\))?[\W_]*"
)
_ENDS_IN_A_SPLIT = re.compile(  # `net: scores on the valid set:`
    rf"(?i)(?!.*(?:best|\d\.\d)).* on (?:the )?(?P<split>{SPLIT}) (?:(?:data)?set|data|split):"
)
_OF_SETTINGS = re.compile(rf"(?i)(?<![a-z])(?:{SETTINGS_WORD})(?![a-z])")
_SETTINGS_CALL = re.compile(r"(?:.*[ =])?\w*(?:Arguments|Config|Namespace|Args) ?[({]")
_DANGLING = re.compile(r"(?:^| )([A-Za-z][\w./@-]*:)$")
_WRAPPED = re.compile(r" {20,}-?\d| *-?\d+\.\d+%?$")
_VARYING = re.compile(rf"((?i:class|{PART}) [#\[]?\d+)|(?<![A-Za-z@])[-\d.]+(?:e-?\d+)?| ")
_KEY = re.compile(r"[-\s'\"]*[A-Za-z_][\w./ -]*['\"]?\s*(?:[=:]|\.{3})|\s*[\]})]")


class LineRole(enum.Enum):
    TEXT = enum.auto()
    VALUES = enum.auto()
    STEP = enum.auto()  # values with an epoch or a step, which no heading speaks of
    BAR = enum.auto()
    RULE = enum.auto()  # or a blank line
    HEADER = enum.auto()
    ROW = enum.auto()
    HEADING = enum.auto()
    FRAME = enum.auto()
    BOXED_TRACEBACK = enum.auto()
    COCO = enum.auto()


_STARTS = (
    LineRole.HEADER,
    LineRole.ROW,
    LineRole.HEADING,
    LineRole.FRAME,
    LineRole.BOXED_TRACEBACK,
    LineRole.COCO,
)


class Line(bytes):
    """One that the lines before it say something of."""

    heading = Label()
    cells: list[Values] | None = None
    mark = b""  # tells it from lines of the same shape that give other series


class _Form(NamedTuple):
    role: LineRole
    dangles: bool  # it ends in a name, whose value may have wrapped


class Blocks:
    def __init__(self, text_of: Callable[[bytes], str]) -> None:
        self._text_of = text_of
        self._forms: dict[bytes, _Form] = {}
        self._tables = Tables()
        self._is_idle = True
        self._dangling = b""
        self._traceback = _Traceback()
        self._coco = Coco()
        self._section: _Section | None = None

    def take(self, lines: list[bytes], shapes: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """The lines that are worth reading, and their shapes."""
        if len(self._forms) > KNOWN_SHAPES:
            self._forms = {}
        distinct = set(shapes)
        for shape in distinct - self._forms.keys():
            body = self._body(shape) if len(shape) <= MAX_LINE_BYTES else "="
            self._forms[shape] = _Form(_role_of(body), bool(_DANGLING.search(body[-100:])))
        forms = self._forms
        starts = {
            shape for shape in distinct if forms[shape].role in _STARTS or forms[shape].dangles
        }
        if self._is_idle and not starts:
            return lines, shapes
        kept_lines, kept_shapes = [], []
        for line, shape in zip(lines, shapes):
            if shape in starts or not self._is_idle:
                taken = self._take(line, forms[shape])
                if taken is not line:
                    mark = taken.mark if isinstance(taken, Line) else b""
                    line, shape = taken, shape + b"\0" + mark  # so that a skim reads one of each
            if line:
                kept_lines.append(line)
                kept_shapes.append(shape)
        return kept_lines, kept_shapes

    def _take(self, line: bytes, form: _Form) -> bytes:
        role, dangling = form.role, self._dangling
        body = self._body(line) if len(line) <= MAX_LINE_BYTES else "="
        name = _DANGLING.search(body[-100:]) if form.dangles else None
        self._dangling = name[1].encode() if name else b""
        self._is_idle = False
        if self._traceback.holds(body, role):
            return b""
        if role is LineRole.COCO:
            summary, values = Line(line), self._coco.take(body)
            summary.cells, summary.mark = [values], repr(values.labels).encode()
            return summary
        if dangling and _WRAPPED.match(body):
            line, role = dangling + b" " + line.lstrip(), LineRole.VALUES
        cells = self._tables.take_row(cells_of(body)) if role is LineRole.ROW else None
        is_in_table = cells is not None or role in (LineRole.HEADER, LineRole.RULE, LineRole.BAR)
        if role is LineRole.HEADER:
            self._tables.take_header(cells_of(body))
        elif not is_in_table and role is not LineRole.ROW:
            self._tables.interrupt()
        heading = self._heading(body, LineRole.VALUES if role is LineRole.ROW else role)
        self._is_idle = not (is_in_table or role is LineRole.ROW or self._section or self._dangling)
        if cells is None and not heading:
            return line
        marked = Line(line)
        marked.heading, marked.cells = heading or Label(), cells
        return marked

    def _heading(self, body: str, role: LineRole) -> Label | None:
        section = self._section
        if section and not (role is LineRole.HEADING and not section.holds(body)):
            if section.goes_on(body, role):
                return section.label
            section = None
        self._section = _Section(body) if role is LineRole.HEADING else section
        return None

    def _body(self, raw: bytes) -> str:
        return without_prefix(self._text_of(raw))


def without_prefix(text: str) -> str:
    prefix = _LOGGERS_PREFIX.match(text) if _MAY_HAVE_PREFIX.search(text, 0, 90) else None
    return text[prefix.end() :] if prefix else text


class _Traceback:
    """Its source lines, and the error that ends it."""

    def __init__(self) -> None:
        self._depth: int | None = None  # of the last frame
        self._prefix = ""  # of that frame, with all digits alike
        self._quoted = 0
        self._is_boxed = self._awaits_error = self._is_in_message = False

    def holds(self, body: str, role: LineRole) -> bool:
        if self._is_boxed or role is LineRole.BOXED_TRACEBACK:
            self._is_boxed = body.lstrip()[:1] in ("╭", "│")
            return self._is_boxed
        if role is LineRole.FRAME:
            self._begin_frame(body)
            return True
        if self._depth is None:
            return False
        if self._prefix and _DIGIT.sub("1", body[: len(self._prefix)]) == self._prefix:
            body = body[len(self._prefix) :]
        self._quoted += 1
        if self._quoted <= MAX_QUOTED_LINES and self._goes_on(body, role, self._depth):
            return True
        text = body.lstrip(" |")
        is_error = _ERROR.match(text) or (
            self._awaits_error and _ANY_ERROR.match(text) and not split_in(text.partition(":")[0])
        )
        self._is_in_message, self._awaits_error = bool(is_error), False
        self._depth, self._quoted = self._depth if is_error else None, 0
        return self._is_in_message

    def _begin_frame(self, body: str) -> None:
        prefixed = None if _FRAME.match(body) else _PREFIXED_FRAME.match(body)
        self._prefix = _DIGIT.sub("1", prefixed[1]) if prefixed else ""
        self._depth, self._quoted = _depth(body[len(self._prefix) :]), 0
        self._awaits_error |= body.endswith(_TRACEBACK)
        self._is_in_message = False

    def _goes_on(self, body: str, role: LineRole, depth: int) -> bool:
        if self._is_in_message:
            is_prose = role in (LineRole.TEXT, LineRole.VALUES) and not split_in(body)
            return is_prose and bool(_MORE_MESSAGE.match(body))
        return bool(_depth(body) > depth or _ARROW.match(body) or not body)


class _Section:
    """The lines under `***** Eval results *****` or `Config:`."""

    def __init__(self, heading: str) -> None:
        announced = _announcement(heading)
        match = _HEADING.fullmatch(announced["split"] if announced else heading)
        is_settings = not match or _OF_SETTINGS.search(match[0])
        word = SETTINGS if is_settings else as_word(match[1] or "") if match else ""
        split = split_in(match[0].replace("_", " ")) if match and not is_settings else ""
        self.label = Label(split, word)
        self._indent = _indent(heading)
        self._is_indented = False
        self._closer = {"(": ")", "{": "}"}.get(heading[-1], "")
        self._seen: set[str] = set()
        self._idle = 0
        self._is_tree = False
        self._braces: int | None = None  # that are open, if the settings are one printed dict

    def holds(self, body: str) -> bool:
        """Settings may have a part that is called `test:`."""
        is_drawn = body.startswith(_BRANCH) or (self._is_tree and body.startswith("│"))
        return self.label.word == SETTINGS and (is_drawn or _indent(body) > self._indent)

    def goes_on(self, body: str, role: LineRole) -> bool:
        if self.label.word == SETTINGS and not self._seen:
            self._is_tree |= body.startswith(_BRANCH)
            if self._is_tree:
                return body.lstrip().startswith(("│", *_BRANCH)) or body.startswith("    ")
            if self._braces is not None:
                if self._braces <= 0 or not (self.holds(body) or body.startswith("}")):
                    return False
            elif body.startswith("{") and not (self._closer or role is LineRole.STEP):
                self._braces = 0
            if self._braces is not None:
                self._braces += body.count("{") - body.count("}")
                return True
        if role is LineRole.RULE:
            if not body and self.label.split in EVALUATION:
                return True
            return not self._seen or bool(re.search(r"[|+\u2500-\u257f]", body))
        is_deeper = _indent(body) > self._indent and role is not LineRole.BAR
        if self._closer and body.strip().rstrip(",") == self._closer and not is_deeper:
            return False
        if self.label.word == SETTINGS:
            self._is_indented |= is_deeper and not self._seen
            is_listed = role is LineRole.HEADER or body.startswith(tuple("|│┃")) or _KEY.match(body)
            if self._is_indented:
                return is_deeper and self._is_new(body + str(len(self._seen)))
            is_alone = len(_PAIR.findall(body)) < 2 or self._closer
            return bool(is_listed and is_alone) and role is not LineRole.STEP and self._is_new(body)
        if role is LineRole.STEP or (self.label.split not in EVALUATION and not is_deeper):
            return False
        if role is LineRole.VALUES:
            return self._is_new(body)
        self._idle += role is not LineRole.BAR
        return self._idle <= MAX_IDLE_LINES and (role is not LineRole.TEXT or not self._seen)

    def _is_new(self, body: str) -> bool:
        """A line that comes again is of a loop, and no longer of this section."""
        key = body if self._is_indented else _VARYING.sub(r"\1", body)
        is_new = key not in self._seen and len(self._seen) < KNOWN_SHAPES
        self._seen.add(key)
        return is_new


def _role_of(body: str) -> LineRole:
    if _RULE.fullmatch(body):
        return LineRole.RULE
    if len(body) <= 3 * MAX_HEADING and _announcement(body):
        return LineRole.HEADING
    if len(body) > MAX_HEADING and not _MAY_BE_LAID_OUT.search(body):  # most of a log's prose
        return LineRole.TEXT
    if _FRAME.match(body) or ('  File "' in body and _PREFIXED_FRAME.match(body)):
        return LineRole.FRAME
    if body.endswith(_TRACEBACK) and not (_PAIR.search(body) or _BAR.search(body)):
        return LineRole.FRAME
    if is_coco(body):
        return LineRole.COCO
    if body.startswith("╭") and "Traceback" in body:
        return LineRole.BOXED_TRACEBACK
    if _is_heading(body):
        return LineRole.HEADING
    described = re.sub(r": +\d+%[| ].*", "", body) if "%" in body else body
    if described.strip() and not _PAIR.search(described) and not _BAR.search(described):
        cells = cells_of(body)
        if is_row(cells):
            return LineRole.ROW
        if is_header(cells):
            return LineRole.HEADER
    if _BAR.search(body):
        return LineRole.BAR
    if _MOVES_ON.search(body) and not _LISTED_COUNTER.fullmatch(body):
        return LineRole.STEP
    return LineRole.VALUES if _PAIR.search(body) or re.search(r"\d\.\d", body) else LineRole.TEXT


def _announcement(body: str) -> Match[str] | None:
    sentence = _ANNOUNCEMENT.fullmatch(body) if "ing " in body else None
    return sentence or (_ENDS_IN_A_SPLIT.fullmatch(body) if body[-1:] == ":" else None)


def _is_heading(body: str) -> bool:
    if body[-1] in "({" and _SETTINGS_CALL.fullmatch(body[-MAX_HEADING:]):
        return True
    if len(body) > 3 * MAX_HEADING or not _HEADING.fullmatch(body):
        return False
    is_telling = split_in(body.replace("_", " ")) or _OF_SETTINGS.search(body)
    has_a_value = re.search(r"\d\.\d|[|│┃]|\w  +\w", body) or (
        _PAIR.search(body) and not _MOVES_ON.search(body)
    )
    return bool(is_telling and not has_a_value)


def _depth(body: str) -> int:
    """An exception group draws a bar down its left side."""
    return len(body) - len(body.lstrip(" \t|>"))


def _indent(body: str) -> int:
    return len(body) - len(body.lstrip())
