"""The real supervisor, turned by hand, with a store in memory and connections that are modelled."""

import contextlib
import copy
import queue
import sqlite3
import threading
from concurrent.futures import Future
from pathlib import Path

import msgspec

from clustertool.model.sweeps import Attempt
from clustertool.nodes.protocol import InspectSlots, ServerEvent
from clustertool.scheduler import events as e
from clustertool.ssh.logins import Keyring
from clustertool.store.records import Store
from clustertool.supervisor import loop, node_session, restore, search_worker
from clustertool.supervisor import protocol as r
from clustertool.supervisor.executors import agent as executors_agent


class Killed(BaseException):
    """kill -9"""


class Disk(Store):
    """A supervisor's state folder and its store."""

    def __init__(self, world, deployment):
        super().__init__(Path(":memory:"))
        self._world, self._deployment = world, deployment
        self.path = self.store = self.snapshots = self.data = world.folder
        self.commits = self.copied_at = 0
        self.full_until = 0.0

    def copy(self):
        twin = copy.copy(self)
        twin._db, twin.full_until = sqlite3.connect(":memory:"), 0.0
        twin.copied_at = self.commits
        self._db.backup(twin._db)
        return twin

    def commit(self):
        if self._db.in_transaction:
            self._world.may_kill("before a commit")
            self._need_room()
            super().commit()
            self.commits += 1
            self._world.may_kill("after a commit")

    def read(self):
        return self._deployment

    def write(self, deployment):
        self._world.may_kill("between two actions")
        self._need_room()
        self._deployment = deployment

    def _need_room(self):
        if self.full_until > self._world.now:
            raise sqlite3.OperationalError("database or disk is full")


class Supervisor(loop.Supervisor):
    @property
    def scheduler(self):
        return self._scheduler

    @property
    def is_troubled(self):
        return bool(self._trouble)

    @property
    def sessions(self):
        everyone = self._executor.sessions.values() if self._executor else ()
        return [session for session in everyone if not session.stopped.is_set()]

    def ask(self, request):
        reply = Future()
        self._inbox.put((r.Envelope(r.PROTOCOL, request), reply))
        self.take_a_turn()
        return reply.result(timeout=0)

    def take_a_turn(self):
        self._has_turned = False
        with contextlib.suppress(queue.Empty):
            self.run(should_end=lambda: False)

    def has_mail(self):
        return not self._inbox.empty()

    def _next_batch(self):
        if self._has_turned:
            raise queue.Empty
        self._has_turned = True
        return [self._inbox.get() for _ in range(self._inbox.qsize())]


class NodeSession(node_session.NodeSession):
    """Messages keep their order, and those under way are lost with the connection."""

    def __init__(self, world, node, group, provisioner, post, *rest):
        self.node, self.step, self.stopped = node, None, threading.Event()
        self._world, self._provisioner, self._post = world, provisioner, post
        self._group = group
        self.machine = world.machines[node.instance.id if node.instance else node.name]
        self._agent = None
        self.devices = ()
        self._requests, self._jobs = [], []
        self._retry_at = 0.0

    def send(self, request):
        if not isinstance(request, InspectSlots):
            self._world.may_kill("between two actions")
        self._requests.append(request)

    def prepare(self, sweep):
        self._job(lambda: e.SweepPrepared(self.node.name, sweep.name, sweep.code))

    def finish(self, sweep, round, tables, best_dir):
        def run():
            self._world.checks.hooks_run(round)
            return e.HooksRan(sweep.name, round, {})

        self._job(run)

    def retry_now(self):
        self._retry_at = 0.0

    def stop(self):
        self.stopped.set()

    def flush(self):
        """What a dying supervisor had sent may still arrive."""
        if self._agent and self._agent is self.machine.agent and self.machine.is_reachable:
            for request in self._requests[: self._world.chance.randint(0, len(self._requests))]:
                self._agent.obey(request)

    def carry(self, is_new_step):
        machine, world = self.machine, self._world
        if not self._agent:
            if world.now >= self._retry_at:
                self._connect()
        elif not machine.is_reachable:
            if world.now - machine.heard_at >= world.config.timeouts.silence_s:
                self.hang_up()
        elif machine.agent is not self._agent:
            self.hang_up()
        else:
            machine.heard_at = world.now
            if world.chance.random() >= world.lag:
                self._converse(self._agent, is_new_step)

    def hang_up(self):
        self._agent = None
        self._retry_at = self._world.now + self._world.chance.choice([0, 1, 1])
        self._post(self, e.NodeDisconnected(self.node.name, "unreachable"))

    def _connect(self):
        machine = self.machine
        if not machine.is_reachable:
            self.hang_up()
            self._retry_at = self._world.now + 1
            return
        self._agent, machine.heard_at = machine.serve(), self._world.now
        self._requests, self._jobs = [], []
        tickets = {key: files.get("ticket") for key, files in machine.records.items()}
        connected = e.NodeConnected(
            self.node.name,
            has_gpus=bool(machine.gpus),
            is_master=self.node.role == "master",
            is_own_machine=machine is self._world.host,
            notice=machine.notice,
            tickets=msgspec.convert(tickets, dict[str, Attempt | None]),
        )
        self._post(self, connected)
        self._job(lambda: self._provisioner.staged.set() or e.NodeSetUp(self.node.name))

    def _converse(self, agent, is_new_step):
        while self._requests:
            request = self._requests.pop(0)
            if not isinstance(request, InspectSlots) and self._world.loses("lost request"):
                return self.hang_up()
            agent.obey(request)
        if is_new_step:
            agent.poll()
        while agent.unsent:
            message = agent.unsent.pop(0)
            if message["event"] in ("ended", "pulse") and self._world.loses("lost reply"):
                return self.hang_up()
            self._post(self, self._observation(msgspec.convert(message, ServerEvent)))
        while self._jobs and not self.machine.is_hung:
            event = self._jobs.pop(0)()
            if self._world.loses("lost reply"):
                return self.hang_up()
            self._post(self, event)
        return None

    def _job(self, work):
        if self._provisioner:
            self._jobs.append(work)


class Pool:
    def __init__(self, *arguments):
        self.keyring = Keyring()

    def reread_settings(self):
        pass

    def drop(self, target):
        pass


def stand_ins(world):
    return {
        restore: {"time": world},
        loop: {"time": world, "Store": lambda path: world.disk, "Pool": Pool},
        search_worker: {
            "time": world,
            "opened": lambda path: contextlib.nullcontext(world.disk),
            "in_thread": lambda work: world.later(world.chance.choice([0, 0, 8]), work),
        },
        executors_agent: {"NodeSession": lambda *arguments: NodeSession(world, *arguments)},
    }
