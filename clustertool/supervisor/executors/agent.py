"""Carry out the scheduler's actions through the nodes' agents."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Collection

from msgspec.structs import replace

from clustertool.model.node import Node
from clustertool.model.sweeps import Attempt, StopReason
from clustertool.nodes.group import NodeGroup
from clustertool.nodes.protocol import (
    AttemptSpec,
    Caller,
    DiscardAttempt,
    ForgetAttempt,
    InspectNode,
    InspectSlots,
    LostAttempt,
    Serve,
    StartAttempt,
    StopAttempt,
)
from clustertool.nodes.provision import Provisioner
from clustertool.nodes.ship.data_versions import Source
from clustertool.results.export import tables_of
from clustertool.scheduler import events as e
from clustertool.scheduler.state import SchedulerState
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.records import Store, data_in_use
from clustertool.supervisor.executors.spec import spec_of
from clustertool.supervisor.node_session import NodeSession, Observation, longest_retry_s


class AgentExecutor:
    """Serves one deployment. A new one takes over the running attempts from the old."""

    def __init__(
        self,
        deployment: Deployment,
        pool: Pool,
        state: StateFolder,
        open_bucket: Callable[[str], Source],
        secrets: dict[str, str],
        callers: Collection[Caller],
        store: Store,
        scheduler: SchedulerState,
        post: Callable[[NodeSession, Observation], None],
        generation: int,
        kept: dict[str, NodeSession],
    ) -> None:
        self._generation = generation
        self._callers = callers
        self._store = store
        self._scheduler = scheduler
        self._config = deployment.config
        is_tagged = self._config.capabilities.tags_resources  # colleagues then share the cluster
        self._origin = None if is_tagged else deployment.record_for_nodes(state)
        self._copies = deployment.code_copies
        self._provisioner = Provisioner(
            deployment, state, secrets, open_bucket, lambda: data_in_use(state)
        )
        self.staged, self.outcomes = self._provisioner.staged, self._provisioner.outcomes
        self._group = NodeGroup(pool, deployment)
        self._pool = pool
        self._post = post
        occupied = {node for attempt in scheduler.attempts.values() for node in attempt.nodes}
        leaving = [node for node in deployment.former if node.name in occupied]
        self.sessions = {node.name: self._open_session(node, is_leaving=True) for node in leaving}
        self.sessions |= {
            n.name: kept.get(n.name) or self._open_session(n) for n in deployment.nodes
        }
        for session in kept.values():
            session.set_up(self._provisioner)

    def follow(self, deployment: Deployment) -> None:
        """Nodes have come and gone. The others are not disturbed."""
        self._provisioner.nodes = deployment.nodes
        present = set(deployment.nodes + deployment.former)
        for session in [one for one in self.sessions.values() if one.node not in present]:
            self.sessions.pop(session.node.name).stop()
            self._pool.drop(session.node.target)
        for node in deployment.nodes:
            if node.name not in self.sessions:
                self.sessions[node.name] = self._open_session(node)

    def act(self, action: e.Action) -> None:
        session = self.sessions.get(action.node)
        if session is None:
            return
        match action:
            case e.Start(attempt, place):
                spec = self._spec(attempt, session.node, place)
                session.send(StartAttempt(spec, self._store.points_read(attempt.key)))
            case e.Stop(attempt):
                reason = attempt.stopping or StopReason.MOVED
                offset = self._store.points_read(attempt.key)
                session.send(StopAttempt(attempt.key, reason, offset))
            case e.Forget(attempt):
                session.send(ForgetAttempt(attempt.key))
            case e.Discard(_, key):
                session.send(DiscardAttempt(key))
            case e.RunHooks():
                self._finish(session, action)
            case e.Inspect():
                session.send(InspectSlots(InspectNode(self._config.idle, list(self._callers))))
            case e.Prepare(_, sweep):
                session.prepare(replace(self._scheduler.sweeps[sweep].record))

    def stop(self, but: Collection[Node] = ()) -> dict[str, NodeSession]:
        """Returns the sessions that go on."""
        spared = set(but)
        for session in self.sessions.values():
            if session.node not in spared:
                session.stop()
        return {name: session for name, session in self.sessions.items() if session.node in spared}

    def _spec(self, attempt: Attempt, node: Node, place: int) -> AttemptSpec:
        sweep, provisioner = self._scheduler.sweeps[attempt.sweep], self._provisioner
        trial, setting = (
            sweep.trials[attempt.trial],
            self._store.setting(attempt.sweep, attempt.trial),
        )
        env, patience_s = provisioner.environment(node), self._scheduler.node_lost_s
        devices = self.sessions[node.name].devices
        is_closed = self._config.has_closed_ports
        spec = spec_of(
            attempt, trial, sweep.record, setting, node, env, place, patience_s, devices, is_closed
        )
        return replace(
            spec,
            template=provisioner.template(node, sweep.record, attempt.code),
            mount=provisioner.mount_of(node),
            work=provisioner.work_path(attempt.code),
            copies=self._copies,
            is_shared=sweep.record.shared,
            activate=self._config.activate,
            unheard=[] if place else self._lost_attempts(attempt),
        )

    def _lost_attempts(self, attempt: Attempt) -> list[LostAttempt]:
        """The lost attempts since the last that had begun and ended in our sight."""
        earlier = self._store.attempts(attempt.sweep, attempt.trial) if attempt.number > 1 else []
        lost = itertools.takewhile(
            lambda other: not (other.pulse and other.end and not other.end.lost),
            (other for other in reversed(earlier) if other.number < attempt.number),
        )
        read = self._store.points_read
        return [LostAttempt(a.key, a.folder, a.number, read(a.key), a.abandoned) for a in lost]

    def _finish(self, session: NodeSession, action: e.RunHooks) -> None:
        sweep = copy.deepcopy(self._scheduler.sweeps[action.sweep].record)
        results = self._store.ranking(sweep.name)
        best = results.best
        best_dir = self._store.attempts(sweep.name, best.trial)[-1].folder if best else ""
        session.finish(sweep, action.round, tables_of(results), best_dir)

    def _open_session(self, node: Node, is_leaving: bool = False) -> NodeSession:
        config = self._config
        settings = {
            name: value for name, value in config.env.items() if name.startswith("AWS_EC2_")
        }
        serve = Serve(
            generation=self._generation,
            storage=config.shared or "",
            hung_s=config.timeouts.silence_s,
            metadata=settings if node.watches_notices else None,
            origin=self._origin,
            slurm_poll_s=config.job_poll_s,
        )
        provisioner = None if is_leaving else self._provisioner
        retry_s = longest_retry_s(config.timeouts.node_lost_s)
        return NodeSession(node, self._group, provisioner, self._post, serve, retry_s)
