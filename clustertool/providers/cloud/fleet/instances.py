"""List and terminate the cluster's instances, and keep the inventory on disk."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.providers.cloud.fleet.inventory import Inventory, SavedInstances
from clustertool.providers.cloud.fleet.launcher import InstanceLauncher
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.store.cluster_state import read_stored
from clustertool.util.files import write_atomically

TERMINATE_IDS = 1000
_FILE = "instances.json"


def read_instances(folder: Path) -> SavedInstances | None:
    return read_stored(folder / _FILE, SavedInstances)


def write_instances(folder: Path, saved: SavedInstances) -> None:
    write_atomically(folder / _FILE, msgspec.json.encode(saved))


def list_instances(
    cloud: Cloud, identity: ClusterIdentity, known: Collection[CloudInstance]
) -> list[CloudInstance]:
    listed = {machine.id: machine for machine in cloud.list_instances(identity)}
    missing = {m.id: m for m in known if m.id not in listed and m.state != "terminated"}
    for seen in cloud.look_up(list(missing)):  # one that has ended may lose its tags
        facts = ("state", "private", "public", "reason", "ended")
        listed[seen.id] = replace(missing[seen.id], **{fact: getattr(seen, fact) for fact in facts})
    return list(listed.values())


def terminate(cloud: Cloud, ids: list[str]) -> Iterator[tuple[str, str]]:
    """Each with its new state. One that the cloud does not know yet is left for the next call."""
    for start in range(0, len(ids), TERMINATE_IDS):
        batch = ids[start : start + TERMINATE_IDS]
        try:
            yield from cloud.terminate(batch).items()
        except CloudError as error:
            if len(batch) > 1 and not error.may_pass:  # one bad id spares all the others
                try:
                    yield from terminate(cloud, batch[: len(batch) // 2])
                finally:
                    yield from terminate(cloud, batch[len(batch) // 2 :])
            elif error.failure is not Failure.NOT_KNOWN_YET:
                raise


class InstanceTracker(Inventory):
    """An inventory that makes its own calls, for a command that runs no reconciler."""

    def __init__(self, cloud: Cloud, identity: ClusterIdentity, folder: Path | None) -> None:
        """Without a folder it needs no disk, and is good only for ending instances."""
        if folder:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        super().__init__(read_instances(folder) if folder else None)
        self._cloud, self._identity, self.folder = cloud, identity, folder

    def keep(self, machines: Iterable[CloudInstance]) -> None:
        self.remember(machines)
        if self.folder:
            write_instances(self.folder, self.to_save())

    def settle(self) -> None:
        """Learn the fate of a request for instances that was never answered."""
        if self.folder:
            launcher = InstanceLauncher(self._cloud, self.folder)
            if started := launcher.repeat_last_request():
                self.keep(started)
                launcher.forget_last_request()

    def refresh(self) -> None:
        known, now = self.machines(), time.time()
        self.take_listing(list_instances(self._cloud, self._identity, known), known, now)

    def terminate(self, ids: list[str]) -> None:
        for key, state in terminate(self._cloud, ids):
            self.take_terminated({key: state}, time.time())
