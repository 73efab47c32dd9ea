"""The cluster's instances: the cloud's listings, which lag, merged with what we have started."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.providers.cloud.fleet.health import Record
from clustertool.providers.cloud.fleet.launcher import InstanceLauncher
from clustertool.providers.cloud.instance import CONSISTENT_S, IMPAIRED, OK, CloudInstance
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.store.cluster_state import FORMAT, read_stored
from clustertool.util.files import write_atomically

TERMINATE_IDS = 1000
CHECKS_EVERY_S = 60  # they run once a minute
_FILE = "instances.json"
_ORDER = ("pending", "running", "shutting-down", "terminated")


class SavedInstances(Struct):
    format: int = FORMAT
    records: dict[str, Record] = {}
    ranks: list[int] = []

    @staticmethod
    def read(folder: Path) -> SavedInstances:
        return read_stored(folder / _FILE, SavedInstances) or SavedInstances()


class InstanceTracker:
    """For one thread to change. Any may read `machines`."""

    def __init__(self, cloud: Cloud, identity: ClusterIdentity, folder: Path | None) -> None:
        """Without a folder it needs no disk, and is good only for ending instances."""
        if folder:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._cloud = cloud
        self._identity = identity
        self._file = folder and folder / _FILE
        self._memory = SavedInstances.read(folder) if folder else SavedInstances()
        self._written = b""
        self._checks_at = 0.0
        self._saving = threading.Lock()
        self.records = self._memory.records
        self.ranks = self._memory.ranks  # the nodes that are wanted
        self.seen_alive: set[str] = set()  # by this process
        self.launcher = InstanceLauncher(cloud, folder, self.remember)

    def machines(self) -> list[CloudInstance]:
        return [record.machine for record in list(self.records.values())]

    def remember(self, machines: list[CloudInstance]) -> None:
        for machine in machines:
            self.records.setdefault(machine.id, Record(machine))
            self.seen_alive.add(machine.id)
        self.save()

    def expect(self, machines: Collection[CloudInstance]) -> None:
        """Someone else has started these. Each counts as it was until the cloud says otherwise."""
        for machine in machines:
            self.records.setdefault(machine.id, Record(machine, adopted=True))

    def inherit(self, memory: SavedInstances) -> None:
        """What an earlier master knew. What we have seen of the instances is newer."""
        for key, record in memory.records.items():
            if record.machine.is_live:
                self.seen_alive.add(key)
            seen = self.records.get(key, record)
            self.records[key] = replace(record, machine=seen.machine, adopted=True, made_room=False)

    def save(self) -> None:
        with self._saving:
            data = msgspec.json.encode(self._memory)
            if self._file and data != self._written:
                write_atomically(self._file, data)
                self._written = data

    def refresh(self) -> None:
        now = time.time()
        listed = {machine.id: machine for machine in self._cloud.list_instances(self._identity)}
        missing = [
            key
            for key, record in self.records.items()
            if key not in listed and record.machine.state != "terminated"
        ]
        for seen in self._cloud.look_up(missing):  # one that has ended may lose its tags
            known = self.records[seen.id].machine
            facts = ("state", "private", "public", "reason", "ended")
            listed[seen.id] = replace(known, **{fact: getattr(seen, fact) for fact in facts})
        for machine in listed.values():
            record = self.records.setdefault(machine.id, Record(machine, adopted=True))
            record.listed = True
            if not _goes_back(record.machine.state, machine.state):
                record.machine = replace(machine, ended=machine.ended or record.machine.ended)
            if record.machine.is_live:
                self.seen_alive.add(machine.id)
        for key, record in list(self.records.items()):
            is_too_new = now - record.machine.launched < CONSISTENT_S
            if key in listed or (is_too_new and not record.machine.is_ending):
                continue
            if record.machine.state == "terminated" and not is_too_new:
                del self.records[key]
            record.machine = replace(record.machine, state="terminated")

    def refresh_checks(self, records: Collection[Record]) -> None:
        """Those still awaited at every call, and the others once a minute."""
        now = time.time()
        is_round = now >= self._checks_at
        self._checks_at = now + CHECKS_EVERY_S if is_round else self._checks_at
        ids = [
            record.machine.id
            for record in records
            if record.listed and record.serves and record.machine.state == "running"
            if is_round or not record.checked
        ]
        for key, checks in self._cloud.health(ids).items():
            record = self.records[key]
            record.checked |= checks == OK
            record.impaired_since = (record.impaired_since or now) if checks == IMPAIRED else None

    def terminate(self, ids: list[str]) -> None:
        """One that the cloud does not know yet is left for the next call."""
        for start in range(0, len(ids), TERMINATE_IDS):
            batch = ids[start : start + TERMINATE_IDS]
            try:
                states = self._cloud.terminate(batch)
            except CloudError as error:
                if len(batch) > 1 and not error.may_pass:  # one bad id spares all the others
                    self._terminate_by_halves(batch)
                elif error.failure is not Failure.NOT_KNOWN_YET:
                    raise
                continue
            for key, state in states.items():
                record = self.records[key]
                if not record.machine.is_ending:
                    record.machine = replace(record.machine, state=state, ended=time.time())

    def _terminate_by_halves(self, ids: list[str]) -> None:
        try:
            self.terminate(ids[: len(ids) // 2])
        finally:
            self.terminate(ids[len(ids) // 2 :])


def _goes_back(old: str, new: str) -> bool:
    """As it does when a listing is older than the last."""
    return old in _ORDER and new in _ORDER and _ORDER.index(new) < _ORDER.index(old)
