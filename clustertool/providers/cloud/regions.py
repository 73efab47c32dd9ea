"""Which of several regions a cluster lives in. Only `search_regions` makes calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, InputError
from clustertool.providers.cloud.base import Caller, Cloud
from clustertool.providers.cloud.clusters import ClusterListing, FoundCluster, choose_ours
from clustertool.providers.cloud.errors import CloudError
from clustertool.util.deadline import within
from clustertool.util.fanout import fan_out

T = TypeVar("T")
R = TypeVar("R")


class RegionSearch(Struct):
    """What one region has under the cluster's name."""

    region: str
    caller: Caller | None = None
    found: list[FoundCluster] = []  # with a `problem`, only what was seen before it
    problem: str = ""
    is_closed: bool = False  # to these credentials: disabled, or denied from the first call


class LastSeen(Struct, frozen=True):
    """What this machine has on record."""

    id: str
    region: str
    has_remains: bool  # instances or storage, as far as it knows


def in_parallel(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """For work that catches its own errors."""
    return cast("list[R]", fan_out(work, items, len(items)))


def search_regions(clouds: Iterable[Cloud], config: ClusterConfig) -> list[RegionSearch]:
    limit_s = config.timeouts.silence_s + config.timeouts.connect_s
    strangers: list[RegionSearch] = []  # that do not know the credentials

    def search(cloud: Cloud) -> RegionSearch:
        listing, result = ClusterListing(cloud.region, config.name), RegionSearch(cloud.region)
        answered = []

        def ask() -> None:
            result.caller = cloud.caller()
            for add in cloud.searches(listing):
                add()
                answered.append(add)

        try:
            within(limit_s, cloud.region, ask)
        except ClusterToolError as error:
            result.problem = str(error)
            if isinstance(error, CloudError) and not answered:
                result.is_closed = error.is_denial or error.is_unknown_caller
                strangers.extend([result] * error.is_unknown_caller)
        result.found = listing.clusters()
        return result

    searches = in_parallel(search, list(clouds))
    for stranger in strangers if not all(one.problem for one in searches) else ():
        stranger.problem = "it is not enabled for this account."
    return searches


def may_hide_it(search: RegionSearch, last: LastSeen | None) -> bool:
    """Whether a cluster that was found nowhere else may be in a region that did not answer.

    A machine with no record cannot tell a first launch from one after its state was lost.
    """
    if not search.problem:
        return False
    if last:
        return search.region == last.region and last.has_remains
    return not search.is_closed


def find_home(
    name: str, searches: Sequence[RegionSearch], last: LastSeen | None, owner: str
) -> FoundCluster | None:
    """Our cluster or its storage. None only if it is safe to make a new one."""
    known_id = last.id if last else None
    by_region = [choose_ours(kept_in(search), known_id, owner) for search in searches]
    ours = [one for one in by_region if one]
    ours = [one for one in ours if one.identity.id == known_id] or ours
    ours = [one for one in ours if one.live] or ours
    ours = [one for one in ours if last and one.region == last.region] or ours
    if len(ours) > 1:
        raise InputError(
            f"`{name}` is in {' and in '.join(one.region for one in ours)}. "
            "Leave only the one that you mean in the list of regions."
        )
    for search in searches:
        # Storage that an earlier file left elsewhere must not stand in for what is on record.
        is_on_record = bool(last and not any(one.live for one in ours))
        is_home = any(one.region == search.region for one in ours)
        if (may_hide_it(search, last) and (is_on_record or not ours)) or (
            is_home and search.problem
        ):
            way_out = "" if last or is_home else ", or take that region out of the list"
            raise ClusterToolError(
                f"`{name}` or its storage may be in {search.region}, which could not be searched: "
                f"{search.problem}\nTry again{way_out}."
            )
    return ours[0] if ours else None


def kept_in(search: RegionSearch) -> list[FoundCluster]:
    """All but debris. Where a search broke off, the storage may not have been seen."""
    return [one for one in search.found if search.problem or not one.is_debris]


def debris_in(search: RegionSearch, known_id: str | None) -> list[FoundCluster]:
    """What a launch of ours has left, when it was stopped before it had cleared a region."""
    return [
        one
        for one in search.found
        if search.caller and not search.problem and one.is_debris and one.identity.id
        if one.identity.id == known_id or one.identity.owner == search.caller.owner
    ]


def caller_in(searches: Sequence[RegionSearch]) -> Caller:
    """It raises if no region could be searched."""
    for search in searches:
        if search.caller and not search.problem:
            return search.caller
    raise ClusterToolError(by_region({search.region: search.problem for search in searches}))


def by_region(reasons: dict[str, str]) -> str:
    """One that all share, such as a mistake in the file, is said once."""
    if len(reasons) > 1 and len(set(reasons.values())) == 1:
        return next(iter(reasons.values()))
    return "\n".join(f"{region}: {reason}" for region, reason in reasons.items())
