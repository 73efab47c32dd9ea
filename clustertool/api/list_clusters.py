"""`list-clusters`: those that this machine knows, and those that AWS's tags show."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, DamagedStateError
from clustertool.model.outcomes import ClusterList, ClusterSummary
from clustertool.providers.aws.cloud import Aws
from clustertool.providers.cloud.account import read_cache
from clustertool.providers.cloud.cost import cost_of
from clustertool.store.cluster_state import known_clusters


def list_clusters(
    config: ClusterConfig | None = None, region: str | None = None, all_regions: bool = False
) -> ClusterList:
    """By default, AWS is searched in its default region and wherever a known cluster has been."""
    clusters, known_ids, problems = [], set(), []
    profile = config.cloud.profile if config and config.cloud else None
    places = {(config.cloud.region if config and config.cloud else None, profile), (None, profile)}
    for state in known_clusters():
        try:
            deployment, notes = state.read(), read_cache(state, Aws.name)
        except DamagedStateError as error:
            problems.append(error.summary)
            continue
        if deployment and deployment.config.cloud:
            places |= {(notes.region, deployment.config.cloud.profile)} if notes else set()
            known_ids |= {notes.identity.id} if notes else set()
        elif deployment:
            clusters.append(
                ClusterSummary(
                    name=deployment.config.name,
                    id=deployment.id,
                    provider=deployment.config.provider,
                    state="running" if deployment.launched else "stopped",
                    nodes=len(deployment.nodes) * deployment.launched,
                    known_here=True,
                )
            )
    if all_regions:
        first = Aws(region or next((r for r, _ in places if r), "us-east-1"), profile)
        places = {
            (r["RegionName"], profile) for r in first.api.call("ec2:DescribeRegions")["Regions"]
        }
    elif region:
        places = {(region, profile)}
    clouds = {(cloud.region, p): cloud for r, p in places if (cloud := Aws(r, p)).region}

    def search(cloud: Aws) -> list[ClusterSummary]:
        try:
            return _search(cloud, known_ids)
        except ClusterToolError as error:
            problems.append(f"{cloud.region} was not searched: {error}")
            return []

    with ThreadPoolExecutor(8) as threads:
        found = {
            (c.name, c.id, c.region): c
            for some in threads.map(search, clouds.values())
            for c in some
        }
    clusters = sorted([*clusters, *found.values()], key=lambda c: (c.provider, c.name, c.id))
    return ClusterList(clusters, sorted({region for region, _ in clouds}), sorted(problems))


def _search(cloud: Aws, known_ids: set[str]) -> list[ClusterSummary]:
    return [
        ClusterSummary(
            name=found.identity.name,
            id=found.identity.id,
            provider="aws",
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
