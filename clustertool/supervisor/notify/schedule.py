"""Which events share a message, and when an address gets it. No I/O, no clock."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from msgspec import Struct
from msgspec.structs import replace

from clustertool.model.cluster_events import ClusterEvent, Delivery, EventKind, Sent

GATHER_S = 2.0  # for what follows at once
GATHER_TRIALS_S = 15.0  # trials that began together fail within some seconds of each other
TRIALS_EVERY_S = 900.0  # a sweep that keeps failing is one message in this time
KEEP_S = 3 * 86400.0  # a weekend. What is older is no news.
FIRST_RETRY_S, LONGEST_RETRY_S = 2.0, 300.0
TRIES_IN_A_ROW = 5  # then another message has its turn, in case the fault is with this one


class Batch(Struct, frozen=True):
    """The events of one message."""

    subject: str
    events: list[ClusterEvent]
    up_to: int  # the position of the last
    due_at: float


def subject_of(event: ClusterEvent) -> str:
    if event.sweep:
        return f"sweep {event.sweep}"
    return "login" if event.kind is EventKind.NEEDS_LOGIN else "cluster"


def unsent(
    events: Iterable[tuple[int, ClusterEvent]],
    delivery: Delivery,
    kinds: Collection[EventKind],
    now: float,
) -> list[Batch]:
    """One for each subject, in the order of their last events."""
    by_subject: dict[str, list[tuple[int, ClusterEvent]]] = {}
    for position, event in events:
        sent = delivery.sent.get(subject := subject_of(event))
        is_new = position > max(delivery.since, sent.up_to if sent else 0)
        if is_new and any(kind in kinds for kind in event.kinds) and now - event.at < KEEP_S:
            by_subject.setdefault(subject, []).append((position, event))
    batches = []
    for subject, found in by_subject.items():
        its = [event for _, event in found]
        due_at = min(_due_at(event, delivery.sent.get(subject), now) for event in its)
        batches.append(Batch(subject, its, found[-1][0], due_at))
    return sorted(batches, key=lambda batch: batch.up_to)


def next_batch(batches: list[Batch], delivery: Delivery, now: float) -> Batch | None:
    due = [batch for batch in batches if batch.due_at <= now]
    return due[delivery.tries // TRIES_IN_A_ROW % len(due)] if due else None


def after_success(delivery: Delivery, batch: Batch, now: float) -> Delivery:
    # A subject may be forgotten once its events are too old to be sent.
    recent = {subject: sent for subject, sent in delivery.sent.items() if now - sent.at < KEEP_S}
    return Delivery(delivery.since, recent | {batch.subject: Sent(batch.up_to, now)})


def after_failure(delivery: Delivery, problem: str, waiting: int, now: float) -> Delivery:
    since, tries = delivery.failing_since or now, delivery.tries + 1
    return replace(delivery, problem=problem, failing_since=since, tries=tries, waiting=waiting)


def retry_after_s(tries: int) -> float:
    return min(FIRST_RETRY_S * 2.0 ** min(tries - 1, 20), LONGEST_RETRY_S)


def _due_at(event: ClusterEvent, last: Sent | None, now: float) -> float:
    if event.at > now:  # by the clock of an earlier master, or one that has been set back
        return now
    if not event.trial or event.kind is EventKind.PAUSED:
        return event.at + GATHER_S
    return max(event.at + GATHER_TRIALS_S, last.at + TRIALS_EVERY_S if last else 0)
