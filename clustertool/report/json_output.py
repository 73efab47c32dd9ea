"""What `status --json` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec

from clustertool.results.export import to_json

if TYPE_CHECKING:
    from clustertool.api.cluster import Cluster
    from clustertool.model.cost import Cost
    from clustertool.model.node import NodeStatus
    from clustertool.results.status import SweepStatus


def status_json(
    cluster: Cluster, nodes: list[NodeStatus], sweeps: list[SweepStatus], cost: Cost | None
) -> str:
    fields = ("name", "counts", "paused", "waiting_for", "stuck", "finishing", "hook_failures")

    def summary(sweep: SweepStatus) -> dict[str, Any]:
        trials = [
            {key: getattr(result, key) for key in ("trial", "state", "quiet_since", "history")}
            for result in sweep.eventful
        ]
        return {field: getattr(sweep, field) for field in fields} | {
            "trials": trials,
            "jobs": [
                {"trial": one.trial, "waiting": one.is_waiting, **msgspec.structs.asdict(one.job)}
                for one in sweep.running
                if one.job
            ],
            "warnings": sweep.warnings,
            "advice": sweep.advice,
        }

    return to_json(
        {
            "name": cluster.name,
            "provider": cluster.provider,
            "launched": cluster.is_launched,
            "nodes": nodes,
            "cost": cost,
            "sweeps": [summary(sweep) for sweep in sweeps],
        }
    )
