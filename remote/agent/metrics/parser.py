"""Numbers in a program's output. No I/O."""

from __future__ import annotations

import itertools
import re
from typing import Any

from .blocks import Blocks, Line, without_prefix
from .extremes import extreme_lines
from .labels import PLAIN, SETTINGS, Label
from .lines import (
    COUNTERS,
    MAX_LINE_BYTES,
    NamedValueFinder,
    Values,
    number_in,
    parse_line,
    spellings_of,
)
from .mappings import NULL
from .nulls import Nulls
from .progress_bars import PassProgress, bar_in, progress_in
from .rank_lines import RankLines

MAX_JSON_BYTES = 16 << 20
MAX_NAMES = 200
FLOOD_LINES = 100  # in one read
DRAWS_AT_FULL_RATE = 10_000
MAX_NAME_LENGTH = 100
OUR_NOTE = "clustertool: "  # in a saved log, these lines are not the program's
WANDB_ECHO = '{"_from": "wandb'
LESSER_ECHO = WANDB_ECHO + '.log"'  # outside a W&B sweep file, where all else comes first

_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\(B")
# Which of Ray's workers printed a line. Its driver's threads can run their lines together.
_PID = r"pid=\d+(?:, ip=[^\s()]+)?\)"
_RAY_WORKER = re.compile(rf"^\(.{{0,200}}?\b{_PID}|\((?:\w+ )?{_PID}")
_RAY_LOG = re.compile(r"\d{4}-\d\d-\d\d [\d:,]{12}\t[A-Z]+ \w+\.py:\d+ -- ")
_ENGINES_OWN = re.compile(
    r"\((?:raylet|gcs_server|autoscaler)\b[^()]*\) |Trial status: \d+ [A-Z]|SystemExit: "
    r"|\[\d{4}-\d\d-\d\d [\d:,]+ [DIWEC] \d+ \d+\] "  # Ray's C++, and then torch's
    r"|(?:\[rank\d+\]: ?)?\[(?:[IWE](?:\d{4} [\d:.]+)? \w+\.(?:cpp|hpp|cc|h):\d+|Gloo)\] "
)
_EPOCH = re.compile(rb"(?:poch|POCH)\D{0,3}\d+|/\d+ ")  # or a bar's length
_OUT_OF = re.compile(rb"1 ?/ *1")  # in a shape
_NULL = re.compile(NULL.encode())
_STARTS_JSON = re.compile(rb"[^{]{0,200}\{\s*[\"']")
# A bar that goes back to write `12/391` into itself is still one line.
_COUNT_WRITTEN_BACK = re.compile(rb"(?<!\x08)\x08+(?= *\d+/\d+ *[\r\n])")
_ALL_STEPS = re.compile(r"(?i)(?<![\w-])all (?:steps|horizons):?(?= +\w+ ?[=:] ?-?\d)")
_ONE_STEP = re.compile(r"(?i)(?<![\w-])step (\d{1,3})\b(?! ?/)")
_DIGITS_ALIKE = bytes.maketrans(b"023456789", b"111111111")


class Row(Values):
    """The values in one line."""

    kind = ""  # the split that it is of
    source = ""  # `wandb` for an echo of wandb.log
    progress: PassProgress | None = None
    is_repeat = False  # it holds further values of the same names, such as a class's
    is_late = False  # it was held back until its pass was over


class Redrawn(Row):
    """From a line that the next one writes over, as in a progress bar."""

    is_full = False
    is_keras = False  # which ends a bar, and only then, with a new line
    is_final = False


class Names:
    """Bounds the names that an attempt keeps. The sweep's metric always has room."""

    def __init__(self, metric: str) -> None:
        self._known = {metric} - {""}

    def admit(self, values: dict[str, float]) -> dict[str, float]:
        if self._known.issuperset(values):
            return values
        for name in values:
            is_text = name.encode(errors="ignore").decode() == name  # JSON allows half a character
            if len(self._known) < MAX_NAMES and 0 < len(name) <= MAX_NAME_LENGTH and is_text:
                self._known.add(name)
        return {name: value for name, value in values.items() if name in self._known}


class MetricReader:
    """Turns output, in chunks of any size, into a row of values for each line that has some."""

    def __init__(self, name: str = "", pattern: str = "") -> None:
        self.name = name
        self._pattern = re.compile(pattern) if pattern else None
        self._named = NamedValueFinder(name)
        self._name_shape = name.encode(errors="replace").translate(_DIGITS_ALIKE)
        self._names = Names(name)
        self._unfinished = b""
        self._ends_with_crlf = False
        self._draws = 0
        self._logged: set[str] = set()  # the names that were given to wandb.log
        self._blocks = Blocks(_text_of)
        self._ranks = RankLines()
        self._long: bytearray | None = None  # a line of JSON that is still coming
        self._is_after_batches = False  # that gave the metric, and no summary has closed them
        self._last_horizon: int | None = None  # since a line on all the steps of a forecast
        self._spelled = re.compile(
            spellings_of(name).encode(errors="replace").translate(_DIGITS_ALIKE)
        )
        self.nulls = Nulls()

    def feed(
        self, chunk: bytes, only_latest: bool = False, spare_metric: bool = False
    ) -> list[Row]:
        """With `only_latest`, a flood may give just each name's last values, and the metric's best.

        With `spare_metric`, that does not go for the lines that may hold the sweep's metric.
        """
        lines = self._lines(chunk)
        shapes = [line.translate(_DIGITS_ALIKE) for line in lines]
        lines, shapes = self._blocks.take(lines, shapes)
        if not self._pattern:
            lines, shapes = self._ranks.take(lines, shapes)
        is_skimmed = len(lines) >= FLOOD_LINES and not self._pattern
        if is_skimmed:
            state = self._is_after_batches, self._last_horizon
            places = self._worth_reading(lines, shapes, only_latest, spare_metric)
            lines, (self._is_after_batches, self._last_horizon) = [lines[n] for n in places], state
        rows = [row for line in lines for row in self._read(line)]
        for row in rows:
            splits = (Label(label.split).series(name) for name, label in row.labels.items())
            self.nulls.saw(itertools.chain(row, splits), row.nulls)
        if is_skimmed and only_latest:
            self.nulls.keep_only(self.name)
        rows = [row for row in rows if row]
        self._draws += sum(isinstance(row, Redrawn) for row in rows)
        return rows

    def finish(self) -> list[Row]:
        return self.feed(b"\n")

    def _lines(self, chunk: bytes) -> list[bytes]:
        """Those that this chunk completes."""
        if self._long is not None:
            end = min((n for n in map(chunk.find, (b"\n", b"\r")) if n >= 0), default=len(chunk))
            self._long += chunk[: min(end, MAX_JSON_BYTES + 1 - len(self._long))]
            if end == len(chunk):
                return []
            line, self._long = bytes(self._long) + b"\n", None
            return [line, *self._lines(chunk[end:])]
        text, waiting = self._unfinished + chunk, b""
        if b"\x08" in text:
            text = _COUNT_WRITTEN_BACK.sub(b" ", text)
            start = text.find(b"\x08", len(text.rstrip(b"\x08 /0123456789")))
            text, waiting = (text[:start], text[start:]) if start >= 0 else (text, b"")
            text = text.replace(b"\x08", b"\r")
        self._ends_with_crlf = b"\r\n" in text or (self._ends_with_crlf and b"\n" not in text)
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, len(text) - self._ends_with_crlf)) + 1
        rest = text[end:] + waiting[:MAX_LINE_BYTES]
        if len(rest) > MAX_LINE_BYTES and _STARTS_JSON.match(rest):
            self._long, rest = bytearray(rest), b""
        self._unfinished = rest[: MAX_LINE_BYTES + 1]
        return text[:end].splitlines(keepends=True)

    def _worth_reading(
        self, lines: list[bytes], shapes: list[bytes], only_latest: bool, spare_metric: bool
    ) -> list[int]:
        """Lines that differ only in their digits either all have metrics, or none has.

        A name that is read only because it is the sweep's, as in `Acc@1 76.1`, is the exception.
        """
        last = dict(zip(shapes, range(len(shapes))))
        names = {shape: self._names_in(lines[place]) for shape, place in last.items()}
        own = {s for s in last if self.name in names[s] or self._may_hold_metric(s)}
        fertile = {shape for shape in last if names[shape] or (shape in own and b"1" in shape)}
        whole = fertile & own if spare_metric else set()
        whole = whole if only_latest else fertile
        nulls = set(filter(_NULL.search, own))
        whole |= nulls
        if only_latest and nulls:
            whole |= fertile & own  # each value ends a run of nulls
        places = [n for n, shape in enumerate(shapes) if shape in whole] if whole else []
        if self._draws >= DRAWS_AT_FULL_RATE and any(shape[-1:] == b"\r" for shape in whole):
            places = _last_draws(places, lines, shapes)
        places += self._extremes(lines, shapes, (fertile & own) - whole)
        # Such a line says of those after it when they came, or which batch they are of.
        dating = {s for s in fertile - whole if names[s] & COUNTERS or _OUT_OF.search(s)}
        if places and dating:
            places += _latest_before(places, shapes, dating)
        for shape in fertile - whole:  # back until the names repeat: top1 and top5 look alike
            seen: list[Any] = []
            for place in (n for n in range(last[shape], -1, -1) if shapes[n] == shape):
                found = self._names_in(lines[place])
                if found in seen:
                    break
                seen.append(found)
                places.append(place)
        return sorted(set(places))

    def _extremes(self, lines: list[bytes], shapes: list[bytes], own: set[bytes]) -> list[int]:
        """The metric's lines that `rank_by: best` may need."""
        groups: dict[bytes, list[int]] = {shape: [] for shape in own if shape[-1:] != b"\r"}
        for place, shape in enumerate(shapes) if groups else ():
            if shape in groups:
                groups[shape].append(place)
        found: list[int] = []
        for alike in groups.values():
            if len(alike) > 1:
                rows = self._read(lines[alike[-1]])
                values = [row[self.name] for row in rows if self.name in row]
                values += (row.brackets[self.name] for row in rows if self.name in row.brackets)
                found += (alike[n] for n in extreme_lines([lines[n] for n in alike], values))
        return found

    def _may_hold_metric(self, shape: bytes) -> bool:
        return bool(self.name and (self._name_shape in shape or self._spelled.search(shape)))

    def _names_in(self, raw: bytes) -> set[str]:
        return {name for row in self._read(raw) for name in (*row, *row.nulls)}

    def _read(self, raw: bytes) -> list[Row]:
        rows = self._read_line(raw)
        if rows and rows[0].source:
            self._logged.update(rows[0])
        elif (
            rows and self._logged and _text_of(raw).startswith("wandb: ")
        ):  # its summary, which rounds
            for row, name in itertools.product(rows, self._logged):
                row.drop(name)
        return rows

    def _read_line(self, raw: bytes) -> list[Row]:
        if len(raw) > MAX_LINE_BYTES + 1:
            return self._read_long(raw)
        indented = _once(_text_of(raw))
        line = indented.lstrip()
        if not line or line.startswith(OUR_NOTE) or _ENGINES_OWN.match(line):
            return []
        is_ended = raw[-1:] == b"\n"
        heading, cells = (raw.heading, raw.cells) if isinstance(raw, Line) else (PLAIN, None)
        if cells is not None:
            rows = [self._row(Row if is_ended else Redrawn, one, heading) for one in cells]
            for row in rows:
                row.is_repeat = bool(row.labels) and all(one.word for one in row.labels.values())
            return self._with_pattern(rows, line)
        bar = bar_in(line)
        if not bar:
            # A logger that is called `train` says less than the heading does.
            text = without_prefix(indented) if heading.split else indented
            return self._rows(Row if is_ended else Redrawn, text, line, heading)
        rows = self._rows(Redrawn, bar.text, line[: len(line) - len(bar.rest)].rstrip(), heading)
        for drawn in rows:
            assert isinstance(drawn, Redrawn)
            drawn.is_full, drawn.is_keras = bar.is_full, bar.is_keras
            drawn.is_final = bar.is_keras and is_ended
            drawn.pop("v_num", None)  # Lightning's number for its folder of logs
        return rows + (self._rows(Row, bar.rest, bar.rest, heading) if bar.rest else [])

    def _read_long(self, raw: bytes) -> list[Row]:
        if not _STARTS_JSON.match(raw):
            return []
        line = _text_of(raw).lstrip() if len(raw.rstrip()) <= MAX_JSON_BYTES else ""
        values = parse_line(line[: line.rfind("}") + 1])
        key = re.escape(self.name.encode(errors="replace"))
        is_unread = not (values or values.nulls or (line and self._pattern))
        if is_unread and re.search(rb"[\"']%s[\"']:" % key, raw):
            row = Row()  # an older value must not pass for this one
            row.nulls = [self.name] * self.nulls.enough_to_void(self.name)
            return [row]
        return self._with_pattern([self._row(Row, values, PLAIN)], line)

    def _rows(self, kind: type[Row], text: str, whole: str, heading: Label) -> list[Row]:
        text = self._with_horizons(text)
        values = parse_line(text)
        is_mapping = text.endswith("}") and bool(values or values.nulls)
        if not (self._pattern or is_mapping or self.name in values):
            self._named.add(text, values)
            if self._is_after_batches and self.name not in values:
                self._named.add_respelled(text, values)
        rows = [self._row(kind, one, heading) for one in (values, *values.others)]
        if text.startswith(WANDB_ECHO):
            rows[0].source, rows[0].labels = "wandb", {}
            if text.startswith(LESSER_ECHO):
                rows[0].labels = dict.fromkeys(rows[0], Label(word="wandb"))
        elif rows[0] and not is_mapping:
            progress = progress_in(whole, bool(values.brackets), values.are_meters)
            for row in rows:
                row.progress, row.is_repeat = progress, row is not rows[0]
            if self.name in values:
                self._is_after_batches = bool(progress)
        return self._with_pattern(rows, whole)

    def _with_horizons(self, text: str) -> str:
        """`Step 1`, `Step 2` and so on, right after `All Steps`, are no steps of training."""
        if _ALL_STEPS.search(text):
            self._last_horizon = 0
            return _ALL_STEPS.sub("", text)
        step = self._last_horizon is not None and _ONE_STEP.search(text)
        if not step or int(step[1]) <= (self._last_horizon or 0):
            self._last_horizon = None
            return text
        self._last_horizon = int(step[1])
        return f"{text[: step.start()]}horizon {step[1]}{text[step.end() :]}"

    def _row(self, kind: type[Row], values: Values, heading: Label) -> Row:
        """An echo of the settings keeps only the sweep's metric, so that it can still be chosen."""
        row, labels = kind(), values.labels
        if heading != PLAIN:
            labels = {name: _under(heading, labels.get(name, PLAIN)) for name in values}
        if any(label.word == SETTINGS for label in labels.values()):
            for name in [
                n for n in values if n != self.name and labels.get(n, PLAIN).word == SETTINGS
            ]:
                del values[name]
        row.update(self._names.admit(values))
        row.labels = labels
        if values.brackets:
            row.brackets = {name: n for name, n in values.brackets.items() if name in row}
        if values.nulls and heading.word != SETTINGS:
            nulls = list(values.nulls)
            if any(self.name.startswith(f"{name}.") for name in values.nulls):
                nulls.append(self.name)  # `"eval": null`, for `eval.acc`
            row.nulls = list(self._names.admit(dict.fromkeys(nulls, 0.0)))
        return row

    def _with_pattern(self, rows: list[Row], line: str) -> list[Row]:
        """The user's pattern alone says what the metric is."""
        if self._pattern:
            rows = rows or [Row()]
            for row in rows:
                row.drop(self.name)
            match = None if line.startswith(LESSER_ECHO) else self._pattern.search(line)
            if match and (own := number_in(match.group(1))) is not None:
                rows[0][self.name], rows[0].progress = own, None
        return [row for row in rows if row or row.nulls]


def _under(heading: Label, label: Label) -> Label:
    if heading.word == SETTINGS:
        return heading
    return Label(label.split or heading.split, label.word or heading.word)


def _once(text: str) -> str:
    """Ranks that print a line at the same moment may all come before the first line feed."""
    if not text[:1].isalpha() and text[:1] not in "[{":
        return text
    return text[: (text * 2).find(text, 1)] if text else text


def _text_of(raw: bytes) -> str:
    """Without colours and the prefixes of Ray, and with its indent."""
    line = raw.decode(errors="replace")
    line = _COLOUR.sub("", line) if "\x1b" in line else line
    line = line.lstrip("\ufeff").rstrip().replace("\N{MINUS SIGN}", "-")
    if "pid=" in line:
        line = _RAY_WORKER.sub(" ", line.lstrip()).rstrip()
    return _RAY_LOG.split(line)[0] if " -- " in line else line


def _last_draws(places: list[int], lines: list[bytes], shapes: list[bytes]) -> list[int]:
    """Less the draws that another of the same shape and epoch writes over."""
    kept: list[int] = []
    last: dict[tuple[bytes, ...], int] = {}
    for place in places:
        if lines[place][-1:] == b"\r":
            last[(shapes[place], *_EPOCH.findall(lines[place]))] = place
        else:
            kept += (*last.values(), place)
            last = {}
    return sorted([*kept, *last.values()])


def _latest_before(places: list[int], shapes: list[bytes], wanted: set[bytes]) -> list[int]:
    """The last line of each wanted shape in the gap before each place."""
    found: list[int] = []
    for start, end in zip([0, *places], places):
        last = dict(zip(shapes[start:end], range(start, end)))
        found += (last[shape] for shape in wanted & last.keys())
    return found
