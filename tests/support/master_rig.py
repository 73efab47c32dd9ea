"""The master's decisions on a virtual clock. Every action succeeds at once, unless told not to."""

import itertools

from msgspec.structs import replace

from clustertool.config.cloud import Limits
from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.scaling import NodeUse
from clustertool.model.ssh_target import Target
from clustertool.providers.aws.cloud import Aws
from clustertool.providers.cloud.calls import Log, Result
from clustertool.providers.cloud.fleet import actions as f
from clustertool.providers.cloud.fleet.inventory import InstanceRecord, Inventory, SavedInstances
from clustertool.providers.cloud.instance import OK, node_of
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.budget.traffic import Reading, Volume
from clustertool.providers.cloud.master.failover.takeover import Standby
from clustertool.providers.cloud.master.settings import (
    BackupMetadata,
    MasterSettings,
    SuccessorSettings,
)
from clustertool.providers.cloud.master.step import step
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor import protocol as r
from tests.support.cloud_values import machine, spec_with

BEGAN = 10_000.0
TICK_S = 1
DEPLOYMENT = Deployment(id="1", config=ClusterConfig("test", "aws", ".", shared="~/s"), nodes=[])
SPOT = {(kind, zone): 0.9 for kind in ("g5", "g6", "m7") for zone in "ab"}


class MasterRig:
    """The master is i-0, and worker N is i-N. Each costs a dollar an hour."""

    def __init__(self, workers=1, **limits):
        self.now, self.deployment = BEGAN, DEPLOYMENT
        self.spec = replace(spec_with(), count=workers, limits=Limits(**limits))
        self.me = machine(0, type="m7", generation=1, private="m", token="t", launched=BEGAN)
        others = [machine(n, private="w", launched=BEGAN) for n in range(1, workers + 1)]
        self.instances = {one.id: one for one in [self.me, *others]}
        records = {one.id: InstanceRecord(one, secured=True) for one in others}
        self.saved = SavedInstances(records=records, ranks=[one.rank for one in others])
        self.ledger = Ledger(at=BEGAN, started=BEGAN, supervised=True)
        self.workload = r.Workload(staged=True, all_ready=True)
        self.hung = ()  # the kinds of action that do not end, for as long as they are listed
        self.answers = {}  # by kind of action: a value, an error, or a function of the action
        self._reports_to = None  # a new supervisor has no workload until it is told its nodes
        self.actions, self.replies = [], {}
        self.under_way, self._observations, self._ids = [], [], itertools.count()

    def launch(self):
        self.state = Standby(Inventory(), None, None, is_restart=False)
        self.first_reply = self.ask(self.deploy())
        return self.run(1)

    def restart(self):
        settings = MasterSettings(spec=self.spec, master=self.me)
        self.state, self.under_way = Standby(Inventory(self.saved), settings, None, True), []
        return self.run(1)

    def succeed(self, predecessor):
        self.me = replace(self.me, generation=predecessor.generation + 1, succeeds=predecessor.id)
        self.instances |= {self.me.id: self.me, predecessor.id: predecessor}
        told = SuccessorSettings(region="r", identity=self.spec.identity, token="t", folder="f")
        self.state = Standby(Inventory(), None, told, is_restart=False)
        return self.run(1)

    def deploy(self, **changes):
        return q.CloudDeploy(self.deployment, self.me, replace(self.spec, **changes))

    def ask(self, request):
        """Returns a function that gives the reply, once there is one."""
        id = next(self._ids)
        self._observations.append(a.Asked(id, request))
        self.run(0)
        return lambda: self.replies.get(id)

    def work(self, **facts):
        self.workload = replace(self.workload, **facts)

    def end(self, id, state="terminated"):
        self.instances[id] = replace(self.instances[id], state=state, ended=self.now)

    def live(self):
        return {id for id, one in self.instances.items() if one.is_live}

    def made(self, *kinds):
        """The actions of exactly these kinds that were asked for, in order."""
        return [action for action in self.actions if type(action) in kinds]

    def order_of(self, *kinds):
        return list(dict.fromkeys(type(action) for action in self.made(*kinds)))

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while True:
            self._settle()
            if self.now >= end or until():
                return self
            self.now += TICK_S

    def _settle(self):
        for round in itertools.count():
            actions, self.under_way = self.under_way, []
            for action in actions:
                if isinstance(action, self.hung):
                    self.under_way.append(action)
                else:
                    self._observations.append(self._result(action))
            if round and not self._observations:
                return
            assert round < 100, self._observations
            observations, self._observations = self._observations, []
            workload = self.workload if self._reports_to is self.state else r.Workload()
            self.state, actions = step(self.state, observations, workload, self.now, self.now)
            self.actions += actions
            self.replies |= {one.id: one.reply for one in actions if isinstance(one, a.Answer)}
            ending = (a.Answer, Log, a.Exit, a.StepDown)
            self.under_way += [action for action in actions if not isinstance(action, ending)]

    def _result(self, action):
        answer = self.answers.get(type(action), self.usual_answer)
        value = answer(action) if callable(answer) else answer
        return (
            Result(action, error=value) if isinstance(value, Exception) else Result(action, value)
        )

    def usual_answer(self, action):
        match action:
            case a.Connect():
                return Aws("us-west-2")
            case a.ReadLedger():
                return self.ledger
            case a.WriteLedger():
                self.ledger = action.ledger
            case a.RestoreBackup():
                return BackupMetadata(
                    spec=self.spec, deployment=self.deployment, instances=self.saved
                )
            case a.ReadDeployment():
                return self.deployment, {}
            case a.ApplyDeployment():
                return {}
            case a.Publish():
                self._reports_to = self.state
                told = action.members.membership(
                    lambda one: node_of(one, Target(one.id), action.config, action.spec)
                )
                return told.nodes + told.leaving, r.Reply()
            case a.Forward():
                return r.Reply()
            case a.CopyStore():
                return a.StoreCopy({}, b"", 1)
            case a.LookAtWorker():
                return NodeUse()
            case a.ReadMeter():
                return Reading(Volume())
            case a.TerminateSelf():
                self.end(action.id, "shutting-down")
            case f.FleetAction():
                return self._answer_of_cloud(action)
        return None

    def _answer_of_cloud(self, action):
        match action:
            case f.ListInstances():
                return list(self.instances.values())
            case f.ReadStatusChecks():
                return dict.fromkeys(action.ids, OK)
            case f.ReadPrices():
                return SPOT
            case f.StartInstances():
                return [self._start(action, rank) for rank in action.ranks]
            case f.RepeatLastRequest():
                return []
            case f.Terminate():
                for id in action.ids:
                    self.end(id, "shutting-down")
                return dict.fromkeys(action.ids, "shutting-down")
            case f.SaveInstances():
                self.saved = action.saved
            case f.LogIn():
                return f.FirstLogin(is_through=True)
        return None

    def _start(self, action, rank):
        started = machine(rank, id=f"i-new{len(self.instances)}", private="n", launched=self.now)
        if action.master:
            generation, succeeds = action.master.generation, action.master.succeeds
            started = replace(started, generation=generation, succeeds=succeeds)
        self.instances[started.id] = started
        return started
