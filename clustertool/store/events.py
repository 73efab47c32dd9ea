"""The part of the store that keeps the cluster's events, and how far they have been sent."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from clustertool.config.notify import label_of
from clustertool.model.cluster_events import ClusterEvent, Delivery, DeliveryProblem
from clustertool.store.schema import Database, add_later_tables, tables_in


class EventStore(Database):
    """A store of the first release lacks these tables until they are written. It reads as empty."""

    def add_events(self, events: Iterable[ClusterEvent]) -> None:
        """One whose key is known is left out."""
        if rows := [(event.key, event.at, msgspec.json.encode(event).decode()) for event in events]:
            add_later_tables(self._db)
            self._db.executemany("INSERT OR IGNORE INTO events VALUES (?, ?, ?)", rows)

    def events(self, after: int = 0, since: float = 0) -> list[tuple[int, ClusterEvent]]:
        """Those after that position and since that time, in order, each with its position."""
        query = "SELECT rowid, record FROM events WHERE rowid > ? AND at >= ? ORDER BY rowid"
        rows = self._db.execute(query, (after, since)) if self._has_events() else ()
        return [(at, msgspec.json.decode(text, type=ClusterEvent)) for at, text in rows]

    def events_end(self) -> int:
        query = "SELECT coalesce(max(rowid), 0) FROM events"
        return int(self._db.execute(query).fetchone()[0]) if self._has_events() else 0

    def deliveries(self) -> dict[str, Delivery]:
        """By the name of the secret that holds the address."""
        query = "SELECT record FROM deliveries"
        found = self._all(dict[str, Delivery], query) if self._has_events() else []
        return found[0] if found else {}

    def put_deliveries(self, deliveries: dict[str, Delivery]) -> None:
        """In one row, since a replica would not notice a deletion."""
        add_later_tables(self._db)
        text = msgspec.json.encode(deliveries).decode()
        self._db.execute("REPLACE INTO deliveries VALUES ('all', ?)", (text,))

    def delivery_problems(self) -> list[DeliveryProblem]:
        return [
            DeliveryProblem(label_of(name), one.problem, one.failing_since, one.waiting)
            for name, one in self.deliveries().items()
            if one.problem
        ]

    def _has_events(self) -> bool:
        return "events" in tables_in(self._db)
