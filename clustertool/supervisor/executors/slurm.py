"""Carry out the scheduler's actions as Slurm jobs, through the agent on the login node."""

from __future__ import annotations

from msgspec.structs import replace

from clustertool.model.node import Node
from clustertool.model.slots import Slot
from clustertool.model.sweeps import Attempt
from clustertool.nodes.protocol import AttemptSpec
from clustertool.scheduler import events as e
from clustertool.supervisor.executors.agent import AgentExecutor
from clustertool.supervisor.executors.spec import follower_of


class SlurmExecutor(AgentExecutor):
    def act(self, action: e.Action) -> None:
        session = self.sessions.get(action.node)
        if session and isinstance(action, e.Inspect):  # whatever runs there blocks no job
            slots = [Slot(None)] * (session.node.slots or 0)
            self._post(session, e.NodeInspected(action.node, slots))
        else:
            super().act(action)

    def _spec(self, attempt: Attempt, node: Node, place: int) -> AttemptSpec:
        slurm, plan = self._config.slurm, self._scheduler.sweeps[attempt.sweep].record.plan
        assert slurm
        spec, nodes = super()._spec(attempt, node, place), plan.gang.nodes if plan.gang else 1
        # A plain trial's `gpus` is 1 unless the sweep says otherwise.
        has_own_count = not plan.gang.takes_whole_nodes if plan.gang else plan.gpus != 1
        sbatch = slurm.arguments(plan.gpus if has_own_count else None, nodes, plan.stop_grace_s)
        return replace(spec, sbatch=sbatch, follower=follower_of(spec) if nodes > 1 else None)
