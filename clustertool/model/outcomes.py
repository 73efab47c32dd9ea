"""What the operations on a cluster return, on any provider."""

from __future__ import annotations

from pathlib import Path

from msgspec import Struct

from clustertool.model.offer import LaunchOffer


class LaunchPlan(Struct, frozen=True):
    nodes: list[str]
    added: list[str]
    removed: list[str]
    trials_moved: int  # they run on nodes that are removed, and will start again elsewhere
    files: int
    bytes: int
    usd_per_hour: float | None = 0.0  # None is unknown
    notes: list[str] = []  # what is rented, at what price, and until when
    obstacle: str = ""  # why it would be refused
    region: str = ""  # in a cloud: where it would be, or be tried first
    offers: list[LaunchOffer] = []  # for a worker, cheapest first; with no workers, for the master


class ShutdownReport(Struct, frozen=True):
    was_running: bool = False
    cancelled: int = 0
    saved: list[Path] = []
    storage: str | None = None  # where the trials' files are kept
    warnings: list[str] = []
    leftovers: dict[str, str] = {}  # by node: why it may still run or hold something of ours
    notes: list[str] = []  # others' clusters; in a cloud, the bill and the storage that is kept

    @property
    def ok(self) -> bool:
        return not self.leftovers


class Attached(Struct, frozen=True):
    id: str
    owner: str
    region: str
    state: str
    nodes: int
    file_text: str = ""  # its cluster file, if it has a master to ask
    notes: list[str] = []  # what was taken over or rebuilt


class Stale(Struct, frozen=True):
    """The results here are a copy, and may lack the last trials."""

    cause: str
    can_collect: bool  # there is no master, and one could be started to bring the rest
    is_ranking_final: bool = False  # so only curves, logs and files are missing
    unlisted: int = 0  # and so many trials at the foot of a ranking that was too long to leave


class ClusterSummary(Struct, frozen=True, kw_only=True):
    name: str
    id: str
    provider: str
    state: str  # running, orphaned (workers without a master), stopped or storage only
    nodes: int
    known_here: bool
    region: str | None = None
    owner: str | None = None
    usd_per_hour: float | None = 0.0
    spent_usd: float | None = 0.0
    file_systems: list[str] = []


class ClusterList(Struct, frozen=True):
    clusters: list[ClusterSummary]
    regions: list[str]  # those that were searched
    problems: list[str]
