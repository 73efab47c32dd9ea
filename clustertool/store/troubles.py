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
        rows = self._db.execute(  # from the indexes alone, since `status` asks for every sweep's
            "SELECT state, count(*) FROM trials WHERE sweep = ? GROUP BY state"
            " UNION ALL SELECT 'attempts', count(*) FROM attempts WHERE sweep = ?",
            (sweep, sweep),
        )
        return " ".join(f"{what}:{count}" for what, count in sorted(rows))

    def revision(self, sweep: SweepRecord) -> str:
        """Like `fingerprint` and far quicker, but another in each copy."""
        query = "SELECT total(rowid) FROM attempts WHERE sweep = ?"  # a changed row gets a new one
        return self._digest(sweep, self._db.execute(query, (sweep.name,)).fetchall())

    def fingerprint(self, sweep: SweepRecord) -> str:
        """It changes with whatever may change the ranking, and is the same in any copy."""
        query = "SELECT key, is_open, metrics FROM attempts WHERE sweep = ? ORDER BY key"
        return self._digest(sweep, self._db.execute(query, (sweep.name,)).fetchall())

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
            "SELECT a.record FROM attempts a CROSS JOIN trials t"  # not through all that are queued
            " ON a.sweep = t.sweep AND a.trial = t.id WHERE a.sweep = ?"
            " AND (t.attempts > 1 OR t.state NOT IN ('succeeded', 'pruned', 'running'))"
            " ORDER BY a.rowid",
            sweep,
        )
        return Troubles(
            failures_of((msgspec.json.decode(t, type=Trial), _own_end(a)) for t, a in failed),
            list(filter(None, map(interruption_of, cut_short))),
        )

    def _digest(self, sweep: SweepRecord, attempts: object) -> str:
        ranks_by = sweep.plan.metric, sweep.plan.repeat_over
        facts = sweep.submitted, ranks_by, sweep.search, attempts, self.progress_mark(sweep.name)
        return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]


def _own_end(record: str | None) -> AttemptEnd | None:
    attempt = msgspec.json.decode(record, type=Attempt) if record else None
    if not attempt or not attempt.end or attempt.abandoned:
        return None
    return attempt.end if is_own_failure(attempt, attempt.end) else None
