"""A rented cluster: its masters' processes, the user who launches it, and how it ends."""

import itertools

from msgspec.structs import replace

from clustertool.config.cloud import Limits, Machines
from clustertool.providers.cloud.calls import Calls, Log, Result
from clustertool.providers.cloud.errors import CloudError
from clustertool.providers.cloud.fleet import actions as f
from clustertool.providers.cloud.fleet import reconciler
from clustertool.providers.cloud.fleet.inventory import Inventory
from clustertool.providers.cloud.fleet.state import Demand, FleetState
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.failover import election
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec, RoleSpec, Subnet
from clustertool.providers.cloud.tags import MasterStart
from tests.simulation import cloud as simulated
from tests.simulation.checks import require
from tests.simulation.cloud import LARGE, NO_GPU, SMALL
from tests.simulation.control import Killed
from tests.simulation.master import Files, MasterProcess

ENDINGS = ("done", "idle", "budget", "lifetime")
CAN_HANG = {
    "disk": (f.SaveInstances, a.CopyStore),
    "storage": (a.UploadBackup,),
    "secret store": (a.WriteLedger,),
    "supervisor": (a.ToSupervisor,),
}
LIMIT_S = 100  # from when a budget or a lifetime is set to its end


class CloudCluster:
    def __init__(self, world):
        self.world, self.cloud = world, simulated.Cloud(world)
        self.spec = ClusterSpec(
            region="r",
            identity=ClusterIdentity("sim", "1", "alice"),
            tags={},
            network="v",
            subnets=(Subnet("a", "a", False), Subnet("b", "b", False)),
            image="ubuntu",
            images={},
            user="ubuntu",
            master=RoleSpec(Machines(), (world.chance.choice([SMALL, NO_GPU]),), 8),
            workers=RoleSpec(Machines(), tuple(world.chance.sample([SMALL, LARGE], 2)), 8),
            count=world.chance.randint(1, 3),
            disk_usd_per_gb_month=0,
            limits=Limits(orphan_after_s=world.chance.choice([300, 600])),
            boot_s=300,
        )
        self.backup = None
        self.masters_that_acted = set()
        self.ending, self.hung = "", ()
        self._processes, self._files = {}, {}
        self._known_to_fab, self._launch = Inventory(), None
        self._ids = itertools.count()

    @property
    def master(self):
        """The process that answers commands."""
        process = self._processes.get(self.world.host and self.world.host.id)
        return process if process and process.is_serving else None

    @property
    def was_ledger_slow(self):
        """Then a master does not wait for it."""
        return self.world.lag or self.cloud.ledger_fails_until > self.world.now - 20

    def delay_s(self):
        """Of an action, or of its result."""
        is_slow = not self.ending and self.world.chance.random() < self.world.lag / 2
        return self.world.chance.choice([4, 4, 8]) if is_slow else 0

    def take_a_turn(self, may_restart):
        world = self.world
        for id in [id for id, deadline in self.cloud.deadlines.items() if deadline <= world.now]:
            self._meet_deadline(id)
        for instance in self.cloud.live():
            machine = world.machines[instance.id]
            may_start = machine.is_up and (may_restart or machine is not world.host)
            if may_start and not instance.rank and instance.id not in self._processes:
                files = self._files.setdefault(instance.id, Files(world.disk))
                self._processes[instance.id] = MasterProcess(self, instance, files)
        for id, process in list(self._processes.items()):
            try:
                process.take_a_turn()
            except Killed:
                world.lose_process(world.machines[id])
        if not self.ending:
            self._launch_if_needed()
            require(not self.cloud.ledger.stopped, "no stop without a cause", self.cloud.ledger)

    def lose_process(self, machine):
        self._processes.pop(machine.id, None)

    def ask(self, request, process=None):
        """Returns a function that gives the reply, once there is one."""
        process, id = process or self.master, next(self._ids)
        process.ask(id, request)
        return lambda: process.replies.get(id)

    def deploy(self, process=None, **changes):
        process, self.spec = process or self.master, replace(self.spec, **changes)
        return self.ask(q.CloudDeploy(self.world.disk.read(), process.instance, self.spec), process)

    def is_launched(self):
        masters = [instance.id for instance in self.cloud.live() if not instance.rank]
        return self.master and not self._launch and masters == [self.master.instance.id]

    def is_calm(self):
        are_faults_over = (
            self.cloud.is_consistent() and self.cloud.ledger_fails_until < self.world.now
        )
        return self.is_launched() and are_faults_over

    def has_one_instance_a_node(self):
        return self.is_calm() and len(self.cloud.live()) == self.master.state.fleet.spec.count + 1

    def has_only_workers_to_keep(self):
        return self.is_calm() and self.world.scaling.has_settled()

    def end(self, until):
        """By one of the master's own reasons, while some of what it needs hangs for good."""
        world, cloud, chance = self.world, self.cloud, self.world.chance
        self.ending = ending = chance.choice(ENDINGS)
        self.spec, ledger = self.master.state.fleet.spec, self.master.state.budget.ledger
        # The `launch` that sets the limit also brings back the workers that were given back.
        allowed_usd = (self.spec.count + 1) * simulated.USD_PER_HOUR * LIMIT_S / 3600
        began, billed = world.now, cloud.bill()
        limits = {
            "idle": {"idle_shutdown_s": 8},
            "budget": {"budget_usd": ledger.usd + allowed_usd},
            "lifetime": {"max_lifetime_s": began + LIMIT_S - ledger.started},
        }
        if ending in limits:
            reply = self.deploy(limits=replace(self.spec.limits, **limits[ending]))
            until(lambda: reply() or cloud.ledger.stopped, "the limits are taken")
        hung = [name for name in CAN_HANG if chance.random() < 0.12]
        self.hung = tuple(kind for name in hung for kind in CAN_HANG[name])
        world.say(f"it is to end by {ending}; what hangs:", *hung)
        world.tally.update([f"ended by {ending}", *(f"ended with a hung {name}" for name in hung)])
        until(lambda: not cloud.live(), "no instance leaks")
        if ending in ("budget", "lifetime"):
            require(cloud.bill() - billed <= allowed_usd, "the limit holds", world.now - began)
        require(cloud.ledger.stopped or "secret store" in hung, "the stop is recorded")

    def _meet_deadline(self, id):
        world, master = self.world, self.master
        if self.ending:  # a hard limit leaves no time to wait for all that hangs
            is_last_resort = self.hung and self.ending in ("budget", "lifetime")
            require(is_last_resort, "the master itself stops the cluster", id)
        elif master and world.now > max(master.began_at, world.machines[id].cut_until) + 200:
            nodes = [node.instance.id for node in master.state.published.nodes]
            require(id not in nodes, "deadlines are renewed", id)
            require(world.machines[id].name == "master", "no instance leaks", id, "was left to it")
        world.tally["deadlines met"] += 1
        self.cloud.end(id, simulated.POWERED_OFF)

    def _launch_if_needed(self):
        """When there is no master, and now and then in the middle of a handover."""
        world = self.world
        if not (self._launch or world.supervisor):
            is_headless = all(instance.rank for instance in self.cloud.live())
            if is_headless or world.chance.random() < 0.03:
                world.say("fab launch")
                self._launch = Launch(self, self._known_to_fab)
        if self._launch and self._launch.go_on(self._processes):
            self._launch = None


class Launch:
    """`fab launch`, around the real fleet reconciler."""

    def __init__(self, cluster, inventory):
        self._cluster, self._cloud, self._world = cluster, cluster.cloud, cluster.world
        self._fleet = FleetState(self._cloud, cluster.spec, inventory, Calls(), {"master"}, True)
        self._fleet.wants_master = True
        self._asked = self._reply = None

    def go_on(self, processes):
        """True once it has ended, well or not."""
        fleet, cloud = self._fleet, self._cloud
        if cloud.ledger_fails_until > self._world.now:
            return False
        fleet.inventory.expect(cloud.ledger.masters)
        fleet.calls.ask_for(f.ListInstances)
        self._reconcile(Demand(last_generation=cloud.ledger.generation))
        if not fleet.master().machine:
            machines = fleet.inventory.machines()
            master = MasterStart(election.next_generation(cloud.ledger.generation, machines))
            self._reconcile(Demand(cloud.ledger, master))
            masters = election.masters_in(fleet.inventory.machines())
            cloud.ledger = replace(cloud.ledger, masters=masters)
        node = fleet.master()
        if process := node.secured and processes.get(node.machine.id):
            reply = self._reply() if self._asked is process else None
            if reply and not reply.error:
                return True
            if reply or self._asked is not process:
                self._asked, self._reply = process, self._cluster.deploy(process)
        return bool(node.problem)

    def _reconcile(self, demand):
        fleet, now = self._fleet, self._world.now
        fleet.calls.now = now
        reconciler.decide(fleet, demand, now)
        while actions := fleet.calls.take_actions():
            for result in map(self._perform, actions):
                fleet.calls.finish(result)
                reconciler.observe(fleet, result, now)
            reconciler.decide(fleet, demand, now)

    def _perform(self, action):
        if isinstance(action, Log):
            return Result(action, self._world.say("fab:", action.text))
        try:
            return Result(action, self._cloud.perform(action))
        except CloudError as error:
            return Result(action, error=error)
