"""What a test has arranged to happen to calls, and AWS's own throttling."""

import threading
import time
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tests.cloud.wire import Refusal

BURST, REFILL_PER_S = 5, 2


@dataclass(kw_only=True)
class Rule:
    op: str
    times: int | None = None  # None is every time
    skip: int = 0
    caller: str = "*"
    region: str = "*"

    def fires(self, call):
        named = fnmatchcase(call.op, self.op) or fnmatchcase(call.name, self.op)
        named = named and fnmatchcase(call.region, self.region)
        if not named or not fnmatchcase(call.caller, self.caller) or self.times == 0:
            return False
        if self.skip:
            self.skip -= 1
            return False
        self.times = self.times and self.times - 1
        return True

    def cancel(self):
        self.times = 0


@dataclass(kw_only=True)
class Fault(Rule):
    code: str | None
    message: str
    after: bool


@dataclass(kw_only=True)
class Hook(Rule):
    moment: str
    callback: object


class Faults:
    def __init__(self):
        self.throttled = 0
        self._rules = []
        self._lock = threading.Lock()
        self._tokens, self._counted_at = BURST, time.monotonic()

    def add(self, rule):
        self._rules.append(rule)
        return rule

    def take(self, call):
        with self._lock:
            return next((r for r in self._rules if isinstance(r, Fault) and r.fires(call)), None)

    def run_hooks(self, moment, call):
        with self._lock:
            hooks = [r for r in self._rules if isinstance(r, Hook) and r.moment == moment]
            hooks = [hook for hook in hooks if hook.fires(call)]
        for hook in hooks:  # under no lock, so that a hook may block or call the API
            hook.callback(call)

    def throttle(self):
        now = time.monotonic()
        self._tokens = min(BURST, self._tokens + (now - self._counted_at) * REFILL_PER_S)
        self._counted_at = now
        if self._tokens < 1:
            self.throttled += 1
            raise Refusal("RequestLimitExceeded", "Request limit exceeded.")
        self._tokens -= 1
