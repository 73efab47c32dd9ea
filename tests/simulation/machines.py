"""Machines: the real agent, on modelled processes and records. A process is a generator."""

import functools

from agent.attempt import records
from agent.server import loop
from tests.simulation import runner
from tests.support.agent_requests import on_the_wire


class Machine:
    def __init__(self, world, id, name, gpus):
        self.world, self.id, self.name, self.gpus = world, id, name, gpus
        self.home = world.folder / id
        self.is_up = True
        self.is_broken = False  # every program fails on it
        self.cut_until = self.hung_until = 0.0
        self.heard_at = world.now
        self.notice = ""
        self.records = {}
        self.processes = {}  # each with what its parent does at its end
        self.current = None
        self.agent = None
        self._hung_s = 0.0

    @property
    def is_reachable(self):
        return self.is_up and self.cut_until <= self.world.now

    @property
    def is_hung(self):
        return self.hung_until > self.world.now

    def storage(self):
        while self.is_hung:
            yield

    def storage_problem(self):
        is_noticed = self._hung_s > self.world.config.timeouts.silence_s
        return "its shared storage does not answer" if is_noticed else ""

    def serve(self):
        self.agent, self._hung_s = Agent(self), 0.0
        return self.agent

    def spawn(self, process, done):
        self.processes[process] = done
        self._run(process)

    def take_a_step(self, step_s):
        self._hung_s = self._hung_s + step_s if self.is_hung else 0.0
        for process in list(self.processes):
            self._run(process)

    def kill(self, process):
        process.close()
        self.processes.pop(process)({})

    def power_off(self):
        self.is_up, self.agent = False, None
        for process in list(self.processes):
            self.kill(process)

    def _run(self, process):
        parent, self.current = self.current, process
        try:
            next(process)
        except StopIteration as end:
            self.current = parent
            self.processes.pop(process)({"result": end.value})
        finally:
            self.current = parent


class Agent(loop.AgentServer):
    said = None  # the list of whichever agent is speaking

    def __init__(self, machine):
        super().__init__(machine)
        self._selector.close()
        self._machine, self.unsent = machine, []
        self._probes.update(notice=lambda: machine.notice, storage=machine.storage_problem)

    def obey(self, request):
        Agent.said = self.unsent
        self.handle(on_the_wire(request))

    def poll(self):
        Agent.said = self.unsent
        self._report_node("notice")
        self._report_node("storage")
        for key in list(self._offsets):
            self._report(key)

    def _give(self, spec, done):
        self._fork(lambda: _run_attempt(self._machine, spec), done)

    def _fork(self, work, done):
        def hear(reply):
            if self._machine.agent is self:
                Agent.said = self.unsent
                done(reply)

        self._machine.spawn(work(), hear)


class AttemptRecord(records.AttemptRecord):
    """Only its points are files. The rest is in memory, for speed."""

    def __init__(self, machine, key):
        self.key, self._machine = key, machine
        self.folder, self.points = _paths(machine.home, key)

    def claim(self):
        if self.is_claimed():
            return False
        self.folder.mkdir(parents=True, exist_ok=True)
        self._write(claim=self._machine.current or "the agent")
        return True

    def is_claimed(self):
        return bool(self._read("claim"))

    def runner_is_alive(self):
        return self._read("claim") in self._machine.processes

    def ask_to_stop(self, reason, detail=""):
        self._write(stop=self.stop_request() or {"reason": reason, "detail": detail})

    def stop_request(self):
        return self._read("stop")

    def write_ticket(self, ticket):
        self._write(ticket=ticket)

    def write_pulse(self, pulse):
        self._write(pulse=dict(pulse))

    def pulse(self):
        return self._read("pulse")

    def write_end(self, end):
        self._write(end=end)

    def end(self):
        return self._read("end")

    def forget(self):
        self._machine.records.pop(self.key, None)
        super().forget()

    def _read(self, name):
        return self._machine.records.get(self.key, {}).get(name)

    def _write(self, **files):
        self._machine.records.setdefault(self.key, {}).update(files)


@functools.lru_cache(64)
def _paths(home, key):
    return home / key, home / key / "points"


def _inspect(machine, request):
    facts = dict.fromkeys(("used_mib", "total_mib", "use_percent"), 0) | {"uuid": "", "name": ""}
    yield from ()
    return {"gpus": [{"number": n, **facts} for n in range(machine.gpus)]}


def _clean_up(machine, key):
    yield
    AttemptRecord(machine, key).write_end({"lost": "its runner was killed, or the node restarted"})


def _run_attempt(machine, spec):
    return runner.run_attempt(machine, AttemptRecord(machine, spec["key"]), spec)


def stand_ins(world):
    return {
        loop: {
            "AttemptRecord": AttemptRecord,
            "clean_up_after_runner": _clean_up,
            "inspect": _inspect,
            "send_message": lambda message: Agent.said.append(message),
        }
    }
