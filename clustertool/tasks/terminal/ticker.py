"""Show on standard error that a long step goes on: what it does, its bytes and its time."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from clustertool.model.text import clipped, duration, plain
from clustertool.util.progress import progress

QUIET_S = 1.0  # a step that is over by then shows nothing
REDRAW_S = 0.25
LOG_EVERY_S = 15.0
LEAST_BYTES = 1_000_000  # less is the agent and its requests

_screen = threading.Lock()
_speakers = 0  # others who are printing or asking now
_is_drawn = False


@contextlib.contextmanager
def ticking(doing: str) -> Iterator[None]:
    """On a terminal, one line that is redrawn and then erased. Else a line now and then."""
    on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    began, ended = time.monotonic(), threading.Event()

    def tick() -> None:
        global _is_drawn
        wait_s = QUIET_S if on_terminal else LOG_EVERY_S
        while not ended.wait(wait_s):
            wait_s = REDRAW_S if on_terminal else LOG_EVERY_S
            with contextlib.suppress(OSError), _screen:
                if ended.is_set() or _speakers:
                    continue
                _erase()
                text = _words(time.monotonic() - began)
                if on_terminal:
                    width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                    text, _is_drawn = clipped(text, width - 1), True
                print(text, end="" if on_terminal else "\n", file=sys.stderr, flush=True)

    progress.begin(doing)
    threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        with _screen:
            _erase()


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """For whatever else prints or asks meanwhile. It holds no lock: a prompt may never return."""
    global _speakers
    with _screen:
        _erase()
        _speakers += 1
    try:
        yield
    finally:
        with _screen:
            _speakers -= 1


def _erase() -> None:
    global _is_drawn
    if _is_drawn:
        _is_drawn = False
        with contextlib.suppress(OSError):
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _words(seconds: float) -> str:
    from clustertool.model.text import size_text

    moved = f", {size_text(progress.bytes)} so far" * (progress.bytes >= LEAST_BYTES)
    return f"[{duration(seconds)}] {plain(progress.doing)}{moved}"
