"""Which of a trial's attempts led to its result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from clustertool.model.sweeps import Attempt


def by_trial(attempts: Iterable[Attempt]) -> dict[str, list[Attempt]]:
    """Each trial's, in order."""
    grouped: dict[str, list[Attempt]] = {}
    for attempt in sorted(attempts, key=lambda one: one.number):
        grouped.setdefault(attempt.trial, []).append(attempt)
    return grouped


def superseded_attempts(attempts: Sequence[Attempt]) -> set[int]:
    """The numbers of those that began afresh elsewhere, before the trial came home to its save.

    With no shared folder, a checkpoint stays on the node that wrote it.
    """
    line: list[Attempt] = []  # from a start to the latest attempt
    by_node: dict[str, list[Attempt]] = {}  # the line that each node's last attempt ended
    for attempt in attempts:
        pulse, home = attempt.pulse, by_node.get(attempt.node)
        if pulse and not pulse.stamp:
            line = []
        elif pulse and home and home[0] is not line[0]:
            before = [one for one in attempts if one.pulse and one.pulse.began <= pulse.saved_at]
            line = home if before and before[-1] in home else line
        line = [*line, attempt]
        if pulse:
            by_node[attempt.node] = line
    numbers = {attempt.number for attempt in line}
    return set(range(min(numbers), max(numbers))) - numbers if line else set()
