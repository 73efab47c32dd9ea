"""`shutdown` for a file that lists several regions: it looks in each of them."""

from __future__ import annotations

import functools
from collections.abc import Callable

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError
from clustertool.model.outcomes import ShutdownReport
from clustertool.providers.cloud.account import last_seen
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.clusters import FoundCluster
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.cost import storage_text
from clustertool.providers.cloud.fleet.instances import InstanceTracker
from clustertool.providers.cloud.regions import (
    RegionSearch,
    by_region,
    debris_in,
    kept_in,
    may_hide_it,
    search_regions,
)
from clustertool.providers.cloud.shutdown.locate import NOT_STOPPED, read_local_state
from clustertool.providers.cloud.shutdown.remove import remove_cluster

ShutDownIn = Callable[[str, bool], ShutdownReport]  # a region, and whether its storage is to go


def remove_debris(cloud: Cloud, config: ClusterConfig, debris: FoundCluster) -> dict[str, str]:
    """Returns the leftovers."""
    tracker = InstanceTracker(cloud, debris.identity, None)
    tracker.remember(debris.machines)
    return remove_cluster(cloud, debris.identity, config, None, tracker, True)[0]


class RegionalShutdown:
    def __init__(self, context: CloudContext, delete_storage: bool, shut_down: ShutDownIn) -> None:
        self._account, self._config = context.account, context.config
        self._deletes, self._shut_down = delete_storage, shut_down
        limit_s = self._config.timeouts.silence_s
        self._known = read_local_state(context.state, self._config.provider, limit_s)
        self._reports: list[ShutdownReport] = []
        self._has_visited = False
        self._is_home_down = False  # what other regions hold is from another file or folder

    def run(self) -> ShutdownReport:
        """The region on record comes first, so that no other can hold up the end of the bill."""
        cache, regions = self._known.cache, self._account.options.regions
        recorded = self._search([cache.region] if cache else [])
        for search in recorded:
            self._visit(search, is_launched=self._known.is_launched)
        others = self._search([r for r in regions if not (cache and r == cache.region)])
        for search in sorted(others, key=self._likeliest_first):
            self._visit(search, is_launched=False)
        searches = recorded + others
        if not self._has_visited:
            if not (answered := [search for search in searches if not search.problem]):
                reasons = by_region({search.region: search.problem for search in searches})
                raise ClusterToolError(f"{reasons}\n{NOT_STOPPED}")
            self._reports.append(self._shut_down(answered[0].region, self._deletes))
        self._reports += [self._unsearched(s, searches) for s in searches if s.problem]
        return functools.reduce(_merged, self._reports)

    def _search(self, regions: list[str]) -> list[RegionSearch]:
        return search_regions(map(self._account.cloud_in, regions), self._config)

    def _visit(self, search: RegionSearch, is_launched: bool) -> None:
        region = search.region
        for debris in debris_in(search, self._known.id):
            left = remove_debris(self._account.cloud_in(region), self._config, debris)
            notes = [] if left else [f"Removed what an interrupted launch left in {region}."]
            self._reports.append(ShutdownReport(leftovers=left, notes=notes))
        found = kept_in(search)
        if self._is_home_down and not any(one.live for one in found):
            self._reports.append(ShutdownReport(notes=self._kept_storage(search)))
        elif found or is_launched:
            self._reports.append(self._shut_down(region, self._deletes and not self._is_home_down))
            self._has_visited = True
            self._is_home_down |= is_launched or bool(self._ours_in(search))

    def _kept_storage(self, search: RegionSearch) -> list[str]:
        cloud = self._account.cloud_in(search.region)
        again = " To delete that too, run this again." * self._deletes
        return [
            f"Kept in {search.region}: {storage_text(cloud, *pair)}{again}"
            for one in self._ours_in(search)
            for pair in one.file_systems.items()
        ]

    def _likeliest_first(self, search: RegionSearch) -> tuple[bool, bool]:
        ours = self._ours_in(search)
        is_known = any(one.identity.id == self._known.id for one in ours)
        return not any(one.live for one in ours), not is_known

    def _ours_in(self, search: RegionSearch) -> list[FoundCluster]:
        owner = search.caller.owner if search.caller else None
        return [
            one
            for one in kept_in(search)
            if one.identity.id == self._known.id or one.identity.owner == owner
        ]

    def _unsearched(self, search: RegionSearch, searches: list[RegionSearch]) -> ShutdownReport:
        known = self._known
        if search.found or (
            known.is_launched and known.cache and known.cache.region == search.region
        ):
            return ShutdownReport()  # the shutdown there has said what it could not do
        is_found = any(map(self._ours_in, searches))
        if not is_found and may_hide_it(search, last_seen(known.cache, known.is_launched)):
            text = f"the cluster may be there, but it was not searched: {search.problem}"
            return ShutdownReport(leftovers={search.region: text})
        return ShutdownReport(notes=[f"{search.region} was not searched: {search.problem}"])


def _merged(one: ShutdownReport, other: ShutdownReport) -> ShutdownReport:
    return ShutdownReport(
        was_running=one.was_running or other.was_running,
        cancelled=one.cancelled + other.cancelled,
        saved=list(dict.fromkeys(one.saved + other.saved)),
        storage=one.storage or other.storage,
        warnings=one.warnings + other.warnings,
        leftovers=one.leftovers | other.leftovers,
        notes=one.notes + other.notes,
    )
