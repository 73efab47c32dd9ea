"""Keep our signal out of the middle of a save."""

from __future__ import annotations

import signal
import time
from typing import Callable, Iterable

from ..processes.table import Process, open_for_writing, send_signal

POLL_S = 0.05
FREEZE_S = 0.01  # for SIGSTOP to reach threads on other cores


def files_being_written(processes: Iterable[Process]) -> set[str]:
    return {path for process in processes for path in open_for_writing(process.pid)}


def freeze_between_saves(
    select: Callable[[], list[Process]],
    is_checkpoint: Callable[[str], bool],
    limit_s: float,
    is_amid_a_save: Callable[[], bool] = lambda: False,
    is_hasty: Callable[[], bool] = lambda: False,
) -> bool:
    """True: they are stopped, with no save under way, until SIGCONT. False: the time ran out.

    Only while they are stopped can no save begin between the look and the signal.
    """
    deadline = time.monotonic() + limit_s
    while True:
        is_saving = not is_hasty() and is_amid_a_save()
        processes = select()
        if not (is_saving or any(map(is_checkpoint, files_being_written(processes)))):
            for process in processes:
                send_signal(process, signal.SIGSTOP)
            time.sleep(FREEZE_S)
            if not (any(map(is_checkpoint, files_being_written(processes))) or is_amid_a_save()):
                return True
            for process in processes:
                send_signal(process, signal.SIGCONT)
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_S)
