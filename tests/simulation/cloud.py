"""A cloud whose listings lag, and the calls to it that the real fleet reconciler asks for."""

import math

from msgspec.structs import replace

from clustertool.providers.cloud.base import Quota
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.providers.cloud.fleet import actions as a
from clustertool.providers.cloud.fleet import instances
from clustertool.providers.cloud.instance import BY_API, OK, CloudInstance
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.spec import InstanceType
from clustertool.providers.cloud.terms import Terms

RECLAIMED = "Server.SpotInstanceTermination"
POWERED_OFF = "Client.InstanceInitiatedShutdown"
USD_PER_HOUR = 0.5
SMALL, LARGE, NO_GPU = (
    InstanceType(name, "x86_64", 4, gpus, ("a", "b"), 1.0)
    for name, gpus in (("g5.small", 1), ("g5.large", 2), ("m7.small", 0))
)
SPOT = {(kind.name, zone): USD_PER_HOUR for kind in (SMALL, LARGE, NO_GPU) for zone in "ab"}


class Cloud:
    terms = Terms(
        cloud="AWS", compute="EC2", storage="EFS", secrets="SSM", example_region="r", instance_id=""
    )

    def __init__(self, world):
        self._world = world
        self._histories = {}
        self._unlisted_until = {}  # for so long that whoever started it asks again
        self.boot_s = 0, 20  # the least and the most
        self.deadlines = {}  # at which each instance powers itself off
        self.ledger = Ledger(at=world.now, started=world.now)
        self.stale_until = self.full_until = self.ledger_fails_until = 0.0

    def instances(self):
        return [history[-1][1] for history in self._histories.values()]

    def live(self):
        return [instance for instance in self.instances() if instance.is_live]

    def is_consistent(self):
        return max([self.stale_until, *self._unlisted_until.values()]) < self._world.now

    def bill(self):
        hours = (
            sum((one.ended or self._world.now) - one.launched for one in self.instances()) / 3600
        )
        return hours * USD_PER_HOUR

    def perform(self, action):
        match action:
            case a.ListInstances():
                return instances.list_instances(self, None, action.known)
            case a.ReadStatusChecks():
                return dict.fromkeys(action.ids, OK)
            case a.ReadPrices():
                return SPOT
            case a.StartInstances():
                return self._start(action)
            case a.RepeatLastRequest():  # worse than the real one: a lost answer stays lost
                return []
            case a.Terminate():
                return dict(instances.terminate(self, action.ids))
            case a.LogIn():
                return a.FirstLogin(is_through=self._world.machines[action.machine.id].is_reachable)
            case a.ReadConsole():
                return ""
        assert isinstance(action, a.SaveInstances | a.ForgetLastRequest), action
        return None

    def list_instances(self, identity):
        return self.look_up(self._histories)

    def look_up(self, ids):
        world = self._world
        then = world.now - (world.chance.uniform(0, 60) if self.stale_until > world.now else 0)
        ids = [id for id in ids if self._unlisted_until.get(id, 0) < world.now]
        seen = ([instance for at, instance in self._histories[id] if at <= then] for id in ids)
        return [states[-1] for states in seen if states]

    def terminate(self, ids):
        for id in ids:
            self.end(id, BY_API)
        return {id: self._histories[id][-1][1].state for id in ids}

    def explain_end(self, machine):
        return ""

    def quota_of(self, instance_type, market):
        return Quota("vCPUs")

    def reach_secret_store(self):
        if self.ledger_fails_until > self._world.now:
            raise CloudError("the secret store does not answer", Failure.NO_ANSWER)

    def end(self, id, reason):
        """It can no longer be reached, but may write until it is terminated."""
        world = self._world
        if self._histories[id][-1][1].is_live:
            self._change(id, state="shutting-down", reason=reason, ended=world.now)
            del self.deadlines[id]
            world.machines[id].cut_until = math.inf
            world.later(world.chance.choice([0, 8, 16, 48]), lambda: self._terminate(id))

    def _start(self, action):
        if self.full_until > self._world.now:
            raise CloudError("no capacity", Failure.NO_CAPACITY)
        started = [self._run(action, rank) for rank in action.ranks]
        if self._world.loses("lost reply from EC2"):
            self._unlisted_until |= {one.id: self._world.now + 60 for one in started}
            raise CloudError("no answer", Failure.NO_ANSWER)
        return started

    def _run(self, action, rank):
        world, id = self._world, f"i-{len(self._histories)}"
        instance = CloudInstance(
            id=id,
            rank=rank,
            state="pending",
            type=action.offer.type.name,
            market="spot",
            zone=action.offer.subnet.zone,
            launched=world.now,
            private=id,
            token=id,
            instance_usd=USD_PER_HOUR,
            extras_usd=0,
            shape=action.spec.version("worker" if rank else "master"),
            generation=action.master.generation if action.master else 0,
            succeeds=action.master.succeeds if action.master else "",
        )
        self._histories[id] = [(world.now, instance)]
        self.deadlines[id] = min(action.deadline, world.now + action.spec.limits.orphan_after_s)
        world.add_machine(id, instance.name, action.offer.type.gpus).is_up = False
        world.later(world.chance.uniform(*self.boot_s), lambda: self._boot(id))
        return instance

    def _boot(self, id):
        if self._histories[id][-1][1].is_live:
            self._change(id, state="running")
            self._world.machines[id].is_up = True

    def _terminate(self, id):
        self._change(id, state="terminated")
        self._world.power_off(self._world.machines[id])

    def _change(self, id, **facts):
        history = self._histories[id]
        history.append((self._world.now, replace(history[-1][1], **facts)))
