"""One seed's world: faults for a while, then none, and the sweep must finish."""

import collections
import contextlib
import dataclasses
import functools
import heapq
import itertools
import logging
import os
import random
import tempfile
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from agent.node import history as records_on_storage
from agent.scope import Scope
from clustertool.config.cluster_file import ClusterConfig, Timeouts
from clustertool.config.sweep_file import read_sweep
from clustertool.model.node import Node
from clustertool.model.plan import Metric
from clustertool.model.search_method import Choice, EarlyStopping, SearchMethod
from clustertool.model.space import Value, trial_id
from clustertool.model.ssh_target import Target
from clustertool.model.sweeps import Code, SweepStage
from clustertool.nodes.protocol import AttemptFound
from clustertool.scheduler.wait_reasons import wait_status
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor import protocol as r
from clustertool.supervisor import restore
from tests.simulation import control, faults, machines
from tests.simulation.checks import SWEEP, Checks, require
from tests.simulation.cloud_cluster import CloudCluster
from tests.simulation.scaling import ScalingUser
from tests.support.agent_requests import on_the_wire

SEARCH_SEEDS = range(300, 1 << 62, 3)
SCALING_SEEDS = range(2001, 1 << 62, 2)
STEP_S = 4.0
PATIENCE_S = 2400.0
TIMEOUTS = Timeouts(silence_s=8, node_lost_s=20)
CODE = Code("snapshot", "version")
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class SeedError(Exception):
    pass


def simulate(seed, is_traced=False):
    """Returns a count of what happened."""
    with (
        tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        world = World(seed, Path(folder), is_traced)
        patch.setenv("HOME", folder)
        patch.setattr(logging.root.manager, "disable", logging.WARNING)
        for part in (machines, control):
            for module, names in part.stand_ins(world).items():
                for name, stand_in in names.items():
                    patch.setattr(module, name, stand_in)
        try:
            world.run()
        except Exception as error:
            raise SeedError(
                f"Seed {seed}, at {world.age:.0f}s: {type(error).__name__}: {error}\n"
                f"Replay it: make simulate ARGS='--trace {seed}'"
            ) from error
    return world.tally


@dataclasses.dataclass
class Job:
    """What one trial's program does."""

    seed: int
    steps: int
    overwrites: bool
    mishap: str = ""
    is_always: bool = False
    has_struck: bool = False
    ticks_a_step: int = 1

    @property
    def setting(self):
        return {"n": Value(str(self.seed), self.seed)}

    def loss_at(self, step):
        return self.seed + 1 / step

    def mishap_at(self, step):
        if step != 5 or (self.has_struck and not self.is_always):
            return ""
        self.has_struck = True
        return self.mishap


class World:
    """It is also the `time` module of the code that runs in it."""

    def __init__(self, seed, folder, is_traced):
        self.chance = chance = random.Random(seed)
        self.folder, self._is_traced = folder, is_traced
        self.now = self._began = 1e6
        self.tally = collections.Counter()
        self.checks = Checks(self)
        self.machines = {}
        self.armed = set()  # faults that wait for their moment
        if chance.random() < 0.3:
            self.armed.add("lost reply from EC2")
        self.lag = chance.choice([0, 0.1, 0.3])
        self.has_had_faults = False
        self.supervisor = None
        self.host = None  # of the supervisor, unless that is a laptop
        self.asleep_until = self._restart_at = 0.0
        self._timers, self._order = [], itertools.count()
        self._journal_at = 0

        self.scaling = ScalingUser(self, seed) if seed in SCALING_SEEDS else None
        self.rented = CloudCluster(self) if chance.random() < 0.5 or self.scaling else None
        shared = str(folder / "shared") if self.rented or chance.random() < 0.7 else None
        self.config = ClusterConfig("sim", "ssh", ".", shared=shared, timeouts=TIMEOUTS)
        if self.scaling:
            self.config = replace(self.config, scaling=self.scaling.rules)
        nodes = [] if self.rented else self._own_hosts()
        self.disk = control.Disk(self, Deployment(id="1", config=self.config, nodes=nodes))
        # Few kinds at a time, or the mild ones would crowd out the rare meetings of harsh ones.
        kinds = faults.ON_AWS if self.rented else faults.ON_OWN_HOSTS
        self.faults = chance.sample(kinds, chance.randint(3, len(kinds)))
        # Many short trials keep a queue. A few long ones outlast faults, and can move at once.
        counts, longest = chance.choice([((4, 8), 12), ((2, 3), 36)])
        self.jobs = {
            f"t{n}": Job(n, chance.randint(5, longest), overwrites=chance.random() < 0.15)
            for n in range(chance.randint(*counts))
        }
        for job in chance.sample(list(self.jobs.values()), chance.randint(0, 2)):
            job.mishap = chance.choice(["stalls", "crashes"])
            job.is_always = job.mishap == "crashes" and chance.random() < 0.5
        self.plan = _plan(*map(chance.choice, ([0, 0, 1], ["stop", "retry"], [0, 0, 32])))
        if seed in SEARCH_SEEDS:
            self._make_it_a_search(seed)

    @property
    def age(self):
        return self.now - self._began

    def time(self):
        return self.now

    monotonic = time

    def sleep(self, seconds):
        pass

    def say(self, *words):
        if self._is_traced:
            print(f"{self.age:5.0f}", *words)

    def later(self, seconds, work):
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), work))

    def loses(self, message):
        if is_lost := message in self.armed and self.chance.random() < 0.5:
            self.armed.remove(message)
            self.tally[message] += 1
            self.say(message)
        return is_lost

    def may_kill(self, point):
        if point in self.armed and self.chance.random() < 0.3:
            self.armed.remove(point)
            self.tally[f"supervisor kill {point}"] += 1
            self.say("the supervisor is killed", point)
            raise control.Killed

    def add_machine(self, id, name, gpus):
        self.machines[id] = machines.Machine(self, id, name, gpus)
        self.say(f"{name} is {id}")
        return self.machines[id]

    def power_off(self, machine):
        self.say(f"{machine.id} is off")
        machine.power_off()
        self.lose_process(machine)

    def lose_process(self, machine):
        if self.rented:
            self.rented.lose_process(machine)
        if machine is self.host:
            self._lose_supervisor()

    def start_supervisor(self, **options):
        self.say("the supervisor starts", options)
        self.supervisor = control.Supervisor(self.disk, None, **options)

    def catch_up(self, disk):
        with self.unharmed():  # if this is cut off, it starts from a new copy
            restore.catch_up_from_claims(disk, self._read_records, is_over=False)
            disk.commit()

    def take_over(self, host, disk):
        self.host = host
        if disk is not self.disk:
            self.tally["master restored"] += 1
            is_behind = disk.copied_at < self.disk.commits
            self.tally["master restored from a copy that is behind"] += is_behind
            self.say(f"{host.id} goes on from commit {disk.copied_at} of {self.disk.commits}")
            self.disk, self._journal_at = disk, disk.journal_end()
            self.checks.store_was_restored()

    @contextlib.contextmanager
    def unharmed(self):
        armed, self.armed = self.armed, set()
        yield
        self.armed = armed

    def _read_records(self, request):
        told = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(records_on_storage, "send_message", told.append)
            records_on_storage.read_history(Scope("simulated", "master"), on_the_wire(request))
        return [msgspec.convert(one, AttemptFound) for one in told if one["event"] == "attempt"]

    def run(self):
        self.say(
            self.plan.clocks, f"retries={self.plan.retries}", f"shared={bool(self.config.shared)}"
        )
        while not (self.rented.is_launched() if self.rented else self.supervisor):
            self._advance()
        self._run_sweep()
        if self.scaling and not self.plan.method.distributions:
            self._add_trials_after_a_while()
            self._run_sweep()
        self.checks.at_the_end()
        if self.scaling:
            self._until(self.rented.has_only_workers_to_keep, "idle workers are given back")
        elif self.rented:
            self._until(self.rented.has_one_instance_a_node, "no instance leaks")
        if self.rented:
            self.rented.end(self._until)

    def _add_trials_after_a_while(self):
        """So that they meet workers at every stage of being given back."""
        for _ in range(self.chance.randint(0, 20)):
            self._take_a_step_with_faults(0.3)
        self.armed.clear()
        self._until(lambda: self._is_at_rest() and self.rented.is_calm(), "the faults pass")
        more = range(len(self.jobs), len(self.jobs) + self.chance.randint(1, 4))
        self.jobs |= {f"t{n}": Job(n, self.chance.randint(5, 12), overwrites=False) for n in more}

    def _run_sweep(self):
        settings = {id: job.setting for id, job in self.jobs.items()}
        settings = {} if self.plan.method.distributions else settings
        self._submit(r.Submit(SWEEP, self.plan, CODE, settings, None, False))
        rate = self.chance.choice([0.1, 0.2, 0.4])
        for _ in range(self.chance.randint(15, 70)):
            self._take_a_step_with_faults(rate)
            if self._is_over():
                break
        self.armed.clear()
        self.say("faults stop")
        self._until(self._is_at_rest, "the sweep finishes")

    def _submit(self, request):
        if not self.rented:
            self.supervisor.ask(request)
            return
        give_up = self.now + PATIENCE_S * self.has_had_faults  # a full disk may outlast them
        while True:
            reply = self.rented.ask(request)
            while not reply():
                self._advance()
            if not reply().error:
                return
            require(self.now < give_up, "the sweep is taken", reply().error)

    def _make_it_a_search(self, seed):
        """It is to draw every job, so the end is the same whatever a restored store has lost."""
        chance = self.chance
        name = chance.choice(["grid", "random", "bayes"])
        more = range(len(self.jobs), 13 if name == "bayes" else 0)  # enough to be modelled
        jobs = [*self.jobs.values(), *(Job(n, 5, overwrites=False) for n in more)]
        self.jobs = {trial_id(job.setting): job for job in jobs}
        method = SearchMethod(halving=chance.choice([None, *[EarlyStopping((2, 5, 9), eta=2)] * 2]))
        if name != "grid":
            space = {"n": Choice(tuple(job.setting["n"] for job in jobs))}
            cap = len(jobs) + chance.choice([0, 0, 3])
            method = SearchMethod(name, space, cap, seed, method.halving, bases=({},))
        can_pair = any(m.gpus > 1 and not m.is_broken for m in self.machines.values())
        self.plan = replace(
            self.plan,
            method=method,
            metric=Metric("loss"),
            gpus=chance.choice([1, 2]) if can_pair else 1,
            max_parallel=chance.choice([0, 0, 2]),
        )
        self.tally[f"sweeps by {name}, of the searches"] += 1
        self.tally["sweeps with two GPUs a trial"] += self.plan.gpus > 1

    def _own_hosts(self):
        names = [f"node{n}" for n in range(self.chance.randint(2, 4))]
        for name in names:
            self.add_machine(name, name, self.chance.randint(1, 2))
        if self.chance.random() < 0.3:
            self.host = self.machines[names[0]]
        if self.chance.random() < 0.15:
            self.machines[self.chance.choice(names)].is_broken = True
            self.tally["node that fails every trial"] += 1
        roles = ["master", *["worker"] * len(names)]
        return [
            Node(name=name, role=roles[rank], rank=rank, address=name, target=Target(name))
            for rank, name in enumerate(names)
        ]

    def _until(self, condition, promise, patience_s=PATIENCE_S):
        give_up = self.now + patience_s
        while not condition():
            if self.now > give_up:
                progress = self.supervisor and wait_status(
                    self.supervisor.scheduler, SWEEP, self.now
                )
                left = {m.id: list(m.records) for m in self.machines.values() if m.is_up}
                require(False, promise, self.disk.counts(SWEEP), progress, left)
            self._take_a_step()

    def _is_over(self):
        sweep = self.supervisor and self.supervisor.scheduler.sweeps[SWEEP]
        return sweep and sweep.record.ending.stage is SweepStage.OVER

    def _is_at_rest(self):
        if not self._is_over() or self.supervisor.is_troubled or self._timers:
            return False
        is_clean = not any(m.records or m.processes for m in self.machines.values() if m.is_up)
        return is_clean and self.supervisor.scheduler.is_done()

    def _take_a_step_with_faults(self, rate):
        if self.chance.random() < rate:
            self.has_had_faults = True
            with self._mortal():
                faults.inject(self)
        if self.scaling:
            self.scaling.take_a_step()
        self._take_a_step()

    def _take_a_step(self):
        self._advance()
        if self._is_traced:
            for position, note in self.disk.notes(SWEEP, self._journal_at):
                self._journal_at = position
                self.say(f"  {note.trial}.{note.attempt} {note.node} {note.state} {note.reason}")
        self.checks.after_step()
        self.tally["steps"] += 1

    def _advance(self):
        self.now += STEP_S
        while self._timers and self._timers[0][0] <= self.now:
            heapq.heappop(self._timers)[2]()
        for machine in self.machines.values():
            machine.take_a_step(STEP_S)
        if self.asleep_until > self.now:
            return
        with self._mortal():
            if self.supervisor or self._restart():
                self._supervise()
        if self.rented:
            self.rented.take_a_turn(may_restart=self.now >= self._restart_at)

    def _supervise(self):
        supervisor = self.supervisor
        for round in range(3):
            sessions = supervisor.sessions
            self.chance.shuffle(sessions)
            for session in sessions:
                session.carry(is_new_step=not round)
            if round and not supervisor.has_mail():
                break
            supervisor.take_a_turn()
        if supervisor.scheduler.sweeps and supervisor.scheduler.sweeps[SWEEP].record.paused:
            is_due = any(machine.is_broken for machine in self.machines.values())
            require(is_due, "no pause without a cause")
            self.tally["pauses that the user lifted"] += 1
            supervisor.ask(r.Resume(SWEEP, None, None))

    def _restart(self):
        """On a cloud, the master's process starts it."""
        if self.rented or self.now < self._restart_at or (self.host and not self.host.is_up):
            return False
        self.start_supervisor()
        self.supervisor.ask(r.GetNodes())
        return True

    @contextlib.contextmanager
    def _mortal(self):
        try:
            yield
        except control.Killed:
            self.lose_process(self.host)

    def _lose_supervisor(self):
        for session in self.supervisor.sessions if self.supervisor else ():
            session.flush()
        self.disk.roll_back()
        self.supervisor = None
        self._restart_at = self.now + self.chance.choice([0, 0, 8, 60])


@functools.cache
def _plan(retries, on_stall, slice_s):
    keys = {
        "command": "train {{n}}",
        "parameters": {"n": [0]},
        "retries": retries,
        "stall_after": 20,
        "on_stall": on_stall,
        "on_finish": ["sync"],
        "shutdown_when_done": True,
    }
    return read_sweep(keys | ({"time_slice": slice_s} if slice_s else {})).plan
