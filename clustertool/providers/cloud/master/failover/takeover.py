"""A new master takes office: once every other is gone, and from where the last one left off."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection

from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.fleet import offers
from clustertool.providers.cloud.fleet.first_login import FirstLogin
from clustertool.providers.cloud.fleet.instances import InstanceTracker
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.keys import INSIDE, Keys
from clustertool.providers.cloud.master.backup import pending
from clustertool.providers.cloud.master.backup.archive import Estate, restore
from clustertool.providers.cloud.master.backup.signatures import signer_of
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.failover import election
from clustertool.providers.cloud.master.settings import Orders, Summons
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.records import Store, opened
from clustertool.store.schema import set_aside
from clustertool.supervisor.hosting.install import supervisor_folder
from clustertool.supervisor.offline import cancel_the_rest, end_attempts
from clustertool.supervisor.restore import read_here, take_in_past_attempts

LOGIN_S = 20.0


class NotYetError(ClusterToolError):
    def __init__(self, why: str) -> None:
        super().__init__(why)


def step_down(state: StateFolder, orders: Orders) -> None:
    """With a damaged store. The master's next process then takes office as a successor does."""
    deployment, spec = state.read(), orders.spec
    assert deployment
    folder = supervisor_folder(deployment)
    token = orders.master.token
    Summons(region=spec.region, identity=spec.identity, token=token, folder=folder).write(state)
    Orders.withdraw(state)
    set_aside(state.store)


class Accession:
    """Each try starts anew and writes the orders last, so any may be cut off."""

    def __init__(self, state: StateFolder, cloud: Cloud, identity: ClusterIdentity) -> None:
        self._state = state
        self._cloud = cloud
        self._secret_store = self._cloud.secret_store(identity)
        self._tracker = InstanceTracker(self._cloud, identity, state.path)
        self._has_own_key = False

    def by_launch(
        self,
        machine: CloudInstance,
        spec: ClusterSpec,
        deployment: Deployment,
        signers: Collection[str] | None,
    ) -> Orders:
        self._tracker.remember([machine])
        ledger = self._look()
        self._be_alone(machine)
        estate = restore(self._state, supervisor_folder(deployment), signers)
        return self._enter(machine, spec, deployment, estate, ledger)

    def by_summons(self, summons: Summons) -> Orders:
        ledger = self._look()
        machine = next((m for m in self._tracker.machines() if m.token == summons.token), None)
        if not (machine and machine.private):
            raise NotYetError(f"{self._cloud.terms.compute} does not list it yet")
        self._take_own_key(machine)
        self._be_alone(machine)
        estate = restore(self._state, summons.folder, [signer_of(self._keys().signing_key)])
        if not estate:
            raise ClusterToolError(f"{summons.folder} holds no backup to go on from.")
        return self._enter(machine, estate.spec, estate.deployment, estate, ledger)

    def _look(self) -> Ledger:
        _, ledger = self._secret_store.essentials()
        self._tracker.expect(ledger.masters)
        self._tracker.refresh()
        return ledger

    def _take_own_key(self, machine: CloudInstance) -> None:
        """No one else may be there to log in, and the key from the user data is no secret."""
        if self._has_own_key:
            return
        keys = self._keys()
        with contextlib.closing(Pool(Keyring(), LOGIN_S, LOGIN_S)) as pool:
            login = FirstLogin(self._cloud, pool, keys, INSIDE, machine, lambda: None)
            login.ended.wait(LOGIN_S)
            login.called_off.set()
        if not login.is_through:
            raise NotYetError(f"it cannot log in to itself: {login.failure or login.obstacle}")
        self._has_own_key = True

    def _keys(self) -> Keys:
        return Keys(self._state.path / "keys", self._secret_store.essentials()[0])

    def _be_alone(self, machine: CloudInstance) -> None:
        standing = election.standing_of(machine, self._tracker.machines(), time.time())
        self._tracker.terminate(list(standing.to_end))
        if standing.obstacle:
            raise NotYetError(standing.obstacle)

    def _enter(
        self,
        machine: CloudInstance,
        spec: ClusterSpec,
        deployment: Deployment,
        estate: Estate | None,
        ledger: Ledger,
    ) -> Orders:
        tracker, nodes, former, wanted = self._tracker, [], [], []
        with opened(self._state.store) as store:
            take_in_past_attempts(store, read_here, is_over=not ledger.supervised)
            pending.replay(store, ledger.pending)
        if not ledger.supervised:  # `fab shutdown` has ended all that the backup tells of
            with opened(self._state.store) as store:
                end_attempts(store, "the master was lost", confirmed_dead=True)
                cancel_the_rest(store)
        elif estate:
            tracker.inherit(estate.tracker)
            tracker.refresh()
            nodes, former = estate.deployment.nodes, estate.deployment.former
            wanted = [] if ledger.stopped else estate.tracker.ranks
        present = {m.rank for m in tracker.machines() if m.rank and m.is_live}
        tracker.ranks[:] = offers.wanted_ranks(spec.count, present, [], wanted)
        tracker.save()
        self._state.write(replace(deployment, nodes=nodes, former=former))
        Store(self._state.store).close()  # from here on, a master without one has lost it
        orders = Orders(spec=spec, master=machine, is_restored=ledger.supervised)
        orders.write(self._state)
        return orders
