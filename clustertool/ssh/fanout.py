"""Do one thing on many hosts, in a bounded number of threads."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from clustertool.errors import NodeError

T = TypeVar("T")
R = TypeVar("R")

WIND_UP_S = 3.0

_local = threading.local()


class InterruptedWorkError(NodeError):
    """This thread's work was called off, by Ctrl-C for instance."""


def interrupt_on(event: threading.Event) -> None:
    """This thread's waits end once `event` is set."""
    _local.interrupt = event


def check_interrupt() -> None:
    """For waits to call now and then; only the main thread sees KeyboardInterrupt."""
    interrupt: threading.Event | None = getattr(_local, "interrupt", None)
    if interrupt and interrupt.is_set():
        raise InterruptedWorkError("interrupted")


def fan_out(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R | NodeError]:
    """A result or an error for each item, in order. One failure never hides the others."""
    outcomes: dict[int, R | NodeError] = {}
    faults: list[BaseException] = []
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    for index in range(len(items)):
        waiting.put(index)
    interrupt = threading.Event()
    finished = threading.Semaphore(0)

    def worker() -> None:
        interrupt_on(interrupt)
        try:
            while not interrupt.is_set():
                index = waiting.get_nowait()
                try:
                    outcomes[index] = work(items[index])
                except NodeError as error:
                    outcomes[index] = error
        except queue.Empty:
            pass
        except BaseException as fault:
            faults.append(fault)
            interrupt.set()
        finally:
            finished.release()

    # Daemon threads, unlike ThreadPoolExecutor's, cannot hold up the exit after Ctrl-C.
    running = 0
    try:
        for _ in range(min(threads, len(items))):
            threading.Thread(target=worker, daemon=True).start()
            running += 1
        while running:
            finished.acquire()
            running -= 1
    except KeyboardInterrupt:
        interrupt.set()
        deadline = time.monotonic() + WIND_UP_S
        for _ in range(running):
            finished.acquire(timeout=max(0, deadline - time.monotonic()))
        raise
    if faults:
        raise faults[0]
    return [outcomes[index] for index in range(len(items))]
