"""The scheduler and its store, driven by hand."""

from pathlib import Path

from clustertool.config.sweep_file import read_sweep
from clustertool.model.node import Instance, Node
from clustertool.model.slots import Slot
from clustertool.model.ssh_target import Target
from clustertool.model.sweeps import AttemptEnd, Code, Pulse, SweepRecord
from clustertool.scheduler import events as e
from clustertool.scheduler.step import step
from clustertool.scheduler.wait_reasons import wait_status
from clustertool.store.records import Store

CODE = Code("s", "v")
OK = AttemptEnd(exit=0)


def failure(text="ImportError: x"):
    return AttemptEnd(exit=1, tail=f"Traceback\n{text}")


class Rig:
    """Plays nodes that answer at once."""

    def __init__(self, store=":memory:", /, **slots):
        self.slots = {name: [Slot(None)] * count for name, count in slots.items()}
        self.store = Store(Path(store))
        self.now = 0.0
        self.alive = {}
        self.started = []
        self.stopped = []
        self.restart()

    def restart(self):
        self.scheduler = self.store.scheduler_state(self.now)
        self.send(e.NodesConfigured(list(self.slots), node_lost_s=100))
        for name in self.slots:
            self.connect(name)

    def connect(self, name):
        self.send(e.NodeConnected(name))
        self.send(e.NodeSetUp(name))

    def send(self, event):
        outcome = step(self.scheduler, event, self.now)
        self.store.record(outcome.changes)
        for action in outcome.actions:
            match action:
                case e.Inspect(node):
                    self.send(e.NodeInspected(node, self.slots[node]))
                case e.Prepare(node, sweep):
                    self.send(e.SweepPrepared(node, sweep, CODE))
                case e.Start(attempt) if attempt.key not in self.started:
                    self.started.append(attempt.key)
                    self.alive[attempt.key] = attempt
                case e.Stop(attempt):
                    self.stopped.append(attempt.key)

    def submit(self, count, name="s", **keys):
        plan = read_sweep({"command": "x", **keys}).plan
        record = SweepRecord(
            name=name, family=name, plan=plan, code=CODE, storage="~", shared=True, submitted=0
        )
        self.send(e.SweepSubmitted(record, [str(n) for n in range(count)]))

    def end(self, end, key=None):
        key = key or next(iter(self.alive))
        del self.alive[key]
        self.send(e.AttemptEnded(key, end))

    def wait(self, seconds):
        self.now += seconds
        self.send(e.Tick())

    def counts(self, name="s"):
        return {str(state): count for state, count in self.store.counts(name).items()}

    def paused(self):
        return bool(wait_status(self.scheduler, "s", self.now).paused)


def rented(name, instance):
    place = Instance(instance, "type", "spot", "zone")
    return Node(name=name, role="worker", rank=1, address="", target=Target(""), instance=place)


class Gangs(Rig):
    """Its nodes invite at once, and end when told to stop. A negative count is of GPUs."""

    def __init__(self, **slots):
        self.gpus = {name: -count for name, count in slots.items() if count < 0}
        self.parts = {}  # by key and node
        self.down = set()
        super().__init__(**slots)

    def connect(self, name):
        if name in self.gpus:
            self.slots[name] = [Slot(gpu) for gpu in range(self.gpus[name])]
        self.down.discard(name)
        self.send(e.NodeConnected(name, has_gpus=name in self.gpus))
        self.send(e.NodeSetUp(name))

    def send(self, event):
        events = [event]
        while events:
            outcome = step(self.scheduler, events.pop(0), self.now)
            self.store.record(outcome.changes)
            for action in outcome.actions:
                if action.node not in self.down:
                    events += self._answers(action, action.node)

    def _answers(self, action, node):
        match action:
            case e.Inspect():
                yield e.NodeInspected(node, self.slots[node])
            case e.Prepare(_, sweep):
                yield e.SweepPrepared(node, sweep, CODE)
            case e.Start(attempt, place) if (attempt.key, node) not in self.started:
                self.started.append((attempt.key, node))
                self.parts[attempt.key, node] = attempt.places[place]
                if not place:
                    yield e.AttemptPulsed(attempt.key, Pulse(invitation={"door": 1}), node)
            case e.Stop(attempt):
                self.parts.pop((attempt.key, node), None)
                yield e.AttemptEnded(attempt.key, AttemptEnd(stopped=True), node)

    def running(self):
        return [a for sweep in self.scheduler.sweeps.values() for a in sweep.running.values()]

    def finish(self, attempt, end=OK):
        self.parts.pop((attempt.key, attempt.node), None)
        self.send(e.AttemptEnded(attempt.key, end, attempt.node))

    def cut_off(self, node):
        self.down.add(node)
        self.send(e.NodeDisconnected(node, "unreachable"))
