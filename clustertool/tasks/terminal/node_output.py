"""Print what nodes and trials wrote, byte for byte."""

from __future__ import annotations

import sys

from clustertool.model.host_ranges import fold
from clustertool.model.node_results import CommandResult
from clustertool.report.nodes import exit_text

MAX_LINE_BYTES = 1 << 16


def print_folded(results: list[CommandResult]) -> None:
    """Identical output is shown once, under the range of the nodes that gave it."""
    groups: dict[tuple[object, ...], list[CommandResult]] = {}
    for result in results:
        same = (result.exit, result.error, result.stdout_bytes, result.stderr_bytes)
        groups.setdefault(same, []).append(result)
    for group in groups.values():
        first = group[0]
        ending = f" ({exit_text(first)})" if not first.ok else ""
        cut = " (only the end is shown; --stream shows all)" if first.truncated else ""
        print(f"--- {fold(result.node for result in group)}{ending}{cut}", flush=True)
        for stream, data in (("stdout", first.stdout_bytes), ("stderr", first.stderr_bytes)):
            if data:
                write_bytes(stream, data if data.endswith(b"\n") else data + b"\n")


def write_bytes(stream: str, data: bytes) -> None:
    target = sys.stdout if stream == "stdout" else sys.stderr
    target.buffer.write(data)
    target.buffer.flush()


class LinePrinter:
    """Prints whole lines, each after the name of its source, so that sources do not mix."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[str, str], bytes] = {}

    def __call__(self, source: str, stream: str, data: bytes) -> None:
        *lines, rest = (self._unfinished.pop((source, stream), b"") + data).split(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            lines.append(rest)
        elif rest:
            self._unfinished[source, stream] = rest
        prefix = f"{source}: ".encode()
        write_bytes(stream, b"".join(prefix + line + b"\n" for line in lines))

    def finish(self) -> None:
        for source, stream in list(self._unfinished):
            self(source, stream, b"\n")
