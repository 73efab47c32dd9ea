"""Let one signal stop the check, and none stop its clean-up."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Interrupts:
    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        self._may_raise = False

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Only the main thread gets signals. One that is ignored, as under nohup, stays so."""
        is_main = threading.current_thread() is threading.main_thread()
        taken = [
            s for s in _SIGNALS if is_main and signal.getsignal(s) not in (signal.SIG_IGN, None)
        ]
        before = {number: signal.signal(number, self._receive) for number in taken}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Within `held_back`: here the first signal is a KeyboardInterrupt."""
        try:
            self._may_raise = True
            if self.first:
                raise KeyboardInterrupt
            yield
        finally:
            self._may_raise = False

    def _receive(self, number: int, _: object) -> None:
        if not self.first:
            self.first = signal.Signals(number)
            if self._may_raise:
                raise KeyboardInterrupt
