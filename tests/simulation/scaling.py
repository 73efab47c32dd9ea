"""Workers that follow the queue: the user who leaves things on them, and what must hold."""

import random

from clustertool.config.cloud import Scaling
from clustertool.model.scaling import NodeUse
from clustertool.providers.cloud.fleet import health
from clustertool.providers.cloud.master.state import MasterState
from tests.simulation.checks import require


class ScalingUser:
    def __init__(self, world, seed):
        self._world, self._chance = world, random.Random(f"scaling {seed}")
        self.rules = Scaling(self._chance.choice([0, 0, 1]), self._chance.choice([4, 8, 20, 60]))
        self.mess = self._chance.choice([0, 0.1, 0.3])  # how often something is left on a worker
        self.given_back = []  # instances
        self._with_files, self._logins = set(), {}
        self._looked_at, self._holders = {}, {}

    def take_a_step(self):
        world, chance = self._world, self._chance
        workers = [one.id for one in world.rented.cloud.live() if one.rank]
        if workers and chance.random() < self.mess:
            self._logins[chance.choice(workers)] = world.now, world.now + chance.choice([8, 100])

    def trial_starts(self, machine):
        require(machine.id not in self.given_back, "no trial on a worker that goes", machine.id)
        if self._chance.random() < self.mess:
            self._with_files.add(machine.id)

    def look_at(self, id):
        self._looked_at[id] = self._world.now
        return NodeUse(
            busy=("train",) * bool(self._world.machines[id].processes),
            logins=("-bash",) * self._is_logged_in(id),
            files=("/data/model.pt",) * (id in self._with_files),
        )

    def after_decision(self, master):
        if not isinstance(master, MasterState):
            return
        inventory, tally = master.fleet.inventory, self._world.tally
        before, self._holders = self._holders, health.holders(master.fleet.records())
        for rank, record in before.items():
            is_current = inventory.records.get(record.machine.id) is record
            if rank in inventory.released and is_current and record.dismissed and record.secured:
                self._judge_release(record.machine.id)
                wanted = len(inventory.ranks) - len(inventory.released)
                require(wanted >= self.rules.min_workers, "workers.min", wanted)
        gone = {self._world.machines[id].name for id in self.given_back}
        returned = (self._holders[rank].machine.name for rank in self._holders.keys() - before)
        tally["workers that returned"] += sum(name in gone for name in returned)

    def has_settled(self):
        """With nothing to do, only those are left that must be."""
        live = {one.id for one in self._world.rented.cloud.live() if one.rank}
        kept = live & self._with_files
        if is_settled := len(live) == max(len(kept), self.rules.min_workers):
            self._world.tally["workers kept for their files"] += len(kept)
        return is_settled

    def _is_logged_in(self, id):
        began, ends = self._logins.get(id, (0, 0))
        return began <= self._world.now < ends

    def _judge_release(self, id):
        world = self._world
        world.say(f"{id} is given back")
        world.tally["workers given back"] += 1
        self.given_back.append(id)
        # No one can know of a login that comes in the last moment.
        had_login = self._is_logged_in(id) and self._logins[id][0] < world.now - 20
        is_in_use = had_login or id in self._with_files or world.machines[id].processes
        require(not is_in_use, "nothing is lost with a worker", id)
