"""The clusters of one name that the nodes know, and which of them are this project's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.host_ranges import fold
from clustertool.model.node import Node
from clustertool.model.text import counted, problem
from clustertool.nodes.access import Access, call
from clustertool.nodes.agent import PATIENCE_S
from clustertool.nodes.protocol import ClusterOnNode, FindClusters, TakeOver
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import Origin, OriginRecord
from clustertool.util.fanout import fan_out

T = TypeVar("T")

NO_ID = "00000000"


class SeenCluster(Struct):
    id: str
    record: OriginRecord | None = None  # None on the nodes of an earlier release
    running_on: list[str] = []
    trials: int = 0

    def is_ours(self, origin: Origin, known: Deployment | None) -> bool:
        if self.record and self.record.origin.digest == origin.digest:
            return True
        if known and known.id == self.id:
            if self.record and known.node_named(self.record.master):
                return True  # all of the user's machines share a cluster that runs from its master
            return not (self.record and self.record.takeovers > known.takeovers)
        return False

    def describe(self, name: str) -> str:
        whose = f"launched from {self.record.origin}" if self.record else "of unknown origin"
        work = f"runs {counted(self.trials, 'trial')}" if self.trials else "is up"
        doing = f"{work} on {fold(self.running_on)}" if self.running_on else "is stopped"
        return f"`{name}` (id {self.id}, {whose}) {doing}"


class NodeRecords(Struct, frozen=True):
    """What the nodes say of one cluster."""

    newest: OriginRecord | None = None
    problems: dict[str, str] = {}  # why a node did not say

    @property
    def takeovers(self) -> int:
        return self.newest.takeovers if self.newest else 0


def has_gone_on(record: OriginRecord, known: Deployment, here: OriginRecord) -> bool:
    """Whether a supervisor that this machine knows nothing of has had the nodes since."""
    if record.takeovers < known.takeovers:
        return False
    if record.master:
        return record.takeovers > known.takeovers
    is_our_state = (record.origin.machine, record.state) == (here.origin.machine, here.state)
    digests = {origin.digest for origin in (here.origin, known.origin) if origin}
    return not (is_our_state or record.origin.digest in digests)


def on_each(
    config: ClusterConfig, nodes: Sequence[Access], work: Callable[[Access], T]
) -> tuple[list[tuple[Access, T]], dict[str, str]]:
    """The answers, and the problems by node."""
    outcomes = list(zip(nodes, fan_out(work, nodes, config.ssh.parallel), strict=True))
    answers = [(node, one) for node, one in outcomes if not isinstance(one, NodeError)]
    return answers, {node.name: str(one) for node, one in outcomes if isinstance(one, NodeError)}


def find_clusters(
    config: ClusterConfig, nodes: Sequence[Access]
) -> tuple[list[SeenCluster], dict[str, str]]:
    """Also returns why each node that did not say did not."""

    def survey(node: Access) -> list[ClusterOnNode]:
        return call(node, NO_ID, FindClusters(config.name, config.job_poll_s), 2 * PATIENCE_S)

    answers, problems = on_each(config, nodes, survey)
    found: dict[str, SeenCluster] = {}
    for node, seen in answers:
        if node.origin and not any(one.is_running for one in seen):
            # Its processes name no cluster, as when `run-command` left them in the background.
            label = seen[0].label if seen else NO_ID
            seen.append(ClusterOnNode(label, is_running=True))
        for one in seen:
            cluster_id = one.label.rpartition("-")[2]
            _add(found.setdefault(cluster_id, SeenCluster(cluster_id)), node, one)
    return list(found.values()), problems


def check_answered(config: ClusterConfig, nodes: list[Node], problems: dict[str, str]) -> None:
    """Or the trials that finished on a silent node would be run again."""
    if silent := [problem(n.name, problems[n.name]) for n in nodes if n.name in problems]:
        advice = f"If a node is gone for good, take it out of {config.file}."
        raise ClusterToolError("\n".join([*silent, f"Nothing was changed. {advice}"]))


def take_over(
    config: ClusterConfig, nodes: Sequence[Access], cluster_id: str, record: OriginRecord
) -> dict[str, str]:
    """They refuse every earlier supervisor from then on. Returns the problems, by node."""
    request = TakeOver(record)
    return on_each(config, nodes, lambda node: call(node, cluster_id, request, PATIENCE_S))[1]


def _add(cluster: SeenCluster, node: Access, one: ClusterOnNode) -> None:
    record = OriginRecord(node.origin, takeovers=-1) if node.origin else None
    with contextlib.suppress(msgspec.ValidationError):
        record = msgspec.convert(one.record, OriginRecord)
    if record and not (cluster.record and cluster.record.takeovers >= record.takeovers):
        cluster.record = record
    cluster.running_on += [node.name] * one.is_running
    cluster.trials += one.trials
