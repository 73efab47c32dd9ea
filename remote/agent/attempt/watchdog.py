"""An attempt's clocks: is it making progress, and may it go on? No I/O; the time is passed in."""

from __future__ import annotations

import math
import re
from typing import NamedTuple, Sequence

NOT_FINITE_RUN = 3
QUIET_GAPS = 5  # times the longest pause so far
QUIET_LEAST_S = 30.0
QUIET_UNKNOWN_S = 900.0  # before it has a rhythm
RHYTHM_EVENTS = 3

_COUNTER = re.compile(r"(?i)((global|train\w*|current)[ _/.])*(step|epoch|iter|iteration)")
_LOSS = re.compile(r"(?i)loss(?![_ ]?(scale|weight|coef|factor|alpha))")
_PLAIN_LOSS = re.compile(r"(?i)((train|val|test|eval|dev|avg|mean|total)\w*[ _/.])*loss")
SETTINGS_IN_A_ROW = 3  # this many other names beside a counter make it a list of settings


class WatchdogLimits(NamedTuple):
    """Zero is no limit."""

    stall_after_s: float = 0
    startup_s: float = 0
    slice_s: float = 0
    timeout_s: float = 0
    progress: Sequence[str] = ()  # names that count besides the usual ones
    has_reported: bool = False  # in an earlier attempt
    may_be_silent: bool = False  # it cannot stall until it has shown progress


class Watchdog:
    def __init__(self, limits: WatchdogLimits, metric: str, now: float) -> None:
        self.has_reported = limits.has_reported
        self.is_under_way = False  # start-up is over
        self.has_diverged = False
        self._limits, self._metric = limits, metric
        self._began = self._excused_began = self._last = now
        self.events = self._not_finite = 0
        self.chores = 0  # signs of life that other ranks may be waiting for
        self._logged_not_finite: dict[str, int] = {}
        self._longest_gap_s = 0.0
        self._values: dict[str, str] = {}
        self._counters: dict[str, str] = {}
        self._judged_at: dict[str, str] | None = None

    def saw_output(self, now: float) -> None:
        if not self.has_reported:
            self.saw_movement(now)

    def saw_movement(self, now: float) -> None:
        if self.events:
            self._longest_gap_s = max(self._longest_gap_s, now - self._last)
        self.events += 1
        self._last = now

    def saw_bar(self, now: float) -> None:
        self.chores += 1
        self.saw_movement(now)

    def saw_checkpoint(self, now: float) -> None:
        self.has_reported = self.is_under_way = True
        self.saw_movement(now)

    def saw_logged(
        self, file: str, reports: Sequence[float], has_stepped: bool, now: float
    ) -> None:
        """Each file counts apart, since the same values may be in another, or be printed."""
        if has_stepped:
            self.saw_checkpoint(now)
        runs = self._logged_not_finite
        for value in reports:
            runs[file] = 0 if math.isfinite(value) else runs.get(file, 0) + 1
            self.has_diverged |= runs[file] >= NOT_FINITE_RUN

    def saw_row(self, row: dict[str, float], is_redrawn: bool, now: float) -> None:
        """`is_redrawn` marks a progress bar, which shows one value again and again."""
        counters = {name: repr(row[name]) for name in row if _COUNTER.fullmatch(name)}
        values = {name: repr(row[name]) for name in row.keys() - counters if self._counts(name)}
        known, told = {**self._counters, **self._values}, {**counters, **values}
        self._counters.update(counters)
        self._values.update(values)
        # With no step to go by, an equal value may be a plateau.
        may_repeat = not (self._counters or is_redrawn)
        has_moved = any(
            name in known and (may_repeat or known[name] != told[name]) for name in told
        )
        # A first value may be a setting, or what a checkpoint says of itself: start-up goes on.
        first = told.keys() - known.keys()
        is_report = any(map(self._is_plainly_progress, first)) or (
            bool(first & counters.keys()) and len(row) - len(told) < SETTINGS_IN_A_ROW
        )
        if has_moved or is_report:
            self.has_reported = True
            self.is_under_way |= has_moved
            self.saw_movement(now)
        if self._metric in row and not (is_redrawn and self._judged_at == self._counters):
            self._judged_at = dict(self._counters)
            self._not_finite += 1
        if math.isfinite(row.get(self._metric, math.nan)):
            self._not_finite, self._judged_at = 0, None
        self.has_diverged |= self._not_finite >= NOT_FINITE_RUN

    def excuse(self, seconds: float, now: float) -> None:
        """The storage kept it waiting, which is no fault of the program."""
        self._last = min(now, self._last + seconds)
        self._excused_began += seconds
        self.chores += 1

    def verdict(self, now: float) -> tuple[str, str] | None:
        """Why it must stop, and the details."""
        limits = self._limits
        if self.has_diverged:
            return "diverged", f"{self._metric} was NaN or infinite {NOT_FINITE_RUN} times running"
        if 0 < limits.timeout_s <= now - self._began:
            return "timeout", ""
        is_watched = limits.stall_after_s and (self.is_under_way or not limits.may_be_silent)
        if is_watched and now >= self._stalls_at():
            phase = "" if self.is_under_way or self.events else " after its start"
            return "stalled", f"no progress for {now - self._last:.0f}s{phase}"
        if 0 < limits.slice_s <= now - self._excused_began:
            return "sliced", ""
        return None

    def quiet_s(self, now: float) -> float:
        """For how long it has made no progress, if that is unusual for it; else 0."""
        has_rhythm = self.events >= RHYTHM_EVENTS and self.is_under_way
        has_rhythm |= not self.has_reported and self._last - self._began > QUIET_LEAST_S
        usual_s = max(
            QUIET_LEAST_S if has_rhythm else QUIET_UNKNOWN_S, QUIET_GAPS * self._longest_gap_s
        )
        return now - self._last if now - self._last >= usual_s else 0

    def _stalls_at(self) -> float:
        limits = self._limits
        after_last = self._last + limits.stall_after_s
        if self.is_under_way:
            return after_last
        allowance = self._excused_began + (limits.startup_s or limits.stall_after_s)
        return max(allowance, after_last) if self.events else allowance

    def _counts(self, name: str) -> bool:
        return self._is_plainly_progress(name) or bool(_LOSS.search(name))

    def _is_plainly_progress(self, name: str) -> bool:
        return name in (self._metric, *self._limits.progress) or bool(_PLAIN_LOSS.fullmatch(name))
