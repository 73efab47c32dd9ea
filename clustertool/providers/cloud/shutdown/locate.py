"""Which cluster `shutdown` is to stop. Only the listing of instances has to work."""

from __future__ import annotations

import functools

from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError
from clustertool.providers.cloud.account import ClusterCache, check_account, connect, read_cache
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.clusters import ClusterListing, FoundCluster
from clustertool.providers.cloud.errors import CloudError
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.origin import origin_of
from clustertool.util.deadline import attempt

NOT_STOPPED = "Nothing was stopped; what runs goes on billing."


class LocalState(Struct, frozen=True):
    """What could be read of the state folder."""

    deployment: Deployment | None = None
    cache: ClusterCache | None = None

    @property
    def id(self) -> str | None:
        if self.cache:
            return self.cache.identity.id
        return self.deployment.id if self.deployment and self.deployment.config.cloud else None

    @property
    def is_launched(self) -> bool:
        if self.deployment:
            return self.deployment.launched and bool(self.id)
        return bool(self.cache and self.cache.master)


class ShutdownTarget(Struct, frozen=True):
    cloud: Cloud
    identity: ClusterIdentity | None  # of the cluster to stop
    found: FoundCluster | None  # None if the cloud does not list it
    others: list[FoundCluster]
    owner: str | None  # None if the cloud did not say who we are
    problems: list[str]  # with the listings
    account: str | None = None


def read_local_state(state: StateFolder, provider: str, limit_s: float) -> LocalState:
    deployment, _ = attempt(limit_s, state.read)
    cache, _ = attempt(limit_s, lambda: read_cache(state, provider))
    return LocalState(deployment, cache)


def locate(
    cloud_type: type[Cloud], config: ClusterConfig, known: LocalState, region: str | None = None
) -> ShutdownTarget:
    cache, limit_s = known.cache, config.timeouts.silence_s + config.timeouts.connect_s
    cloud = connect(cloud_type, config, region or _region(config, known))
    caller, no_caller = attempt(limit_s, cloud.caller)
    if caller and cache and known.is_launched:
        check_account(cache, caller, cloud.terms)
    listing, problems = ClusterListing(cloud.region, config.name), [no_caller] * bool(no_caller)
    add_instances, *add_others = cloud.searches(listing)
    try:
        add_instances()
    except CloudError as error:
        if no_caller or not known.is_launched:  # else its instances may be known by their ids
            raise ClusterToolError(f"{error}\n{NOT_STOPPED}") from None
    for add in add_others:
        problems += filter(None, attempt(limit_s, add)[1:])
    found, owner = listing.clusters(), caller.owner if caller else None
    ours = choose(found, known, owner, origin_of(config).digest)
    if no_caller and not ours:  # these credentials may be for another account
        raise ClusterToolError(f"{no_caller}.\n{NOT_STOPPED}")
    identity = ours.identity if ours else None
    if not ours and known.is_launched:
        identity = (
            cache.identity if cache else ClusterIdentity(config.name, str(known.id), str(owner))
        )
    others = [one for one in found if one is not ours]
    return ShutdownTarget(
        cloud, identity, ours, others, owner, problems, caller.account if caller else None
    )


def choose(
    found: list[FoundCluster], known: LocalState, owner: str | None, origin: str
) -> FoundCluster | None:
    """What is launched from here, or else one of ours that no other machine or folder runs."""
    is_ours = functools.partial(_is_ours, known, owner, origin)
    return max(
        (one for one in found if one.identity.id and is_ours(one)),
        key=lambda one: (bool(one.live), one.identity.id == known.id, one.has_more),
        default=None,
    )


def left_billing(
    others: list[FoundCluster], known: LocalState, owner: str | None
) -> list[FoundCluster]:
    """The namesakes that the user may have meant. With no state here, any may be."""
    return [
        one
        for one in others
        if one.live
        if not known.cache or one.identity.id == known.id or one.identity.owner == owner
    ]


def _is_ours(known: LocalState, owner: str | None, origin: str, one: FoundCluster) -> bool:
    is_known = one.identity.id == known.id
    if known.is_launched:
        return is_known
    if one.origins:
        return origin in one.origins and (is_known or owner in (None, one.identity.owner))
    return is_known or one.identity.owner == owner


def _region(config: ClusterConfig, known: LocalState) -> str | None:
    """A running cluster stays where it is, whatever its file says now."""
    if known.is_launched and known.cache:
        return known.cache.region
    as_launched = known.deployment.config if known.is_launched and known.deployment else config
    return as_launched.cloud.region if as_launched.cloud else None
