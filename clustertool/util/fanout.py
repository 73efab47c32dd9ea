"""Do one thing on many hosts, in a bounded number of threads."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterable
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


def fan_out(work: Callable[[T], R], items: Iterable[T], threads: int) -> list[R | NodeError]:
    """A result or an error for each item, in order. One failure never hides the others.

    Each item is begun as it comes, so `items` may take its time.
    """
    outcomes: dict[int, R | NodeError] = {}
    faults: list[BaseException] = []
    waiting: queue.SimpleQueue[tuple[int, T] | None] = queue.SimpleQueue()
    interrupt = threading.Event()
    finished = threading.Semaphore(0)

    def worker() -> None:
        interrupt_on(interrupt)
        try:
            while (task := waiting.get()) and not interrupt.is_set():
                try:
                    outcomes[task[0]] = work(task[1])
                except NodeError as error:
                    outcomes[task[0]] = error
        except BaseException as fault:
            faults.append(fault)
            interrupt.set()
        finally:
            waiting.put(None)  # passes the end on to the next
            finished.release()

    # Daemon threads, unlike ThreadPoolExecutor's, cannot hold up the exit after Ctrl-C.
    running = 0
    try:
        for task in enumerate(items):
            waiting.put(task)
            if running < threads:
                threading.Thread(target=worker, daemon=True).start()
                running += 1
        waiting.put(None)
        while running:
            finished.acquire()
            running -= 1
    except BaseException:
        interrupt.set()
        waiting.put(None)
        deadline = time.monotonic() + WIND_UP_S
        for _ in range(running):
            finished.acquire(timeout=max(0, deadline - time.monotonic()))
        raise
    if faults:
        raise faults[0]
    return [outcomes[index] for index in range(len(outcomes))]
