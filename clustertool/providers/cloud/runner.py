"""Carry out actions, each in its own thread, and queue their results for the one that decides."""

from __future__ import annotations

import contextlib
import logging
import queue
import sqlite3
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from clustertool.errors import ClusterToolError
from clustertool.providers.cloud.calls import Action, Log, Result

T = TypeVar("T")

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # only a supervisor keeps a log


class ActionRunner(Generic[T]):
    """`T` is what other threads post, besides results."""

    def __init__(self, perform: Callable[[Action], object]) -> None:
        self._perform = perform
        self._inbox: queue.SimpleQueue[Result | T] = queue.SimpleQueue()

    def start(self, actions: Iterable[Action]) -> None:
        for action in actions:
            threading.Thread(target=self._run, args=(action,), daemon=True).start()

    def post(self, observation: T) -> None:
        self._inbox.put(observation)

    def observations(self, wait_s: float) -> list[Result | T]:
        """All that there are, once there is one."""
        batch: list[Result | T] = []
        with contextlib.suppress(queue.Empty):
            batch.append(self._inbox.get(timeout=wait_s))
        return batch + [self._inbox.get() for _ in range(self._inbox.qsize())]

    def _run(self, action: Action) -> None:
        if isinstance(action, Log):
            log.warning("%s", action.text)
            return
        try:
            self._inbox.put(Result(action, self._perform(action)))
        except Exception as error:
            self._inbox.put(Result(action, error=error))
            if not isinstance(error, ClusterToolError | OSError | sqlite3.Error):
                log.exception("%s", type(action).__name__)
