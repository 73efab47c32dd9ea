"""Which instance is the master, and why there is none."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, InputError
from clustertool.model.node import Node
from clustertool.model.outcomes import Stale
from clustertool.model.text import moment
from clustertool.providers.cloud.account import Account
from clustertool.providers.cloud.errors import CloudError
from clustertool.providers.cloud.final_results.local_copy import LocalCopy
from clustertool.providers.cloud.instance import CloudInstance, node_of
from clustertool.providers.cloud.master.budget.spend import Ledger, successor_may_hide_until
from clustertool.providers.cloud.master.failover.election import NOTICE_S
from clustertool.providers.cloud.secret_store import DamagedLedgerError
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.hosting.locator import MasterLocator, ReplicaStatus
from clustertool.supervisor.hosting.on_node import HostedOnNode
from clustertool.supervisor.hosting.protocol import HandoverError, NoAnswerError, NoMasterError


class CloudLocator(MasterLocator):
    def __init__(self, account: Account, state: StateFolder) -> None:
        self._account, self._state = account, state
        self._terms = account.terms
        self._machine: CloudInstance | None = None
        self.final = LocalCopy(account, state)

    def use(self, machine: CloudInstance | None) -> None:
        """Take this one for the master, until it fails."""
        self._machine = machine

    def forget(self) -> None:
        self._machine = None

    def machine(self) -> CloudInstance:
        self._machine = machine = self._machine or self._look_up()
        return machine

    def find(self) -> Node:
        return self.node(self.machine())

    def node(self, machine: CloudInstance) -> Node:
        account, deployment = self._account, self._state.read()
        assert deployment
        assert account.cache
        target = account.keys().target(machine, account.route)
        return node_of(machine, target, deployment.config, account.cache.spec)

    def is_successor(self) -> bool:
        return bool(self.machine().succeeds)

    def open_firewall(self) -> bool:
        account = self._account
        with contextlib.suppress(ClusterToolError):
            _ = account.caller  # it raises for credentials of another account
            return account.cloud.admit_this_machine(account.identity)
        return False

    def read_secrets(self) -> dict[str, str]:
        return self._account.secret_store.secrets()

    def write_secrets(self, secrets: Mapping[str, str]) -> None:
        self._account.secret_store.write_secrets(dict(secrets))

    def replica_status(self) -> ReplicaStatus | None:
        cache = self._account.cache
        return ReplicaStatus(cache.is_current, cache.edits) if cache else None

    def mark_replica_incomplete(self) -> None:
        self._account.update_cache(is_current=False)
        self.final.discard()

    def _look_up(self) -> CloudInstance:
        account, name = self._account, self._state.path.name
        if not account.is_launched:
            raise NoMasterError(
                f"`{name}` is not launched. Run: fab launch\n"
                "If it was launched from another machine: fab attach"
            )
        assert account.cache
        try:
            ledger = account.secret_store.ledger()
            machine = account.live_master(ledger)
        except (CloudError, DamagedLedgerError, InputError) as error:
            if account.cache.master:  # SSH needs no cloud credentials, which expire overnight
                return account.cache.master
            raise NoAnswerError(str(error)) from None
        self.final.follow(ledger, has_master=bool(machine))
        if machine and machine.succeeds and ledger and ledger.generation < machine.generation:
            raise self._still_taking_over(machine)
        if machine:
            return machine
        _check_unlisted(ledger, self._terms.compute)
        if ledger and ledger.stopped:
            why = f"shut itself down at {moment(ledger.heard_at)}, because {ledger.stopped}"
        elif ledger and ledger.supervised:
            why = f"has lost its master, which was last heard from at {moment(ledger.heard_at)}"
            if ledger.succession:
                why += f", when {self._terms.compute} was taking it back and "
                why += ledger.succession.rstrip(".")
        else:
            why = "has no master"
        raise NoMasterError(f"`{name}` {why}. To go on: fab launch. To clear up: fab shutdown")

    def explain_silence(self) -> str:
        """A cloud lists a master as running for a while after it has gone."""
        silent = self.machine()
        try:
            ledger = self._account.secret_store.ledger()
        except (CloudError, DamagedLedgerError, InputError) as error:
            return (
                f"\nAnother may have taken over, but {self._terms.cloud} cannot be asked: {error}"
            )
        for master in ledger.masters if ledger else ():
            if master.succeeds == silent.id and master.is_live:
                raise self._still_taking_over(master)
        _check_unlisted(ledger, self._terms.compute)
        return ""

    def _still_taking_over(self, successor: CloudInstance) -> NoAnswerError:
        deployment = self._state.read()
        assert deployment
        if time.time() - successor.launched < deployment.config.timeouts.launch_s + NOTICE_S:
            reclaimed = f"{successor.succeeds}, which {self._terms.compute} reclaimed"
            return HandoverError(f"{successor.id} follows {reclaimed}")
        return NoAnswerError(
            f"{self._terms.compute} reclaimed the master, and its successor, {successor.id}, "
            "has not taken over within timeouts.launch. To go on: fab launch"
        )


class CloudHosting(HostedOnNode):
    _locator: CloudLocator

    def staleness(self) -> Stale | None:
        stale, final = super().staleness(), self._locator.final
        if stale and stale.can_collect and final.is_current:
            return replace(stale, is_ranking_final=True, unlisted=final.omitted)
        return stale


def _check_unlisted(ledger: Ledger | None, compute: str) -> None:
    if ledger and not ledger.stopped and time.time() < successor_may_hide_until(ledger):
        raise HandoverError(
            f"{compute} reclaimed the last one, and does not list its successor yet"
        )
