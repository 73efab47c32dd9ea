"""The user's side of one cluster in AWS: which one it is, and what this machine knows of it."""

from __future__ import annotations

import functools
import shutil
import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, InputError
from clustertool.providers.aws.api import Api
from clustertool.providers.aws.resources import tags
from clustertool.providers.aws.resources.ssm import Vault
from clustertool.providers.aws.resources.tags import Caller, Found
from clustertool.providers.cloud.fleet.instances import Census
from clustertool.providers.cloud.instance import Machine
from clustertool.providers.cloud.keys import Keys, Route
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.spec import Identity, Site
from clustertool.providers.cloud.waiting import CONSISTENT_S
from clustertool.store.cluster_state import FORMAT, StateFolder, read_stored
from clustertool.store.origin import origin_of
from clustertool.util.files import write_atomically


class Notes(Struct, frozen=True, kw_only=True):
    """A cache: all but `bill`, `is_current` and `signers` can be had from AWS again."""

    format: int = FORMAT
    account: str
    region: str
    identity: Identity
    site: Site | None = None
    master: Machine | None = None
    is_current: bool = True  # the store here holds all that the last master knew
    edits: int = 0  # a copy that was written to here cannot be brought up to date, only replaced
    bill: Ledger | None = None  # as it stood at the last `shutdown`
    signers: tuple[str, ...] = ()  # of the backup, the latest last


def notes_in(state: StateFolder) -> Notes | None:
    return read_stored(state.path / "aws.json", Notes)


class Account:
    def __init__(self, config: ClusterConfig, state: StateFolder) -> None:
        assert config.aws
        self.options = config.aws
        self.route = Route(bool(config.aws.bastion), config.aws.bastion, config.ssh.config)
        self._config = config
        self._state = state

    @property
    def notes(self) -> Notes | None:
        return notes_in(self._state)

    @property
    def identity(self) -> Identity:
        assert self.notes
        return self.notes.identity

    @property
    def is_launched(self) -> bool:
        deployment = self._state.read()
        return bool(deployment and deployment.launched and self.notes)

    @functools.cached_property
    def api(self) -> Api:
        """A running cluster stays where it is, whatever its file says now."""
        region = self.notes.region if self.notes and self.is_launched else self.options.region
        api = Api(region, self.options.profile)
        if not api.region:
            raise InputError(
                f"{self._config.file}: no region is set. Add: aws: {{region: us-west-2}}"
            )
        return api

    @functools.cached_property
    def caller(self) -> Caller:
        caller, notes = tags.who_am_i(self.api), self.notes
        if notes and self.is_launched and notes.account != caller.account:
            raise InputError(
                f"`{self._config.name}` runs in the AWS account {notes.account}, but these "
                f"credentials are for {caller.account}. Set AWS_PROFILE or `aws.profile`."
            )
        return caller

    @property
    def vault(self) -> Vault:
        return Vault(self.api, self.identity, self.options.tags)

    def census(self) -> Census:
        return Census(self.api, self.identity, self._folder)

    def keys(self, text: str | None = None) -> Keys:
        """`text` is the cluster's key as SSM has it now."""
        if text is None and not Keys.are_in(self._folder / "keys"):
            text = self.vault.key()
            if text is None:
                raise ClusterToolError("The cluster's key is gone from SSM. Run: fab shutdown")
        return Keys(self._folder / "keys", text)

    def find(self) -> tuple[Found | None, list[Found]]:
        """Ours, and the others of the same name. It changes nothing."""
        owner, notes = self.caller.owner, self.notes
        found = tags.find_clusters(self.api, self._config.name)
        # While it is launched from here it is that one, although AWS may not list it yet.
        owner = "" if self.is_launched else owner
        ours = tags.choose_ours(found, notes.identity.id if notes else None, owner)
        return ours, [other for other in found if other is not ours]

    def identity_for(self, ours: Found | None) -> Identity:
        if ours or self.is_launched:
            return ours.identity if ours else self.identity
        known = self._state.read_or_create(self._config)
        return Identity(self._config.name, known.id, self.caller.owner)

    def bind(self, identity: Identity, launched: bool) -> None:
        """From now on, the cluster of this name on this machine is that one."""
        notes, place = self.notes, (self.caller.account, self.api.region, identity.id)
        deployment = self._state.read_or_create(self._config)
        if not notes or (notes.account, notes.region, notes.identity.id) != place:
            self.forget_instances()
            is_new = deployment.id == identity.id
            self.keep(
                Notes(account=place[0], region=place[1], identity=identity, is_current=is_new)
            )
        deployment.origin = origin_of(self._config)
        self._state.write(
            replace(deployment, id=identity.id, config=self._config, launched=launched)
        )

    def note(self, **fields: Any) -> None:
        notes = self.notes
        assert notes
        if (changed := replace(notes, **fields)) != notes:
            self.keep(changed)

    def live_master(self, ledger: Ledger | None = None) -> Machine | None:
        assert self.notes
        known, _ = self.notes.master, self.caller
        listed = tags.list_machines(self.api, self.identity)
        ids = {machine.id for machine in listed}
        for new in filter(None, [known, *(ledger.masters if ledger else ())]):
            if new.id not in ids and time.time() - new.launched < CONSISTENT_S:
                listed.append(new)
        masters = [machine for machine in listed if not machine.rank and machine.is_live]
        # Of two, the older generation acts until it is gone.
        master = min(masters, key=lambda m: (m.generation, m.id), default=None)
        if master and (not known or master.id != known.id):
            self.keys(self.vault.key())  # someone may have shut it down and launched it again
        if master or known:
            self.note(master=master)
        return master

    def disconnect(self) -> None:
        """The next call goes to the region that the file names now."""
        self.__dict__.pop("api", None)

    def forget_instances(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _folder(self) -> Path:
        return self._state.path / "aws"

    def keep(self, notes: Notes) -> None:
        write_atomically(self._state.path / "aws.json", msgspec.json.encode(notes))
