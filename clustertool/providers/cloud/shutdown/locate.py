"""Which cluster `shutdown` is to stop. It needs EC2, and nothing else has to work."""

from __future__ import annotations

import functools

from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, InputError
from clustertool.providers.aws.api import Api, AwsError
from clustertool.providers.aws.resources import tags
from clustertool.providers.aws.resources.tags import FoundCluster
from clustertool.providers.cloud.account import ClusterCache, read_cache
from clustertool.providers.cloud.bounded import attempt
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.origin import origin_of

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
    api: Api
    identity: ClusterIdentity | None  # of the cluster to stop
    found: FoundCluster | None  # None if AWS does not list it
    others: list[FoundCluster]
    owner: str | None  # None if AWS did not say who we are
    problems: list[str]  # with the listings
    account: str | None = None


def recall(state: StateFolder, limit_s: float) -> LocalState:
    deployment, _ = attempt(limit_s, state.read)
    cache, _ = attempt(limit_s, lambda: read_cache(state))
    return LocalState(deployment, cache)


def locate(config: ClusterConfig, known: LocalState) -> ShutdownTarget:
    assert config.cloud
    cache, limit_s = known.cache, config.timeouts.silence_s + config.timeouts.connect_s
    api = Api(_region(config, known), config.cloud.profile)
    if not api.region:
        raise InputError(f"{config.file}: no region is set. Add: aws: {{region: us-west-2}}")
    caller, no_caller = attempt(limit_s, lambda: tags.who_am_i(api))
    if caller and cache and known.is_launched and cache.account != caller.account:
        raise InputError(
            f"`{config.name}` runs in the AWS account {cache.account}, but these "
            f"credentials are for {caller.account}. Set AWS_PROFILE or `aws.profile`."
        )
    listing, problems = tags.Listing(api, config.name), [no_caller] * bool(no_caller)
    try:
        listing.add_instances()
    except AwsError as error:
        if no_caller or not known.is_launched:  # else its instances may be known by their ids
            raise ClusterToolError(f"{error}\n{NOT_STOPPED}") from None
    for add in (listing.add_groups, listing.add_file_systems, listing.add_parameters):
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
        api, identity, ours, others, owner, problems, caller.account if caller else None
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
