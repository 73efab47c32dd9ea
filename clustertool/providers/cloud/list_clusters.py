"""The clusters that a cloud's tags show, for `list-clusters`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, DamagedStateError
from clustertool.model.outcomes import ClusterList, ClusterSummary
from clustertool.providers.cloud.account import read_cache
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.cost import cost_of
from clustertool.providers.cloud.errors import CloudError
from clustertool.store.cluster_state import Deployment, StateFolder


def list_clusters(
    cloud_type: type[Cloud],
    known: Mapping[StateFolder, Deployment],
    config: ClusterConfig,
    region: str | None,
    all_regions: bool,
) -> ClusterList:
    """By default, it is searched in its default region and wherever a known cluster has been."""
    known_ids, problems = set(), []
    profile = config.cloud.profile if config.cloud else None
    in_file = config.cloud.named_regions if config.cloud else ()
    places = {(name, profile) for name in (*in_file, None)}
    # `launch` passes over one of these that the account has not enabled.
    optional = set(config.cloud.regions if config.cloud and not region else ())
    for state, deployment in known.items():
        try:
            cache = read_cache(state, cloud_type.name)
        except DamagedStateError as error:
            problems.append(error.summary)
            continue
        if cache and deployment.config.cloud:
            places.add((cache.region, deployment.config.cloud.profile))
            known_ids.add(cache.identity.id)
            optional.discard(cache.region)
    if all_regions:
        named = [region] if region else sorted({r for r, _ in places if r})
        places = {(name, profile) for name in _enabled_regions(cloud_type, named, profile)}
    elif region:
        places = {(region, profile)}
    clouds = {(cloud.region, p): cloud for r, p in places if (cloud := cloud_type(r, p)).region}
    disabled: dict[str, str] = {}

    def search(cloud: Cloud) -> list[ClusterSummary]:
        try:
            return _search(cloud, known_ids)
        except ClusterToolError as error:
            text = f"{cloud.region} was not searched: {error}"
            if (
                cloud.region in optional
                and isinstance(error, CloudError)
                and error.is_unknown_caller
            ):
                disabled[cloud.region] = text
            else:
                problems.append(text)
            return []

    with ThreadPoolExecutor(8) as threads:
        found = {
            (c.name, c.id, c.region): c
            for some in threads.map(search, clouds.values())
            for c in some
        }
    searched = {region for region, _ in clouds}
    if searched == disabled.keys():  # so it is the credentials that are unknown
        problems += disabled.values()
    else:
        searched -= disabled.keys()
    return ClusterList(list(found.values()), sorted(searched), problems)


def _enabled_regions(cloud_type: type[Cloud], named: list[str], profile: str | None) -> list[str]:
    """From the first of `named` that answers, since some may be disabled."""
    for region in named[:-1]:
        with contextlib.suppress(CloudError):
            return cloud_type(region, profile).regions()
    return cloud_type(named[-1] if named else cloud_type.directory_region, profile).regions()


def _search(cloud: Cloud, known_ids: set[str]) -> list[ClusterSummary]:
    return [
        ClusterSummary(
            name=found.identity.name,
            id=found.identity.id,
            provider=cloud.name,
            state=found.state,
            nodes=len(found.live),
            known_here=found.identity.id in known_ids,
            region=cloud.region,
            owner=found.identity.owner,
            usd_per_hour=cost.usd_per_hour,
            spent_usd=cost.spent_usd,
            file_systems=list(found.file_systems),
        )
        for found in cloud.find_clusters()
        for cost in [cost_of(cloud, found)]
    ]
