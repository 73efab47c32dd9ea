"""Read what is new in an event file or a metrics.csv, while its writer may be at work on it."""

from __future__ import annotations

import base64
import collections
import csv
import re
import struct
import time
from pathlib import Path
from typing import BinaryIO, Callable, Iterator, NamedTuple, Protocol, Sequence

from .extremes import extreme_places
from .labels import SPLIT_IN_A_NAME, split_of
from .lines import number_in
from .parser import MAX_NAMES, Names
from .points import ROWS_AT_FULL_RATE, Downsampler, Point

BATCH_BYTES = 1 << 17
MAX_EVENT_BYTES = 1 << 16  # larger ones hold pictures or graphs
MAX_OTHER_BYTES = 1 << 10  # of one that does not begin with a plain number
MARK_BYTES = 64
MAX_TITLE_ROWS = 20

_VARINT = rb"[\x80-\xff]*[\x00-\x7f]"
# The start of an event with a summary: the time, a step unless it is 0, and the first tag's length.
_SUMMARY = re.compile(rb"\x09.{8}(\x10%b)?\x2a%b\x0a%b\x0a([\x01-\x7f])" % ((_VARINT,) * 3), re.S)
_SIMPLE_VALUE = b"\x15"
# After a tag: a plain number, or a tensor of one float, as TensorFlow 2 writes it.
_SINGLE = re.compile(rb"(?:\x15|\x42.\x08\x01(?:\x12\x00)?[\x22\x2a]\x04)(.{4})", re.S)
_COUNTERS = ("step", "epoch")
_LINE = re.compile(rb"[^\r\n]*(?:\r*\n|\r(?=[^\r\n]))")
_FRAME = 12  # a record's length, and that length's checksum; its own checksum follows it


class NewPoints(NamedTuple):
    points: list[Point]
    has_stepped: bool = False  # past step 0, where a program may still be starting
    reports: Sequence[float] = ()  # of the sweep's metric, as far as a node can tell


class Tail(Protocol):
    def skip(self) -> None:
        """Pass over what the file holds now."""

    def read(self, is_over: bool) -> Iterator[NewPoints]: ...


class EventTail:
    """Passes events on: TensorBoard's own library reads them, beside the supervisor."""

    def __init__(self, path: Path, metric: str) -> None:
        self._path, self._offset = path, 0
        self._metric = metric.encode(errors="replace")
        tag = b"\x0a%c%b" % (min(len(self._metric), 255), self._metric)
        self._own = re.compile(re.escape(tag + _SIMPLE_VALUE) + b"(.{4})", re.S)
        self._split = ""
        self._counts: collections.Counter[bytes] = collections.Counter()

    def skip(self) -> None:
        self._offset = self._path.stat().st_size

    def read(self, is_over: bool) -> Iterator[NewPoints]:
        batch: list[bytes] = []
        latest: dict[bytes, bytes] = {}  # of the tags that are past their allowance
        ends: list[tuple[float, bytes]] = []  # and the metric's lowest and highest among them
        size, has_stepped = 0, False
        for event in self._events():
            start = _SUMMARY.match(event)
            if not start:
                continue
            has_stepped |= bool(start[1])
            after = start.end() + start[2][0]
            tag = event[start.end() : after]
            is_own = tag in self._metric
            is_known = is_own or tag in self._counts or len(self._counts) < MAX_NAMES
            is_plain = event[after : after + 1] == _SIMPLE_VALUE
            if not (is_known and (is_plain or len(event) <= MAX_OTHER_BYTES)):
                continue
            self._counts[tag] += 1
            if self._counts[tag] > ROWS_AT_FULL_RATE:
                latest[tag] = event
                if is_own and (single := _SINGLE.match(event, after)):
                    ends.append((struct.unpack("<f", single[1])[0], event))
                    ends = [ends[n] for n in sorted(extreme_places([v for v, _ in ends]))]
                continue
            batch.append(event)
            size += len(event)
            if size >= BATCH_BYTES:
                yield self._news(batch, has_stepped)
                batch, size = [], 0
        if batch or latest or has_stepped:
            earlier = [event for _, event in ends if event not in latest.values()]
            yield self._news([*batch, *earlier, *latest.values()], has_stepped)

    def _news(self, events: list[bytes], has_stepped: bool) -> NewPoints:
        texts = [base64.b64encode(event).decode() for event in events]
        point = {"values": {}, "source": "events", "folder": self._path.parent.name}
        self._split = self._split or split_of_folder(self._path.parent)
        if self._split:
            point["split"] = self._split
        reports = [
            struct.unpack("<f", match[1])[0] for match in map(self._own.search, events) if match
        ]
        return NewPoints([{**point, "events": texts}] if texts else [], has_stepped, reports)

    def _events(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            end = file.seek(0, 2)
            while self._offset + _FRAME <= end:
                file.seek(self._offset)
                (length,) = struct.unpack("<Q", file.read(_FRAME).ljust(_FRAME, b"\0")[:8])
                after = self._offset + _FRAME + length + 4
                if not length or after > end:  # it is still being written
                    return
                event = file.read(length) if length <= MAX_EVENT_BYTES else b""
                self._offset = after
                yield event


class CsvTail:
    """Lightning writes the whole file anew whenever a column is added."""

    def __init__(self, path: Path, metric: str) -> None:
        self._path, self._offset = path, 0
        self._metric = metric
        self._names, self._thinner = Names(metric), Downsampler(metric)
        self._columns: list[str] = []
        self._delimiter = ","
        self._mark = b""  # the bytes before the offset, which show whether it is the same file
        self._taken = self._passed = 0  # rows: of the run, and of the file as it is now

    def skip(self) -> None:
        collections.deque(self._batches(is_over=True), maxlen=0)

    def read(self, is_over: bool) -> Iterator[NewPoints]:
        for rows in self._batches(is_over):
            points = [{"values": values, "source": "csv"} for values in rows if values]
            has_stepped = any(values.get("step") or values.get("epoch") for values in rows)
            reports = [values[self._metric] for values in rows if self._metric in values]
            yield NewPoints(self._thinner.take(points, time.monotonic()), has_stepped, reports)
        yield NewPoints(self._thinner.take([], time.monotonic(), is_over))

    def _batches(self, is_over: bool) -> Iterator[list[dict[str, float]]]:
        with self._path.open("rb", buffering=0) as file:
            while lines := self._lines(file, is_over):
                fresh = lines[max(0, self._taken - self._passed) :]
                self._passed += len(lines)
                self._taken = max(self._taken, self._passed)
                yield [self._values(line) for line in fresh]

    def _lines(self, file: BinaryIO, is_over: bool) -> list[bytes]:
        header = _header(file)
        if not header:  # a table of something else
            return []
        self._delimiter, columns = _columns(header)
        file.seek(self._offset - len(self._mark))
        if columns != self._columns or file.read(len(self._mark)) != self._mark:
            if not set(columns) > set(self._columns):
                self._taken = 0
            self._columns, self._offset, self._mark, self._passed = columns, len(header), b"", 0
        file.seek(self._offset)
        text = file.read(BATCH_BYTES)
        is_last = is_over and len(text) < BATCH_BYTES
        # A last line without its end is taken only if it has all its cells.
        rest = text[text.rfind(header[-1:]) + 1 :]
        if not (is_last and len(_cells(rest, self._delimiter)) == len(columns)):
            text = text[: len(text) - len(rest)]
        if _header(file) != header:
            return []
        self._offset += len(text)
        self._mark = (self._mark + text)[-MARK_BYTES:]
        return text.splitlines()

    def _values(self, line: bytes) -> dict[str, float]:
        cells = _cells(line, self._delimiter)
        if self._delimiter == ";":  # as a spreadsheet saves it where the comma is the decimal mark
            cells = [cell.replace(",", ".") for cell in cells]
        numbers = ((name, number_in(cell)) for name, cell in zip(self._columns, cells) if cell)
        return self._names.admit({name: n for name, n in numbers if name and n is not None})


READERS: dict[str, Callable[[Path, str], Tail]] = {"events": EventTail, "csv": CsvTail}


def split_of_folder(folder: Path) -> str:
    """That of `pos_eval` beside `pos_train`. Alone, a name such as `my_test` says nothing."""

    def parts(name: str) -> tuple[str, str]:
        words = list(SPLIT_IN_A_NAME.finditer(name))
        if not words:
            return name, ""
        return name[: words[-1].start()] + name[words[-1].end() :], split_of(words[-1][0])

    rest, split = parts(folder.name)
    if not (rest and split):
        return ""
    others = (parts(one.name) for one in folder.parent.iterdir() if one.is_dir())
    return split if any(its == rest and word not in ("", split) for its, word in others) else ""


def _header(file: BinaryIO) -> bytes:
    """The line of names, after any title that a spreadsheet has above it."""
    file.seek(0)
    start, end = file.read(MAX_EVENT_BYTES), 0
    for _ in range(MAX_TITLE_ROWS + 1):
        line = _LINE.match(start, end)
        if not line:
            break
        end = line.end()
        if {*_COUNTERS} & {*_columns(line[0])[1]}:
            return start[:end]
    return b""


def _columns(header: bytes) -> tuple[str, list[str]]:
    """With their delimiter."""
    line = (header.rstrip(b"\r\n").splitlines() or [b""])[-1]
    delimiter = max(",;\t", key=lambda mark: line.count(mark.encode()))
    names = _cells(line, delimiter)
    return delimiter, [name.lower() if name.lower() in _COUNTERS else name for name in names]


def _cells(line: bytes, delimiter: str) -> list[str]:
    try:
        text = line.decode("utf-8-sig", errors="replace")
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter), [])]
    except csv.Error:
        return []
