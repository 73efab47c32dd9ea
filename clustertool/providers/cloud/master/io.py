"""Carry out the master's actions. Nothing here decides."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from clustertool.errors import ClusterToolError
from clustertool.model.node import Inspection
from clustertool.model.sweeps import StopReason
from clustertool.nodes.group import NodeGroup
from clustertool.nodes.ship.data_versions import Source
from clustertool.nodes.use import use_of
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.calls import Action
from clustertool.providers.cloud.final_results import parameters
from clustertool.providers.cloud.fleet import instances
from clustertool.providers.cloud.fleet.actions import FleetAction
from clustertool.providers.cloud.fleet.io import FleetIO
from clustertool.providers.cloud.instance import node_of
from clustertool.providers.cloud.keys import INSIDE, Keys
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master.backup import archive, pending
from clustertool.providers.cloud.master.backup.schedule import LostStoreError
from clustertool.providers.cloud.master.backup.signatures import signer_of
from clustertool.providers.cloud.master.budget import meters
from clustertool.providers.cloud.master.budget.deadlines import set_deadline
from clustertool.providers.cloud.master.budget.traffic import GB
from clustertool.providers.cloud.master.settings import MasterSettings, SuccessorSettings
from clustertool.providers.cloud.secret_store import SecretStore
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.records import Store, opened
from clustertool.store.schema import set_aside
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h
from clustertool.supervisor.hosting.install import supervisor_folder
from clustertool.supervisor.hosting.service import answer_query
from clustertool.supervisor.loop import Supervisor
from clustertool.supervisor.offline import cancel_the_rest, end_attempts
from clustertool.supervisor.restore import catch_up_from_claims, read_here

LOGIN_S = 20.0  # until the cluster file's timeouts are known
DAMAGED = "the store is damaged. It is set aside, and restored from the backup and trials' records"

log = logging.getLogger(__name__)


class MasterIO:
    """Its two futures are all that its threads share, and each is set once."""

    def __init__(
        self,
        state: StateFolder,
        make_cloud: Callable[[str], Cloud],
        open_bucket: Callable[[str], Source],
    ) -> None:
        self._state, self._make_cloud, self._open_bucket = state, make_cloud, open_bucket
        self._connection = Future[FleetIO]()
        self.supervisor = Future[Supervisor]()

    @property
    def _fleet(self) -> FleetIO:
        return self._connection.result()

    @property
    def _secret_store(self) -> SecretStore:
        return self._fleet.cloud.secret_store(self._fleet.identity)

    def perform(self, action: Action) -> object:
        state = self._state
        match action:
            case FleetAction():
                return self._fleet.perform(action)
            case a.ToSupervisor():
                return self._tell_supervisor(action)
            case a.Connect():
                return self._connect(action)
            case a.ReadLedger():
                return self._secret_store.essentials()[1]
            case a.RestoreBackup():
                own = [signer_of(self._fleet.keys.signing_key)]
                signers = own if action.trusts_own_key else action.signers
                return archive.restore(state, action.folder, signers)
            case a.CatchUp():
                with opened(state.store) as store:
                    catch_up(store, action)
            case a.WriteSettings():
                instances.write_instances(state.path, action.instances)
                state.write(action.deployment)
                Store(state.store).close()  # from here on, a master without one has lost it
                action.settings.write(state)
            case a.ReadDeployment():
                return self._read_deployment(), self._secret_store.secrets()
            case a.StartSupervisor():
                threading.Thread(target=self._supervise, args=(action,), daemon=True).start()
                self.supervisor.result()
            case a.ApplyDeployment():
                return self._apply_deployment(action)
            case a.CopyStore():
                return archive.copy_store(state, action, self._fleet.keys.signing_key)
            case a.UploadKit():
                archive.upload_kit(state, action.deployment)
            case a.UploadBackup():
                archive.upload(state, action)
            case a.StepDown():
                step_down(state, action.settings)
                os._exit(1)
            case a.Exit():
                log.warning("%s", action.why)
                os._exit(1)
            case _:
                return self._serve_budget(action)
        return None

    def _serve_budget(self, action: Action) -> object:
        pool = self._fleet.pool
        match action:
            case a.WriteLedger():
                self._secret_store.write_ledger(action.ledger)
            case a.MeasureStorage():
                return _size_gb(action.path)
            case a.LookForUse():
                looks = (one for _, one in NodeGroup(pool, action.deployment).inspect(action.nodes))
                return any(
                    isinstance(one, Inspection) and (one.occupants or one.sessions) for one in looks
                )
            case a.LookAtWorker():
                return use_of(NodeGroup(pool, action.deployment), action.deployment, action.node)
            case a.SetDeadline():
                set_deadline(pool.link(action.node.target), action.deadline)
            case a.ReadMeter():
                link = pool.link(action.node.target)
                return meters.read_meter(link, action.settings, action.install)
            case a.SaveFinalResults():
                place = self._fleet.cloud.secret_store(self._fleet.identity, action.tags)
                store, secrets = self._state.store, action.secrets.values()
                parameters.save(store, place, action.generation, secrets, action.limit_s)
            case a.TerminateSelf():
                self._fleet.cloud.terminate([action.id])
            case _:
                raise TypeError(type(action).__name__)
        return None

    def _tell_supervisor(self, action: a.ToSupervisor) -> object:
        if isinstance(action, a.Publish):
            keys, config, spec = self._fleet.keys, action.config, action.spec
            told = action.members.membership(
                lambda machine: node_of(machine, keys.target(machine, INSIDE), config, spec)
            )
            return told.nodes + told.leaving, self._ask(told, action.secrets)
        if isinstance(action, a.Forward):
            if isinstance(action.request, h.GetRows | h.GetDeployment):
                return self._answer_from_disk(action.request)
            return self._ask(action.request, action.secrets)
        if isinstance(action, a.Announce | a.StopTrials):
            reply = self._ask(r.Announce(action.events), action.secrets)
        if not isinstance(action, a.Announce):
            stop = r.Cancel(None, reason=StopReason.SHUTDOWN)
            reply = self._ask(
                r.Retire() if isinstance(action, a.RetireSupervisor) else stop, action.secrets
            )
        if reply.error:
            raise ClusterToolError(reply.error)
        return None

    def _ask(self, request: r.Request, secrets: dict[str, str]) -> r.Reply:
        return self.supervisor.result().handle(r.Envelope(r.PROTOCOL, request, secrets=secrets))

    def _answer_from_disk(self, query: h.GetRows | h.GetDeployment) -> r.Reply:
        store, is_rows = self._state.store, isinstance(query, h.GetRows)
        if not is_rows or store.exists():
            reply = answer_query(self._state, query)
            if not (is_rows and reply.error and archive.is_damaged(store)):
                return reply
        raise LostStoreError("the store is damaged")

    def _connect(self, action: a.Connect) -> Cloud:
        cloud, folder = self._make_cloud(action.region), self._state.path
        keys = Keys(folder / "keys", cloud.secret_store(action.identity).required_key())
        pool = Pool(Keyring(), LOGIN_S, LOGIN_S)
        self._connection.set_result(FleetIO(cloud, action.identity, folder, keys, pool, INSIDE))
        return cloud

    def _read_deployment(self) -> Deployment:
        deployment, pool = self._state.read(), self._fleet.pool
        assert deployment
        timeouts = deployment.config.timeouts
        pool.close()  # its links have the timeouts that they were opened with
        pool.connect_s, pool.silence_s = timeouts.connect_s, timeouts.silence_s
        return deployment

    def _apply_deployment(self, action: a.ApplyDeployment) -> dict[str, str]:
        secrets = self._secret_store.secrets()
        if action.settings:
            action.settings.write(self._state)
        self._ask(r.Configure(action.deployment, keeps_agents=not action.settings), secrets)
        return secrets

    def _supervise(self, action: a.StartSupervisor) -> None:
        try:
            # Made in this thread, which alone may use its store.
            loop = Supervisor(self._state, self._open_bucket, action.generation, action.is_restored)
            self.supervisor.set_result(loop)
            loop.run(should_end=lambda: False)
        except Exception:
            log.exception("the supervisor's loop has failed")
        finally:
            os._exit(1)


def catch_up(store: Store, action: a.CatchUp) -> None:
    catch_up_from_claims(store, read_here, is_over=action.is_over)
    pending.replay(store, action.pending)
    if action.is_over:
        end_attempts(store, "the master was lost", confirmed_dead=True)
        cancel_the_rest(store)


def step_down(state: StateFolder, settings: MasterSettings) -> None:
    """With a damaged store. The master's next process then takes over as a successor does."""
    log.warning(DAMAGED)
    deployment, spec = state.read(), settings.spec
    assert deployment
    folder, token = supervisor_folder(deployment), settings.master.token
    successor = SuccessorSettings(
        region=spec.region, identity=spec.identity, token=token, folder=folder
    )
    successor.write(state)
    MasterSettings.delete(state)
    set_aside(state.store)


def _size_gb(shared: str) -> float | None:
    """The file system gives its billed size as the space in use, so this needs no permission."""
    path = os.path.realpath(os.path.expanduser(shared))
    if not os.path.ismount(path):
        return None
    disk = os.statvfs(path)
    return (disk.f_blocks - disk.f_bfree) * disk.f_frsize / GB
