"""Whether a trial on several nodes could ever start on these. No I/O."""

from __future__ import annotations

from clustertool.model.host_ranges import fold
from clustertool.model.node import NodeStatus
from clustertool.model.plan import SweepPlan
from clustertool.model.text import counted


def misfit(plan: SweepPlan, slots: dict[str, int | None], seen: list[NodeStatus]) -> str:
    """Why not. `slots` is each node's setting; one that was not `seen` may turn out to be fit."""
    assert plan.gang
    known = {node.name: node for node in seen if not node.error}
    gpus = {name: min(len(node.gpus), node.slots) for name, node in known.items()}
    is_served, any_gpus = plan.gang.is_served, any(gpus.values())

    def lack(name: str) -> str:
        if slots[name] == 0:
            return "no slots"
        if name not in known or is_served:
            return ""
        if plan.gpus > 1 and gpus[name] < plan.gpus:
            return f"fewer than {plan.gpus} GPUs (`gpus`)"
        is_odd = not known[name].slots or (plan.gpus and any_gpus and not gpus[name])
        return "no GPU, while other nodes have some" * bool(is_odd)

    lacking: dict[str, list[str]] = {}
    for name in slots:
        lacking.setdefault(lack(name), []).append(name)
    fit = lacking.pop("", [])
    if len(fit) < plan.gang.nodes:
        reasons = "".join(f" {fold(names)}: {why}." for why, names in lacking.items())
        have = f"only {len(fit):,} could serve ({fold(fit)})" if fit else "none could serve"
        return f"A trial needs {counted(plan.gang.nodes, 'node')}, and {have}.{reasons}"
    if plan.gpus > 1 and all(gpus.get(name, plan.gpus) < plan.gpus for name in fit):
        return f"A trial needs {plan.gpus} GPUs on its first node (`gpus`), and no node has them."
    return ""
