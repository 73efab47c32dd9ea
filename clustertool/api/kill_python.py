"""`kill-python`, in step with the supervisor."""

from __future__ import annotations

from clustertool.errors import ClusterToolError
from clustertool.model.node import Node
from clustertool.model.node_results import NodeResult, StoppedProcess
from clustertool.providers.context import Context
from clustertool.supervisor.protocol import Kill


def kill_python(
    context: Context,
    nodes: list[Node],
    absent: list[str],
    trials_only: bool,
    dry_run: bool,
    grace_s: float,
    spares: bool,
) -> list[NodeResult[list[StoppedProcess]]]:
    """`absent` workers are only held, or the sweeps would go on there."""
    if dry_run:
        return context.node_group().kill_python(nodes, trials_only, True, grace_s, spares)
    names = [node.name for node in nodes] + absent
    troubles: list[NodeResult[list[StoppedProcess]]] = []

    def tell(signalled: bool) -> bool:
        """A broken supervisor is reported, but must not keep anything alive."""
        try:
            context.hosting.refresh()
            with context.store() as store:
                if not (context.is_launched and store.unfinished()):
                    return False
            context.hosting.client.ask(Kill(names, signalled))
        except (ClusterToolError, OSError) as error:
            troubles.append(NodeResult("supervisor", error=f"the nodes are not held: {error}"))
        return not troubles

    held = tell(signalled=False)  # first, or each freed slot would start the next trial
    try:
        results = context.node_group().kill_python(nodes, trials_only, False, grace_s, spares)
    finally:
        held = held and tell(signalled=True)
    if held:
        reached = {result.node for result in results if not result.error}
        context.wait_until_stopped(lambda attempt: not set(attempt.nodes).isdisjoint(reached))
    return results + troubles
