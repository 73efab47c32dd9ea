"""What `status` prints."""

from __future__ import annotations

from typing import Any

import msgspec

from clustertool.model.capabilities import Capabilities
from clustertool.report.account import cost_line, on_demand_line
from clustertool.report.news import news_json, news_text
from clustertool.report.nodes import by_problem, node_table, scaling_lines
from clustertool.report.notifications import delivery_problem_text
from clustertool.report.sweeps import status_text
from clustertool.results.export import to_json
from clustertool.results.status import ClusterStatus, SweepStatus


def cluster_text(status: ClusterStatus, can: Capabilities) -> str:
    nodes, cost = status.nodes, status.cost
    state = "not launched" if not status.launched else "launched" if nodes else "stopped"
    parts = [f"`{status.name}` on {status.provider}: {state}"]
    if can.rents_nodes and not status.launched:
        parts[0] += "\nIf it was launched from another machine: fab attach"
    if cost and cost.stopped and not status.stale:
        parts[0] += f"\nIt shut itself down, because {cost.stopped}. To go on: fab launch"
    has_processes = not can.queues_jobs  # jobs are listed with their sweeps
    parts += [node_table(nodes, with_occupants=has_processes)] if nodes else []
    parts += filter(None, ["\n".join(by_problem(status.missing) + scaling_lines(status.scaling))])
    parts += [cost_line(cost)] if can.rents_nodes and status.launched else []
    if cost and not status.news and (instead := on_demand_line(cost)):
        parts[-1] += f"\n{instead}"
    parts = [news_text(status.news), *parts, "\n".join(map(delivery_problem_text, status.notify))]
    return "\n\n".join(filter(None, [*parts, *map(status_text, status.sweeps)]))


def cluster_json(status: ClusterStatus) -> str:
    fields = ("name", "provider", "launched", "nodes", "scaling", "cost", "notify", "stale")
    sweeps = [_sweep_json(sweep) for sweep in status.sweeps]
    more = {"sweeps": sweeps, "news": news_json(status.news)}
    return to_json({field: getattr(status, field) for field in fields} | more)


def _sweep_json(sweep: SweepStatus) -> dict[str, Any]:
    fields = ("name", "counts", "paused", "waiting_for", "stuck", "finishing", "hook_failures")
    return {field: getattr(sweep, field) for field in fields} | {
        "trials": [
            {key: getattr(result, key) for key in ("trial", "state", "quiet_since", "history")}
            for result in sweep.eventful
        ],
        "jobs": [
            {"trial": one.trial, "waiting": one.is_waiting, **msgspec.structs.asdict(one.job)}
            for one in sweep.running
            if one.job
        ],
        "warnings": sweep.warnings,
        "advice": sweep.advice,
    }
