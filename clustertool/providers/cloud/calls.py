"""The actions that decisions have asked for, and how they ended. No I/O, no clock.

Each action is carried out in a thread of its own. Of each key only one is under way at a time, so
a call that hangs holds up the next of its kind and nothing else.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable
from typing import Any, ClassVar

from msgspec import Struct

from clustertool.errors import UnreachableError

RETRY_S = 5.0


class Action(Struct, frozen=True):
    has_sequel: ClassVar[bool] = False  # if it succeeds, the call goes on with another action

    @property
    def key(self) -> Hashable:
        return type(self)


class Log(Action, frozen=True):
    """An action too, since the log is on a disk that can hang."""

    text: str


class Result(Struct, frozen=True):
    action: Action
    value: Any = None  # each action's docstring says what
    error: Exception | None = None


class Wait(Struct, frozen=True):
    """For the call of a key with this number, or a later one."""

    key: Hashable
    number: int
    until: float


class _History(Struct):
    action: Action | None = None  # under way
    began_at: float = -math.inf
    ended_at: float = -math.inf
    error: str = ""
    # Calls are numbered from 1. These are the last that was:
    wanted: int = 0
    begun: int = 0
    ended: int = 0
    succeeded: int = 0


class Calls:
    def __init__(self) -> None:
        self.now = 0.0  # by the monotonic clock
        self._histories = collections.defaultdict[Hashable, _History](_History)
        self._actions: list[Action] = []

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def send(self, action: Action) -> None:
        """One whose result is of no interest."""
        self._actions.append(action)

    def log(self, text: str) -> None:
        self.send(Log(text))

    def make(self, action: Action, limit_s: float = math.inf) -> Wait:
        """A call of the same key that is still under way is given up."""
        self._histories[action.key].begun += 1
        self.go_on(action)
        return Wait(action.key, self._histories[action.key].begun, self.now + limit_s)

    def go_on(self, action: Action) -> None:
        history = self._histories[action.key]
        history.action, history.began_at = action, self.now
        self.send(action)

    def skip(self, key: Hashable) -> None:
        """The call would change nothing, so it counts as made."""
        history = self._histories[key]
        history.begun = history.ended = history.succeeded = history.begun + 1
        history.error = ""

    def finish(self, result: Result) -> None:
        action, error = result.action, result.error
        history = self._histories.get(action.key)
        if not history or history.action is not action or (action.has_sequel and not error):
            return
        text = str(error) or repr(error) if error else ""
        if text and text != history.error and not isinstance(error, UnreachableError):
            subject = f" {action.key[1]}" if isinstance(action.key, tuple) else ""
            self.log(f"{type(action).__name__}{subject}: {text}")
        history.action, history.ended_at, history.error = None, self.now, text
        history.ended = history.begun
        if not error:
            history.succeeded = history.begun

    def forget(self, key: Hashable) -> None:
        self._histories.pop(key, None)

    def ask_for(self, key: Hashable, limit_s: float = math.inf) -> Wait:
        """A call that begins from now on. It is due as soon as none is under way."""
        history = self._histories[key]
        history.wanted = history.begun + 1
        return Wait(key, history.wanted, self.now + limit_s)

    def is_over(self, wait: Wait) -> bool:
        return self._histories[wait.key].ended >= wait.number or self.now >= wait.until

    def has_succeeded(self, wait: Wait) -> bool:
        return self._histories[wait.key].succeeded >= wait.number

    def is_asked_for(self, key: Hashable) -> bool:
        history = self._histories[key]
        return history.wanted > history.begun

    def is_due(
        self,
        key: Hashable,
        pause_s: float = 0,
        retry_s: float = RETRY_S,
        give_up_s: float = math.inf,
    ) -> bool:
        history = self._histories[key]
        if history.action:
            return self.now - history.began_at >= give_up_s
        rested_s = self.now - history.ended_at
        return history.wanted > history.begun or rested_s >= (retry_s if history.error else pause_s)

    def under_way(self, key: Hashable) -> Action | None:
        return self._histories[key].action

    def all_under_way(self) -> list[Action]:
        return [history.action for history in self._histories.values() if history.action]

    def is_hung(self, key: Hashable, limit_s: float) -> bool:
        history = self._histories[key]
        return bool(history.action) and self.now - history.began_at >= limit_s

    def error(self, key: Hashable) -> str:
        """Of the last call that ended."""
        return self._histories[key].error

    def clear_error(self, key: Hashable) -> None:
        self._histories[key].error = ""
