"""What a long step is doing now. The library only records it; the command line shows it."""

from __future__ import annotations

import threading


class Progress:
    def __init__(self) -> None:
        self.doing = ""
        self.bytes = 0  # over SSH, either way, since `doing` began
        self._lock = threading.Lock()

    def begin(self, doing: str) -> None:
        with self._lock:
            self.doing, self.bytes = doing, 0

    def moved(self, size: int) -> None:
        with self._lock:
            self.bytes += size


progress = Progress()
