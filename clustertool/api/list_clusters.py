"""`list-clusters`: those that this machine knows, and those that a cloud's tags show."""

from __future__ import annotations

from clustertool.config.cluster_file import ClusterConfig
from clustertool.config.providers import provider_names
from clustertool.errors import DamagedStateError
from clustertool.model.outcomes import ClusterList
from clustertool.providers import provider_class
from clustertool.store.cluster_state import Deployment, StateFolder, known_clusters


def list_clusters(config: ClusterConfig, region: str | None, all_regions: bool) -> ClusterList:
    known: dict[str, dict[StateFolder, Deployment]] = {}
    clusters, regions, problems = [], [], []
    for state in known_clusters():
        try:
            if deployment := state.read():
                known.setdefault(deployment.config.provider, {})[state] = deployment
        except DamagedStateError as error:
            problems.append(error.summary)
    for name in provider_names():
        found = provider_class(name).list_clusters(known.get(name, {}), config, region, all_regions)
        clusters += found.clusters
        regions += found.regions
        problems += found.problems
    clusters.sort(key=lambda one: (one.provider, one.name, one.id))
    return ClusterList(clusters, sorted(regions), sorted(problems))
