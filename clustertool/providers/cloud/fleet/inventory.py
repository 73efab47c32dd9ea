"""The cluster's instances: listings, which lag, merged with what we started. No I/O, no clock."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from clustertool.providers.cloud.instance import CONSISTENT_S, CloudInstance
from clustertool.store.cluster_state import FORMAT

_ORDER = ("pending", "running", "shutting-down", "terminated")


class InstanceRecord(Struct):
    machine: CloudInstance
    listed: bool = False  # the listings have shown it, so other calls know its id too
    adopted: bool = False  # someone else started it, so it may have been working for long
    spared_until: float = 0  # however old it is, its first login has until then
    secured: bool = False  # it is past its first login
    checked: bool = False  # its status checks have passed once
    impaired_since: float | None = None
    leaving_since: float | None = None  # it goes once its trials have stopped
    dismissed: bool = False  # it is to be terminated
    is_end_noted: bool = field(default=False, name="mourned")
    doomed_at: float | None = None  # when we heard of its spot notice
    lost_at: float | None = None  # when the cloud ended it
    made_room: bool = False  # it was given up so that the master's successor fits the quota

    @property
    def serves(self) -> bool:
        return self.machine.is_live and not self.dismissed


class SavedInstances(Struct):
    format: int = FORMAT
    records: dict[str, InstanceRecord] = {}
    ranks: list[int] = []
    released: list[int] = []
    types: dict[int, str] = {}
    awaits_work: bool = False


class Inventory:
    def __init__(self, saved: SavedInstances | None = None) -> None:
        self.records = _copy(saved.records) if saved else {}
        self.ranks = list(saved.ranks) if saved else []  # the cluster's workers
        self.released = list(saved.released) if saved else []  # those that need no instance now
        self.types = dict(saved.types) if saved else {}  # of each worker's latest instance
        self.awaits_work = bool(saved and saved.awaits_work)  # none is released before it comes
        self.seen_alive: set[str] = set()  # by this process

    def to_save(self) -> SavedInstances:
        return SavedInstances(
            records=_copy(self.records),
            ranks=list(self.ranks),
            released=list(self.released),
            types=dict(self.types),
            awaits_work=self.awaits_work,
        )

    def is_saved_as(self, saved: SavedInstances) -> bool:
        mine = self.records, self.ranks, self.released, self.types, self.awaits_work
        return mine == (saved.records, saved.ranks, saved.released, saved.types, saved.awaits_work)

    def machines(self) -> list[CloudInstance]:
        return [record.machine for record in self.records.values()]

    def remember(self, machines: Iterable[CloudInstance]) -> None:
        for machine in machines:
            self.records.setdefault(machine.id, InstanceRecord(machine))
            self.seen_alive.add(machine.id)

    def expect(self, machines: Iterable[CloudInstance]) -> None:
        """Someone else has started these. Each counts as it was until a listing says otherwise."""
        for machine in machines:
            self.records.setdefault(machine.id, InstanceRecord(machine, adopted=True))

    def inherit(self, saved: SavedInstances) -> None:
        """What an earlier master knew. What we have seen of the instances is newer."""
        for key, record in saved.records.items():
            if record.machine.is_live:
                self.seen_alive.add(key)
            seen = self.records.get(key, record)
            self.records[key] = replace(record, machine=seen.machine, adopted=True, made_room=False)

    def take_listing(
        self, listing: Iterable[CloudInstance], asked: Collection[CloudInstance], asked_at: float
    ) -> None:
        """`asked` were known when it was asked for. Of no other does an absence say anything."""
        listed = set()
        for machine in listing:
            listed.add(machine.id)
            record = self.records.setdefault(machine.id, InstanceRecord(machine, adopted=True))
            record.listed = True
            if not _goes_back(record.machine.state, machine.state):
                record.machine = replace(machine, ended=machine.ended or record.machine.ended)
            if record.machine.is_live:
                self.seen_alive.add(machine.id)
        for machine in asked:
            is_too_new = asked_at - machine.launched < CONSISTENT_S
            if machine.id in listed or machine.id not in self.records:
                continue
            if is_too_new and not machine.is_ending:
                continue
            record = self.records[machine.id]
            if machine.state == "terminated" and not is_too_new:
                del self.records[machine.id]
            record.machine = replace(record.machine, state="terminated")

    def take_terminated(self, states: Mapping[str, str], now: float) -> None:
        for key, state in states.items():
            if (record := self.records.get(key)) and not record.machine.is_ending:
                record.machine = replace(record.machine, state=state, ended=now)


def _copy(records: dict[str, InstanceRecord]) -> dict[str, InstanceRecord]:
    return {key: copy.copy(record) for key, record in records.items()}


def _goes_back(old: str, new: str) -> bool:
    """As it does when a listing is older than the last."""
    return old in _ORDER and new in _ORDER and _ORDER.index(new) < _ORDER.index(old)
