"""EC2 with listings that lag, under the real steward, and masters that follow one another."""

import types

from msgspec.structs import replace

from clustertool.config.cloud import Limits, Machines
from clustertool.errors import ClusterToolError
from clustertool.model.ssh_target import Target
from clustertool.providers.aws.api import NO_ANSWER, AwsError
from clustertool.providers.aws.cloud import Aws
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.fleet import capacity, instances, offers, reconciler
from clustertool.providers.cloud.fleet import workers as fleet_workers
from clustertool.providers.cloud.instance import BY_API, CloudInstance
from clustertool.providers.cloud.keys import INSIDE
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.failover.successor import Succession
from clustertool.providers.cloud.spec import (
    ClusterIdentity,
    ClusterSpec,
    InstanceType,
    RoleSpec,
    Subnet,
)
from clustertool.supervisor import protocol as r

RECLAIMED = "Server.SpotInstanceTermination"
SMALL, LARGE, NO_GPU = (
    InstanceType(name, "x86_64", 4, gpus, ("a", "b"), 1.0)
    for name, gpus in (("g5.small", 1), ("g5.large", 2), ("m7.small", 0))
)
SPOT = {(kind.name, zone): 0.5 for kind in (SMALL, LARGE, NO_GPU) for zone in "ab"}


class Ec2(Aws):
    def __init__(self, world):
        self.region = "r"
        self._world = world
        self._histories = {}
        self.stale_until = self.full_until = 0.0

    def instances(self):
        return [history[-1][1] for history in self._histories.values()]

    def live(self):
        return [instance for instance in self.instances() if instance.is_live]

    def listing(self, ids=None):
        world = self._world
        then = world.now - (world.chance.uniform(0, 60) if self.stale_until > world.now else 0)
        seen = (
            [instance for at, instance in history if at <= then]
            for id, history in self._histories.items()
            if ids is None or id in ids
        )
        return [states[-1] for states in seen if states]

    def run(self, spec, rank, kind, zone, term=None):
        world, id = self._world, f"i-{len(self._histories)}"
        instance = CloudInstance(
            id=id,
            rank=rank,
            state="pending",
            type=kind.name,
            market="spot",
            zone=zone,
            launched=world.now,
            private=id,
            shape=spec.version("worker" if rank else "master"),
            generation=term.generation if term else 0,
            succeeds=term.succeeds if term else "",
        )
        self._histories[id] = [(world.now, instance)]
        world.add_machine(id, instance.name, kind.gpus).is_up = False
        world.later(world.chance.uniform(0, 20), lambda: self._boot(id))
        return instance

    def end(self, id, reason):
        """It can no longer be reached, but may write until it is terminated."""
        world = self._world
        if self._histories[id][-1][1].is_live:
            self._change(id, state="shutting-down", reason=reason)
            world.machines[id].cut_until = float("inf")
            world.later(world.chance.choice([0, 8, 16, 48]), lambda: self._terminate(id))

    def list_instances(self, identity):
        return self.listing()

    def look_up(self, ids):
        return self.listing(ids) if ids else []

    def terminate(self, ids):
        for id in ids:
            self.end(id, BY_API)
        return dict.fromkeys(ids, "shutting-down")

    def spot_prices(self, types):
        return SPOT

    room_to_start, health, console = Cloud.room_to_start, Cloud.health, Cloud.console

    def _boot(self, id):
        if self._histories[id][-1][1].is_live:
            self._change(id, state="running")
            self._world.machines[id].is_up = True

    def _terminate(self, id):
        self._change(id, state="terminated", ended=self._world.now)
        self._world.power_off(self._world.machines[id])

    def _change(self, id, **facts):
        history = self._histories[id]
        history.append((self._world.now, replace(history[-1][1], **facts)))


class InstanceLauncher:
    """Worse than the real one: it never asks what became of a request that had no answer."""

    def __init__(self, world, ec2, keep):
        self._world, self._ec2, self._keep = world, ec2, keep

    def start(self, spec, keys, offer, ranks, deadline, term):
        if self._ec2.full_until > self._world.now:
            raise AwsError("ec2:RunInstances", "InsufficientInstanceCapacity", "")
        started = [self._ec2.run(spec, n, offer.type, offer.subnet.zone, term) for n in ranks]
        if self._world.loses("lost reply from EC2"):
            self._ec2.stale_until = self._world.now + 60  # so that it asks again
            raise AwsError("ec2:RunInstances", NO_ANSWER, "")
        self._keep(started)

    def settle(self):
        pass

    expect_new_rights = settle


class Flag:
    """An event that no one waits for."""

    def set(self, *seconds):
        pass

    clear = wait = set


class Login:
    failure, obstacle, called_off = "", "no answer yet", Flag()

    def __init__(self, machine):
        self._machine = machine

    @property
    def is_through(self):
        return self._machine.is_reachable


class Office:
    """What a master does around its loop."""

    def __init__(self, world):
        self._world, self.ec2 = world, Ec2(world)
        master = RoleSpec(Machines(), (world.chance.choice([SMALL, NO_GPU]),), 8)
        self.spec = ClusterSpec(
            region="r",
            identity=ClusterIdentity("sim", "1", "alice"),
            tags={},
            network="v",
            subnets=(Subnet("a", "a", False), Subnet("b", "b", False)),
            image="ubuntu",
            images={},
            user="ubuntu",
            master=master,
            workers=RoleSpec(Machines(), tuple(world.chance.sample([SMALL, LARGE], 2)), 8),
            count=world.chance.randint(1, 3),
            disk_usd_per_gb_month=0.1,
            limits=Limits(),
            boot_s=300,
        )
        self.master, self.generation = None, 0
        self._estate = self._steward = None
        self._is_restored = False

    def find_a_master(self):
        """A successor if there is one, else what `fab launch` starts. True once it is in office."""
        world = self._world
        candidates = [instance for instance in self.ec2.live() if not instance.rank]
        if not candidates:
            self.ec2.run(self.spec, 0, self.spec.master.types[0], "a")
            return False
        for other in candidates[:-1]:
            self.ec2.end(other.id, BY_API)
        masters = [i for i in self.ec2.instances() if not i.rank and i.state != "terminated"]
        if masters != candidates[-1:] or not world.machines[masters[0].id].is_up:
            return False
        self.master, self.generation = masters[0], self.generation + 1
        world.host = world.machines[self.master.id]
        seen, wanted = self._tracker(), []
        if self._estate:
            disk, memory, self.spec = self._estate
            world.restore(disk.copy())
            seen.inherit(memory)
            wanted, self._is_restored = memory.ranks, True
        seen.refresh()
        present = {m.rank for m in seen.machines() if m.rank and m.is_live}
        seen.ranks[:] = offers.wanted_ranks(self.spec.count, present, [], wanted)
        seen.save()
        return True

    def start(self):
        world, seen = self._world, self._tracker()
        seen.remember([self.master])
        seen.refresh()
        keys = types.SimpleNamespace(target=lambda machine, route: Target(machine.id))
        workers, masters = (
            reconciler.Roster(self.ec2, seen, role, keys, None, INSIDE)
            for role in ("worker", "master")
        )
        workers.changed = Flag()
        self._succession = Succession(masters, self.master, world.disk)
        self._steward = fleet_workers.Steward(
            workers, self._succession, keys, self.master, self.spec, world.disk.read(), self._post
        )
        self._is_retired = False
        world.start_supervisor(generation=self.generation, is_restored=self._is_restored)
        if self._is_restored:
            self._steward.meet_the_workers()
        self._heed_notices()
        self._steward.publish()

    def take_a_turn(self):
        world = self._world
        self._heed_notices()
        if world.chance.random() < 0.3:
            ledger = Ledger(at=world.now, started=world.now, generation=self.generation)
            try:
                self._steward.take_a_turn(lambda: ledger)
            except ClusterToolError as error:
                world.say("the steward:", error)
        if world.chance.random() < (0.7 if self._is_retired else 0.1):
            self.back_up()

    def back_up(self):
        if not self._world.host.is_hung:
            self._estate = (
                self._world.disk.copy(),
                instances.SavedInstances.read(self._folder()),
                self.spec,
            )

    def resize(self, count):
        self.spec = replace(self.spec, count=count)
        self._steward.aim_at(self._world.config, self.spec)

    def has_one_instance_a_node(self):
        return (
            len(self.ec2.live()) == self.spec.count + 1 and self.ec2.stale_until < self._world.now
        )

    def shut_down(self):
        """True once the master believes that it is the last."""
        self._steward.close()
        if is_last := self._steward.dismiss_all():
            self.ec2.end(self.master.id, BY_API)
        return is_last

    def _heed_notices(self):
        doomed = self._world.supervisor.workload.doomed
        if not self._is_retired and (self.master.id in doomed or self._succession.has_begun):
            self._world.supervisor.ask(r.Retire())
            self._is_retired = True
        self._steward.hear_of(doomed)

    def _post(self, roll):
        self._world.supervisor.ask(roll)
        return self._world.supervisor.workload

    def _folder(self):
        return self._world.folder / f"state-{self.master.id}"

    def _tracker(self):
        return instances.InstanceTracker(self.ec2, self.spec.identity, self._folder())


def stand_ins(world):
    return {
        instances: {
            "time": world,
            "InstanceLauncher": lambda ec2, folder, keep: InstanceLauncher(world, ec2, keep),
        },
        reconciler: {
            "time": world,
            "FirstLogin": lambda *arguments: Login(world.machines[arguments[4].id]),
        },
        fleet_workers: {"time": world, "rounds": lambda *limits, **more: range(2)},
        capacity: {"time": world},
    }
