"""Numbers in a program's output. No I/O."""

from __future__ import annotations

import re
from typing import Any

from .lines import COUNTERS, Named, Values, bar_in, kind_of, number_in, parse_line

MAX_LINE_BYTES = 16 * 1024
MAX_NAMES = 200
FLOOD_LINES = 100  # in one read
DRAWS_AT_FULL_RATE = 10_000
MAX_NAME_LENGTH = 100
OUR_NOTE = "clustertool: "  # in a saved log, these lines are not the program's
WANDB_ECHO = '{"_from": "wandb"'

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
_EPOCH = re.compile(rb"(?:poch|POCH)\D{0,3}\d+")
_DIGITS_ALIKE = bytes.maketrans(b"023456789", b"111111111")


class Row(Values):
    """The values in one line."""

    kind = ""
    source = ""  # `wandb` for an echo of wandb.log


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
        self._named = Named(name)
        self._name_shape = name.encode(errors="replace").translate(_DIGITS_ALIKE)
        self._names = Names(name)
        self._unfinished = b""
        self._ends_with_crlf = False
        self._draws = 0

    def feed(
        self, chunk: bytes, only_latest: bool = False, spare_metric: bool = False
    ) -> list[Row]:
        """With `only_latest`, a flood may give just the last values of each name.

        With `spare_metric`, that does not go for the lines that may hold the sweep's metric.
        """
        text = (self._unfinished + chunk).replace(b"\x08", b"\r")
        self._ends_with_crlf = b"\r\n" in text or (self._ends_with_crlf and b"\n" not in text)
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, len(text) - self._ends_with_crlf)) + 1
        text, self._unfinished = text[:end], text[end : end + MAX_LINE_BYTES + 1]
        lines = text.splitlines(keepends=True)
        if len(lines) >= FLOOD_LINES and not self._pattern:
            shapes = text.translate(_DIGITS_ALIKE).splitlines(keepends=True)
            lines = [
                lines[n] for n in self._worth_reading(lines, shapes, only_latest, spare_metric)
            ]
        rows = [row for line in lines for row in self._read(line)]
        self._draws += sum(isinstance(row, Redrawn) for row in rows)
        return rows

    def finish(self) -> list[Row]:
        return self.feed(b"\n")

    def _worth_reading(
        self, lines: list[bytes], shapes: list[bytes], only_latest: bool, spare_metric: bool
    ) -> list[int]:
        """Lines that differ only in their digits either all have metrics, or none has.

        A name that is read only because it is the sweep's, as in `Acc@1 76.1`, is the exception.
        """
        last = dict(zip(shapes, range(len(shapes))))
        names = {shape: self._names_in(lines[place]) for shape, place in last.items()}
        own = {s for s in last if self.name in names[s] or (self.name and self._name_shape in s)}
        fertile = {shape for shape in last if names[shape] or (shape in own and b"1" in shape)}
        whole = fertile & own if spare_metric else set()
        whole = whole if only_latest else fertile
        places = [n for n, shape in enumerate(shapes) if shape in whole] if whole else []
        if self._draws >= DRAWS_AT_FULL_RATE and any(shape[-1:] == b"\r" for shape in whole):
            places = _last_draws(places, lines, shapes)
        if dating := {s for s in fertile - whole if places and names[s] & COUNTERS}:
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

    def _names_in(self, raw: bytes) -> set[str]:
        return {name for row in self._read(raw) for name in row}

    def _read(self, raw: bytes) -> list[Row]:
        if not 1 < len(raw) <= MAX_LINE_BYTES + 1:
            return []
        line = _COLOUR.sub("", raw.decode(errors="replace")).lstrip("\ufeff").strip()
        line = line.replace("\N{MINUS SIGN}", "-")
        if "pid=" in line:
            line = _RAY_WORKER.sub(" ", line).strip()
        if " -- " in line:
            line = _RAY_LOG.split(line)[0]
        if not line or line.startswith(OUR_NOTE) or _ENGINES_OWN.match(line):
            return []
        is_ended = raw[-1:] == b"\n"
        bar = bar_in(line)
        if not bar:
            row = self._fill(Row() if is_ended else Redrawn(), line, line)
            return [row] if row else []
        drawn = Redrawn()
        drawn.is_full, drawn.is_keras = bar.is_full, bar.is_keras
        drawn.is_final = bar.is_keras and is_ended
        rows = [self._fill(drawn, bar.text, line[: len(line) - len(bar.rest)].rstrip())]
        drawn.pop("v_num", None)  # Lightning's number for its folder of logs
        rows += [self._fill(Row(), bar.rest, bar.rest)] if bar.rest else []
        return [row for row in rows if row]

    def _fill(self, row: Row, text: str, whole: str) -> Row:
        values = parse_line(text)
        if self._pattern:
            values.pop(self.name, None)  # the user's pattern alone says what the metric is
            values.kinds.pop(self.name, None)
            match = self._pattern.search(whole)
            if match and (own := number_in(match.group(1))) is not None:
                values[self.name] = own
        elif self.name not in values and not (values and text.endswith("}")):
            self._named.add(text, values)
        if values:
            row.update(self._names.admit(values))
            if text.startswith(WANDB_ECHO):
                row.source = "wandb"
            else:
                row.kind = kind_of(text)
                row.kinds = {name: kind for name, kind in values.kinds.items() if kind != row.kind}
        return row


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
