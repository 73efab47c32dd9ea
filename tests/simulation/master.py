"""A master's process: the real decisions, with actions that take their time, fail or hang."""

import dataclasses

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, UnreachableError
from clustertool.model.ssh_target import Target
from clustertool.model.sweeps import StopReason
from clustertool.providers.cloud.calls import Log, Result
from clustertool.providers.cloud.fleet import actions as f
from clustertool.providers.cloud.fleet.inventory import Inventory
from clustertool.providers.cloud.instance import BY_API, node_of
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import step
from clustertool.providers.cloud.master.budget.traffic import Reading, Volume
from clustertool.providers.cloud.master.failover.takeover import Standby
from clustertool.providers.cloud.master.settings import BackupMetadata, SuccessorSettings
from clustertool.providers.cloud.master.state import MasterState
from clustertool.supervisor import protocol as r
from tests.simulation.checks import require
from tests.simulation.control import Killed

ROUNDS = 12  # of actions and their results, in one step
ON_DISK = (f.SaveInstances, f.StartInstances, a.CopyStore, a.ApplyDeployment)
ON_STORAGE = (a.UploadKit, a.UploadBackup, a.RestoreBackup, a.CatchUp)
ON_SECRET_STORE = (a.Connect, a.ReadLedger, a.ReadDeployment, a.WriteLedger, a.ApplyDeployment)


@dataclasses.dataclass
class Files:
    """On a master's own disk."""

    store: object
    instances: object = None
    settings: object = None
    copy: object = None


class MasterProcess:
    def __init__(self, cluster, instance, files):
        self._cluster, self._world, self._cloud = cluster, cluster.world, cluster.cloud
        self._files, self.instance = files, instance
        self._machine = self._world.machines[instance.id]
        successor = None
        if instance.succeeds:
            identity, token = cluster.spec.identity, instance.token
            successor = SuccessorSettings(region="r", identity=identity, token=token, folder="")
        inventory = Inventory(files.instances)
        self.state = Standby(inventory, files.settings, successor, bool(files.settings))
        self.began_at = self._world.now
        self.replies = {}
        self._observations = []
        self._actions = []  # each with when it is carried out
        self._results = []  # each with when it arrives

    @property
    def is_serving(self):
        return isinstance(self.state, MasterState) and bool(self.state.published.members)

    def ask(self, id, request):
        self._observations.append(a.Asked(id, request))

    def take_a_turn(self):
        now = self._world.now
        is_at_rest = not (self._observations or self._actions or self._results)
        if is_at_rest and not self._cluster.ending and self._world.chance.random() < 0.5:
            return  # so it hears of some things late
        for round in range(ROUNDS):
            self._carry_out()
            self._observations += [result for at, result in self._results if at <= now]
            self._results = [(at, result) for at, result in self._results if at > now]
            if round and not self._observations:
                return
            observations, self._observations = self._observations, []
            self.state, actions = step.step(self.state, observations, self._workload(), now, now)
            if self._world.scaling:
                self._world.scaling.after_decision(self.state)
            self._actions += [(now + self._cluster.delay_s(), action) for action in actions]

    def _workload(self):
        if not (self._world.supervisor and self._world.host is self._machine):
            return r.Workload()
        workload = self._world.supervisor.workload
        is_held = workload.is_done and self._cluster.ending != "done"
        return replace(workload, is_done=False) if is_held else workload

    def _carry_out(self):
        world, actions, self._actions = self._world, self._actions, []
        for at, action in actions:
            is_hung = self._machine.is_hung and isinstance(action, ON_STORAGE)
            if isinstance(action, Log):
                world.say(f"{self.instance.id}:", action.text)
            elif isinstance(action, a.Answer):
                self.replies[action.id] = action.reply
            elif at > world.now or is_hung or isinstance(action, self._cluster.hung):
                self._actions.append((at, action))
            else:
                try:
                    result = Result(action, self._perform(action))
                except (ClusterToolError, OSError) as error:
                    result = Result(action, error=error)
                self._results.append((world.now + self._cluster.delay_s(), result))

    def _perform(self, action):
        world, cloud, files = self._world, self._cloud, self._files
        if isinstance(action, ON_SECRET_STORE):
            cloud.reach_secret_store()
        if isinstance(action, ON_DISK) and files.store.full_until > world.now:
            raise OSError("No space left on device")
        match action:
            case f.FleetAction():
                return self._serve_fleet(action)
            case a.ToSupervisor():
                return self._tell_supervisor(action)
            case a.OnNode() if not world.machines[action.instance].is_reachable:
                raise UnreachableError("no answer")
            case a.LookAtWorker():
                return world.scaling.look_at(action.instance)
            case a.ReadMeter():
                return Reading(Volume())
            case a.SetDeadline():
                cloud.deadlines[action.instance] = action.deadline
            case a.CopyStore():
                return self._copy_store(action)
            case a.UploadBackup() if action.copy:
                self._cluster.backup = files.copy
            case a.WriteLedger():
                self._require_alone()
                cloud.ledger = action.ledger
            case a.ApplyDeployment():
                files.settings = action.settings
                return {}
            case a.TerminateSelf():
                cloud.end(action.id, BY_API)
            case a.UploadKit() | a.UploadBackup() | a.LookForUse() | a.SaveFinalResults():
                pass
            case _:
                return self._take_over(action)
        return None

    def _serve_fleet(self, action):
        if isinstance(action, f.SaveInstances):
            self._files.instances = action.saved
        elif isinstance(action, f.StartInstances) and action.master:
            is_known = self._cloud.ledger.succession or self._cluster.was_ledger_slow
            require(is_known, "the ledger comes first", "a successor is asked for")
        value = self._cloud.perform(action)
        if isinstance(action, f.StartInstances | f.Terminate) and self.is_serving:
            self._world.may_kill("between two actions")
        return value

    def _take_over(self, action):
        world, files = self._world, self._files
        match action:
            case a.Connect():
                return self._cloud
            case a.ReadLedger():
                return self._cloud.ledger
            case a.RestoreBackup() if self._cluster.backup:
                store, metadata = self._cluster.backup
                files.store = store.copy()
                return metadata
            case a.CatchUp():
                world.catch_up(files.store)
            case a.WriteSettings():
                with world.unharmed():
                    files.store.write(action.deployment)
                files.instances, files.settings = action.instances, action.settings
            case a.ReadDeployment():
                return files.store.read(), {}
            case a.StartSupervisor():
                self._require_alone()
                is_written = self._cloud.ledger.generation == action.generation
                require(is_written, "the ledger comes first", "agents hear of a generation")
                world.take_over(self._machine, files.store)
                world.start_supervisor(generation=action.generation, is_restored=action.is_restored)
            case a.Exit():
                raise Killed
            case _:
                assert isinstance(action, a.RestoreBackup), action
        return None

    def _require_alone(self):
        acted = self._cluster.masters_that_acted
        acted.add(self.instance.id)
        left = [m.id for m in self._cloud.instances() if m.id in acted and m.state != "terminated"]
        require(left == [self.instance.id], "one master at a time", *left)

    def _tell_supervisor(self, action):
        ask = self._world.supervisor.ask
        if isinstance(action, a.Publish):
            told = action.members.membership(
                lambda machine: node_of(machine, Target(machine.id), action.config, action.spec)
            )
            return told.nodes + told.leaving, ask(told)
        if isinstance(action, a.Forward):
            return ask(action.request)
        if isinstance(action, a.Announce):
            return ask(r.Announce(action.events))
        stop = r.Cancel(None, reason=StopReason.SHUTDOWN)
        if error := ask(r.Retire() if isinstance(action, a.RetireSupervisor) else stop).error:
            raise ClusterToolError(error)
        return None

    def _copy_store(self, action):
        store = self._files.store
        metadata = BackupMetadata(
            spec=action.spec, deployment=store.read(), instances=action.instances
        )
        if action.last and (action.last.position, action.last.metadata) == (
            store.commits,
            metadata,
        ):
            return None
        self._files.copy = store.copy(), metadata
        return a.StoreCopy(store.commits, metadata, self._world.chance.choice([1, 2, 4]))
