"""The loop's part in `notify`: it records events and deliveries, and threads do the sending.

An event is committed before it is sent, and a delivery after, so a supervisor that is killed in
between sends that message again.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.cluster_events import ClusterEvent, Delivery
from clustertool.store.records import Store, opened
from clustertool.supervisor.notify import schedule
from clustertool.supervisor.notify.message import compose, read_facts
from clustertool.supervisor.notify.schedule import Batch
from clustertool.supervisor.notify.send import DeliveryError, problem_of, send
from clustertool.util.masking import masked

LAST_CALL_S = 20.0  # the longest that a cluster's own shutdown waits for its messages
LAST_TRIES = 3
LAST_RETRY_S = 0.5
_UNKNOWN = "the supervisor has not been given it. Export it, then run: fab launch"


@dataclass
class _Outbox:
    """Of one address."""

    address: str = ""  # as last tried
    batches: list[Batch] = field(default_factory=list)
    sending: tuple[Batch, Future[None]] | None = None
    retry_at: float = 0  # by the monotonic clock
    last_tries: int = 0  # that have failed since a shutdown was announced


class Notifier:
    """For the loop's thread alone. `wake` is called from others, when a try has ended."""

    def __init__(
        self, store: Store, path: Path, secrets: Mapping[str, str], wake: Callable[[], None]
    ) -> None:
        self._store, self._path, self._secrets, self._wake = store, path, secrets, wake
        self._config: ClusterConfig | None = None
        self._deliveries: dict[str, Delivery] = {}
        self._outboxes: dict[str, _Outbox] = {}
        self._events: list[tuple[int, ClusterEvent]] = []  # those that may still be news
        self._read_to = 0
        self._has_changed = self._has_new_events = False
        self._closing_since: float | None = None
        self.messages_sent = 0

    def configure(self, config: ClusterConfig) -> None:
        """An address that is new hears only of what happens from now on."""
        stored, fresh = self._store.deliveries(), Delivery(since=self._store.events_end())
        self._config, names = config, config.notify.names
        known = stored | self._deliveries  # which a full disk may have kept from being stored
        self._deliveries = {name: known.get(name, fresh) for name in names}
        self._outboxes = {name: self._outboxes.get(name) or _Outbox() for name in names}
        self._events, self._read_to, self._has_changed = [], 0, True
        if self._deliveries != stored:
            self._store.put_deliveries(self._deliveries)

    def record(self, events: Iterable[ClusterEvent]) -> None:
        if hidden := [replace(e, cause=masked(e.cause, self._secrets.values())) for e in events]:
            self._store.add_events(hidden)
            self._has_new_events = True

    def announce(self, events: list[ClusterEvent]) -> None:
        """From a shutdown on, nothing is held back for a burst or a retry."""
        if not any(event.ends_cluster for event in events):
            self.record(events)
        elif self._closing_since is None:  # else it goes on with one that has been announced
            self.record(events)
            self._closing_since, self._has_changed = time.monotonic(), True
            for outbox in self._outboxes.values():
                outbox.retry_at = outbox.last_tries = 0

    @property
    def is_closing(self) -> bool:
        return self._closing_since is not None

    def call_off_shutdown(self) -> None:
        self._closing_since, self._has_changed = None, True

    @property
    def holds_up_shutdown(self) -> bool:
        """Some message has not had its last chance yet."""
        if self._closing_since is None or time.monotonic() - self._closing_since > LAST_CALL_S:
            return False
        outboxes = self._outboxes.values()
        return any((self._has_changed or o.batches) and o.last_tries < LAST_TRIES for o in outboxes)

    def take_outcomes(self) -> None:
        """Before the commit."""
        for name, outbox in self._outboxes.items():
            delivery, now = self._deliveries[name], time.time()
            is_up_to_date = not (outbox.batches or outbox.sending or self._has_changed)
            if is_up_to_date and (delivery.problem or delivery.since < self._read_to):
                # What it has passed over stays so, should `notify.events` grow.
                self._put(name, Delivery(max(delivery.since, self._read_to), delivery.sent))
            if not (outbox.sending and outbox.sending[1].done()):
                continue
            (batch, outcome), outbox.sending = outbox.sending, None
            if problem := problem_of(outcome.exception()):
                delivery = schedule.after_failure(delivery, problem, len(outbox.batches), now)
                outbox.last_tries += 1
                is_last_call = self._closing_since is not None and outbox.last_tries < LAST_TRIES
                pause_s = LAST_RETRY_S if is_last_call else schedule.retry_after_s(delivery.tries)
                outbox.retry_at = time.monotonic() + pause_s
            else:
                delivery = schedule.after_success(delivery, batch, now)
                self.messages_sent += 1
            self._put(name, delivery)

    def send_what_is_due(self, is_tick: bool) -> None:
        """After the commit. New events wait for a tick, as thousands may come in a second."""
        if not self._outboxes:
            return
        now = time.time()
        if self._has_changed or (is_tick and self._has_new_events):
            self._fill_outboxes(now)
        for name, outbox in self._outboxes.items():
            address = self._secrets.get(name, "")
            if outbox.sending or (address == outbox.address and time.monotonic() < outbox.retry_at):
                continue
            until = now if self._closing_since is None else math.inf
            if batch := schedule.next_batch(outbox.batches, self._deliveries[name], until):
                outbox.address, outbox.sending = address, (batch, self._start(address, batch))

    def _put(self, name: str, delivery: Delivery) -> None:
        self._deliveries[name], self._has_changed = delivery, True
        self._store.put_deliveries(self._deliveries)

    def _fill_outboxes(self, now: float) -> None:
        assert self._config
        new = self._store.events(self._read_to, since=now - schedule.KEEP_S)
        self._read_to = new[-1][0] if new else self._read_to
        deliveries = self._deliveries.values()
        kinds, events = self._config.notify.events, self._events + new
        # A shutdown that was called off, or that a launch has followed, is no longer true.
        last = next((one.at for _, one in reversed(events) if one.ends_cluster), None)
        current = None if self._closing_since is None else last
        events = [(at, e) for at, e in events if not e.ends_cluster or e.at == current]
        batches = [schedule.unsent(events, delivery, kinds, now) for delivery in deliveries]
        for outbox, its in zip(self._outboxes.values(), batches, strict=True):
            outbox.batches = its
        waiting = {event.key for its in batches for batch in its for event in batch.events}
        self._events = [(at, event) for at, event in events if event.key in waiting]
        self._has_changed = self._has_new_events = False

    def _start(self, address: str, batch: Batch) -> Future[None]:
        config, secrets, outcome = self._config, dict(self._secrets), Future[None]()
        assert config

        def deliver() -> None:
            try:
                if not address:
                    raise DeliveryError(_UNKNOWN)
                with opened(self._path) as store:  # not the loop's: a large ranking takes seconds
                    facts = read_facts(store, batch.events, config)
                send(address, compose(batch.events, config, facts, secrets, time.time()))
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)
            self._wake()

        threading.Thread(target=deliver, daemon=True).start()
        return outcome
