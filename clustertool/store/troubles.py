"""The part of the store that tells whether a sweep has changed, and what has gone wrong in it."""

from __future__ import annotations

import hashlib

import msgspec

from clustertool.model.sweeps import Attempt, AttemptEnd, SweepRecord, Trial
from clustertool.results.troubles import FAILURES, Troubles, failures_of, interruption_of
from clustertool.scheduler.retries import is_own_failure
from clustertool.store.schema import Database


class TroubleStore(Database):
    def progress_mark(self, sweep: str) -> str:
        """It changes whenever an attempt begins or ends, and is the same in any copy."""
        query = "SELECT state, count(*), sum(attempts) FROM trials WHERE sweep = ? GROUP BY state"
        rows = sorted(self._db.execute(query, (sweep,)))
        return " ".join(f"{state}:{trials}:{attempts}" for state, trials, attempts in rows)

    def fingerprint(self, sweep: SweepRecord) -> str:
        """The same, but it also changes with whatever may change the ranking."""
        query = "SELECT key, is_open, metrics FROM attempts WHERE sweep = ? ORDER BY key"
        attempts = self._db.execute(query, (sweep.name,)).fetchall()
        ranks_by = sweep.plan.metric, sweep.plan.repeat_over
        facts = (sweep.submitted, ranks_by, sweep.ending, sweep.search, attempts)
        encoded = msgspec.json.encode([facts, self.progress_mark(sweep.name)])
        return hashlib.sha256(encoded).hexdigest()[:16]

    def troubles(self, sweep: str) -> Troubles:
        failed = self._db.execute(
            "SELECT t.record, a.record FROM trials t LEFT JOIN attempts a"
            " ON a.sweep = t.sweep AND a.trial = t.id AND a.number = t.attempts"
            f" WHERE t.sweep = ? AND t.state IN ({', '.join('?' * len(FAILURES))})"
            " ORDER BY t.rowid",
            (sweep, *(state.value for state in FAILURES)),
        ).fetchall()
        cut_short = self._all(
            Attempt,
            "SELECT a.record FROM trials t CROSS JOIN attempts a"
            " ON a.sweep = t.sweep AND a.trial = t.id WHERE t.sweep = ?"
            " AND (t.attempts > 1 OR t.state NOT IN ('succeeded', 'pruned', 'running'))"
            " ORDER BY a.rowid",
            sweep,
        )
        return Troubles(
            failures_of((msgspec.json.decode(t, type=Trial), _own_end(a)) for t, a in failed),
            list(filter(None, map(interruption_of, cut_short))),
        )


def _own_end(record: str | None) -> AttemptEnd | None:
    attempt = msgspec.json.decode(record, type=Attempt) if record else None
    if not attempt or not attempt.end or attempt.abandoned:
        return None
    return attempt.end if is_own_failure(attempt, attempt.end) else None
