"""Sort a region's resources into clusters by their tags, and tell ours from a colleague's."""

from __future__ import annotations

from msgspec import Struct

from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.providers.cloud.tags import ORIGIN, identity_in

# On a file system that a first launch made, and gave up with its region. Empty if it is in use.
ABANDONED = "clustertool:abandoned"


class FoundCluster(Struct):
    identity: ClusterIdentity
    region: str
    machines: list[CloudInstance] = []
    file_systems: dict[str, int] = {}  # their bytes, by id
    has_more: bool = False  # free things, such as keys and groups
    origins: set[str] = set()  # of its live instances. The first release gave them none.
    abandoned: set[str] = set()  # some of `file_systems`

    @property
    def live(self) -> list[CloudInstance]:
        return [machine for machine in self.machines if not machine.is_ending]

    @property
    def is_debris(self) -> bool:
        """Nothing of it runs, and nothing holds anyone's files."""
        return not self.live and self.file_systems.keys() <= self.abandoned

    @property
    def state(self) -> str:
        if self.live:
            return "running" if any(not machine.rank for machine in self.live) else "orphaned"
        return "stopped" if self.has_more else "storage only"


class ClusterListing:
    """The clusters in a region, or those of one name."""

    def __init__(self, region: str, name: str | None) -> None:
        self.name, self._region = name, region
        self._found: dict[tuple[str, str], FoundCluster] = {}

    def add_instance(self, tags: dict[str, str], machine: CloudInstance) -> None:
        entry = self._entry(tags)
        entry.machines.append(machine)
        if ORIGIN in tags and not machine.is_ending:
            entry.origins.add(tags[ORIGIN])

    def add_file_system(self, tags: dict[str, str], file_system: str, size: int) -> None:
        self._entry(tags).file_systems[file_system] = size
        if tags.get(ABANDONED):
            self._entry(tags).abandoned.add(file_system)

    def add_free_resource(self, tags: dict[str, str]) -> None:
        self._entry(tags).has_more = True

    def clusters(self) -> list[FoundCluster]:
        return [
            one
            for one in list(self._found.values())  # a search that was given up on may still add
            if one.identity.name and self.name in (None, one.identity.name)
            if one.live or one.file_systems or one.has_more
        ]

    def _entry(self, tags: dict[str, str]) -> FoundCluster:
        identity = identity_in(tags)
        key = identity.name, identity.id
        return self._found.setdefault(key, FoundCluster(identity, self._region))


def choose_ours(found: list[FoundCluster], known_id: str | None, owner: str) -> FoundCluster | None:
    """The one that this machine launched or attached to, else one of the same owner."""
    known = [one for one in found if one.identity.id == known_id]
    owned = [one for one in found if one.identity.owner == owner and one.identity.id]
    return max(known or owned, key=lambda one: (bool(one.live), one.has_more), default=None)
