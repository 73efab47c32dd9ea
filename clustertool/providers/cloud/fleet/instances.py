"""The cluster's instances: EC2's listings, which lag, merged with what we have started."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from clustertool.providers.aws.api import Api, AwsError, batches
from clustertool.providers.aws.fleet.run_instances import InstanceLauncher
from clustertool.providers.aws.resources.tags import list_machines, look_up
from clustertool.providers.cloud.fleet import health
from clustertool.providers.cloud.fleet.health import Record
from clustertool.providers.cloud.instance import CloudInstance, read_machine
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.providers.cloud.waiting import CONSISTENT_S
from clustertool.store.cluster_state import FORMAT, read_stored
from clustertool.util.files import write_atomically

STATUS_IDS = 100
TERMINATE_IDS = 1000
CHECKS_EVERY_S = 60  # AWS runs them once a minute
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

    def __init__(self, api: Api, identity: ClusterIdentity, folder: Path | None) -> None:
        """Without a folder it needs no disk, and is good only for ending instances."""
        if folder:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._api = api
        self._identity = identity
        self._file = folder and folder / _FILE
        self._memory = SavedInstances.read(folder) if folder else SavedInstances()
        self._written = b""
        self._checks_at = 0.0
        self._saving = threading.Lock()
        self.records = self._memory.records
        self.ranks = self._memory.ranks  # the nodes that are wanted
        self.seen_alive: set[str] = set()  # by this process
        self.launcher = InstanceLauncher(api, folder, self.remember)

    def machines(self) -> list[CloudInstance]:
        return [record.machine for record in list(self.records.values())]

    def remember(self, machines: list[CloudInstance]) -> None:
        for machine in machines:
            self.records.setdefault(machine.id, Record(machine))
            self.seen_alive.add(machine.id)
        self.save()

    def expect(self, machines: Collection[CloudInstance]) -> None:
        """Someone else has started these. Each counts as it was until EC2 says otherwise."""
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
        listed = {machine.id: machine for machine in list_machines(self._api, self._identity)}
        missing = [
            key
            for key, record in self.records.items()
            if key not in listed and record.machine.state != "terminated"
        ]
        for described in look_up(self._api, missing):  # one that has ended may lose its tags
            seen = read_machine(described)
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
        for batch in batches(ids, STATUS_IDS):
            reply = self._api.attempt(
                "ec2:DescribeInstanceStatus",
                "InvalidInstanceID.NotFound",
                InstanceIds=batch,
                IncludeAllInstances=True,
            )
            for status in reply["InstanceStatuses"] if reply else ():
                record, checks = self.records[status["InstanceId"]], health.checks_of(status)
                record.checked |= checks == health.OK
                since = record.impaired_since or now
                record.impaired_since = since if checks == health.IMPAIRED else None

    def terminate(self, ids: list[str]) -> None:
        """One that EC2 does not know yet is left for the next call."""
        for batch in batches(ids, TERMINATE_IDS):
            try:
                reply = self._api.call("ec2:TerminateInstances", InstanceIds=batch)
            except AwsError as error:
                if len(batch) > 1 and not error.may_pass:  # one bad id spares all the others
                    self._terminate_by_halves(batch)
                elif error.code != "InvalidInstanceID.NotFound":
                    raise
                continue
            for change in reply["TerminatingInstances"]:
                record = self.records[change["InstanceId"]]
                if not record.machine.is_ending:
                    state = change["CurrentState"]["Name"]
                    record.machine = replace(record.machine, state=state, ended=time.time())

    def _terminate_by_halves(self, ids: list[str]) -> None:
        try:
            self.terminate(ids[: len(ids) // 2])
        finally:
            self.terminate(ids[len(ids) // 2 :])


def _goes_back(old: str, new: str) -> bool:
    """As it does when a listing is older than the last."""
    return old in _ORDER and new in _ORDER and _ORDER.index(new) < _ORDER.index(old)
