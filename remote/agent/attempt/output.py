"""Keep an attempt's output: the log as it is, and the metrics in it."""

from __future__ import annotations

import json
import os
import re
import threading
import time
from typing import TYPE_CHECKING

from ..files import AnyPath, write_bytes
from ..metrics.parser import MetricReader, Redrawn, Row
from ..metrics.points import READ_BYTES, OutputPoints, Point
from .watchdog import Watchdog

if TYPE_CHECKING:
    from ..metrics.tails import NewPoints

_BAR_COUNT = re.compile(rb"\| *(\d+)/\d+ \[")  # tqdm's


class Output:
    def __init__(
        self, log: AnyPath, point_files: list[AnyPath], reader: MetricReader, watchdog: Watchdog
    ) -> None:
        self.error = ""
        self.busy_since: float | None = None  # while a write is under way
        self._watchdog = watchdog
        self._bar_count = b""
        self._log = log
        self._point_files = point_files
        self._printed = OutputPoints(reader)
        self._lock = threading.Lock()
        self._began = time.monotonic()
        self._began_at = time.time()

    def drain(self, descriptor: int) -> None:
        """Read to the end even if the disk is full, so that the program never blocks on us."""
        while chunk := os.read(descriptor, READ_BYTES):
            self._watch(chunk)
            self._append(self._log, chunk)
            self._keep(self._printed.rows_in(chunk))
        self._keep(self._printed.rows_in(b""))

    def note(self, text: str) -> None:
        self._append(self._log, f"clustertool: {text}\n".encode(errors="replace"))

    def flush(self) -> None:
        self._keep([], is_over=True)

    def take(self, path: str, found: NewPoints, written_at: float) -> None:
        """From a file of the program's own."""
        with self._lock:
            now = time.monotonic()
            self._watchdog.saw_logged(path, found.reports, found.has_stepped, now)
            # By the file's time, which orders them among printed lines, however late we looked.
            self._write(found.points, max(0, min(now - self._began, written_at - self._began_at)))

    def _watch(self, chunk: bytes) -> None:
        count = (_BAR_COUNT.findall(chunk, max(0, len(chunk) - 4096)) or [self._bar_count])[-1]
        if count != self._bar_count:  # a bar that advances reports steps
            self._bar_count = count
            self._watchdog.saw_bar(time.monotonic())
        else:
            self._watchdog.saw_output(time.monotonic())

    def _keep(self, rows: list[Row], is_over: bool = False) -> None:
        with self._lock:
            now = time.monotonic()
            for row in rows:
                if not row.is_repeat:  # a class's NaN is no divergence
                    self._watchdog.saw_row(row, isinstance(row, Redrawn), now)
            points = self._printed.points_of(rows, now, is_over) + self._printed.draft(now)
            self._write(points, now - self._began)

    def _write(self, points: list[Point], seconds: float) -> None:
        lines = (json.dumps({"seconds": round(seconds, 3), **point}) for point in points)
        text = "".join(line + "\n" for line in lines).encode()
        for path in self._point_files if text else ():
            self._append(path, text)

    def _append(self, path: AnyPath, data: bytes) -> None:
        self.busy_since = time.monotonic()
        try:
            write_bytes(path, data, os.O_APPEND)
        except OSError as error:
            self.error = f"could not write {path}: {error.strerror}"
        finally:
            self.busy_since = None
