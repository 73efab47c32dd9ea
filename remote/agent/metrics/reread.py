"""Read saved files just as a running attempt's are read. `fab` runs this on its own machine."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Iterator

from ..files import send_message
from ..scope import Scope
from .parser import MetricReader
from .points import READ_BYTES, OutputPoints, Point
from .tails import READERS

if TYPE_CHECKING:
    from ..protocol import ReadMetrics


def read_files(scope: Scope, request: ReadMetrics) -> None:
    """Each is a kind and a path. Their points are sent in turn, with the share that was read."""
    metric, pattern = request["metric"], request["pattern"]
    for kind, path in request["files"]:
        if kind == "log":
            points = list(_printed(path, metric, pattern))
        else:
            tail = READERS[kind](Path(path), metric)
            points = [point for news in tail.read(is_over=True) for point in news.points]
        send_message({"points": points})


def _printed(path: str, metric: str, pattern: str) -> Iterator[Point]:
    printed, size = OutputPoints(MetricReader(metric, pattern)), os.path.getsize(path)
    with open(path, "rb") as file:
        while True:
            chunk = file.read(READ_BYTES)
            # A saved log has no clock, so where it is thinned, each read passes for a second.
            points = printed.points_of(printed.rows_in(chunk), file.tell() / READ_BYTES, not chunk)
            start = file.tell() - len(chunk)
            for n, point in enumerate(points, 1):
                yield {**point, "share": (start + len(chunk) * n / len(points)) / size}
            if not chunk:
                return
