"""This machine's copy of the final results, and whether anything has run since."""

from __future__ import annotations

import contextlib
import threading

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.providers.cloud.account import Account
from clustertool.providers.cloud.errors import CloudError
from clustertool.providers.cloud.final_results import parameters
from clustertool.providers.cloud.final_results.packing import unpack
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.secret_store import RESULTS
from clustertool.results.final import FinalResults
from clustertool.store.cluster_state import FORMAT, StateFolder, read_stored
from clustertool.store.final import FinalStore, opened_final
from clustertool.util.files import write_atomically

FILE = "final-results.json"


class _Copy(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    cluster: str = ""  # its id
    shutdown: str = ""  # which one it is from
    is_current: bool = False  # no master has run since, as far as the cloud last said
    behind: list[str] = []  # the sweeps of which the replica lacks something
    packed: str = ""  # empty once the replica has caught up


class LocalCopy:
    def __init__(self, account: Account, state: StateFolder) -> None:
        self._account, self._state, self._path = account, state, state.path / FILE
        self._lock = threading.RLock()
        self._copy, self._read_at = _Copy(), 0
        self._unpacked: tuple[str, FinalResults | None] = ("", None)
        self._in_vain = ""  # a shutdown that has left none

    def follow(self, ledger: Ledger | None, has_master: bool) -> None:
        """With what the cloud says now. It fetches those of a shutdown that is new here."""
        is_over = ledger and ledger.stopped and (ledger.is_visit or not has_master)
        shutdown = f"{ledger.generation} {ledger.heard_at!r}" if ledger and is_over else ""
        with self._lock:
            copy = self._read()
            if ledger and shutdown not in ("", copy.shutdown, self._in_vain):
                with contextlib.suppress(CloudError):  # the replica then counts as stale
                    copy = self._fetch(ledger, shutdown) or copy
            self._write(replace(copy, is_current=bool(shutdown) and shutdown == copy.shutdown))

    def discard(self) -> None:
        """The replica knows as much, or more."""
        with self._lock:
            self._write(replace(self._read(), packed="", behind=[]))

    def void(self) -> None:
        """A new master has taken over."""
        with self._lock:
            self._write(replace(self._read(), is_current=False))
        with contextlib.suppress(CloudError):  # they only take room, since they name their master
            self._account.secret_store.delete_texts(RESULTS)

    @property
    def is_current(self) -> bool:
        return self._read().is_current and self._results() is not None

    @property
    def omitted(self) -> int:
        """How many trials are neither among them nor in the replica."""
        final, behind = self._results(), self._read().behind
        return sum(s.omitted for s in final.sweeps if s.record.name in behind) if final else 0

    def over_replica(self) -> contextlib.AbstractContextManager[FinalStore]:
        return opened_final(self._state.store, self._results(), self._read().behind)

    def _fetch(self, ledger: Ledger, shutdown: str) -> _Copy | None:
        account = self._account
        packed = parameters.load(account.secret_store, ledger.generation)
        if not (packed and (final := unpack(packed))):
            self._in_vain = shutdown
            return None
        with opened_final(self._state.store) as store:
            behind = store.sweeps_behind(final)
        if behind:  # also if it was complete before someone else's launch
            with contextlib.suppress(OSError):
                account.update_cache(is_current=False)
        self._unpacked = packed, final
        return _Copy(cluster=account.identity.id, shutdown=shutdown, behind=behind, packed=packed)

    def _results(self) -> FinalResults | None:
        with self._lock:
            if (packed := self._read().packed) != self._unpacked[0]:
                self._unpacked = packed, unpack(packed)
            return self._unpacked[1]

    def _read(self) -> _Copy:
        """Another process may have changed it. One that could not be written stays in memory."""
        with self._lock:
            with contextlib.suppress(OSError, ClusterToolError):
                if (changed_at := self._path.stat().st_mtime_ns) != self._read_at:
                    self._read_at = changed_at
                    self._copy = read_stored(self._path, _Copy) or _Copy()
            cache = self._account.cache if self._copy.cluster else None
            return self._copy if cache and cache.identity.id == self._copy.cluster else _Copy()

    def _write(self, copy: _Copy) -> None:
        if copy != self._read():
            self._copy = copy
            with contextlib.suppress(OSError):
                write_atomically(self._path, msgspec.json.encode(copy), mode=0o600)
