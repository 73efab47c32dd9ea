"""The user's side of one rented cluster: which one it is, and what this machine knows of it."""

from __future__ import annotations

import contextlib
import functools
import shutil
import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.providers.cloud.base import Caller, Cloud
from clustertool.providers.cloud.clusters import FoundCluster, choose_ours
from clustertool.providers.cloud.fleet.instances import InstanceTracker
from clustertool.providers.cloud.instance import CONSISTENT_S, CloudInstance
from clustertool.providers.cloud.keys import Keys, Route
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.regions import (
    LastSeen,
    RegionSearch,
    caller_in,
    find_home,
    kept_in,
    search_regions,
)
from clustertool.providers.cloud.secret_store import SecretStore
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.providers.cloud.terms import Terms
from clustertool.store.cluster_state import FORMAT, StateFolder, read_stored
from clustertool.store.origin import origin_of
from clustertool.util.files import write_atomically


class ClusterCache(Struct, frozen=True, kw_only=True):
    """A cache: all but `bill`, `is_current` and `signers` can be had from the cloud again."""

    format: int = FORMAT
    account: str
    region: str
    identity: ClusterIdentity
    spec: ClusterSpec | None = field(default=None, name="site")
    master: CloudInstance | None = None
    is_current: bool = True  # the store here holds all that the last master knew
    edits: int = 0  # a copy that was written to here cannot be brought up to date, only replaced
    bill: Ledger | None = None  # as it stood at the last `shutdown`
    signers: tuple[str, ...] = ()  # of the backup, the latest last


def cache_file(state: StateFolder, provider: str) -> Path:
    return state.path / f"{provider}.json"


def read_cache(state: StateFolder, provider: str) -> ClusterCache | None:
    return read_stored(cache_file(state, provider), ClusterCache)


def last_seen(cache: ClusterCache | None, is_launched: bool) -> LastSeen | None:
    if not cache:
        return None
    is_deleted = not (is_launched or cache.spec) and cache.is_current  # as `shutdown` leaves it
    return LastSeen(cache.identity.id, cache.region, has_remains=not is_deleted)


def connect(cloud_type: type[Cloud], config: ClusterConfig, region: str | None) -> Cloud:
    assert config.cloud
    cloud = cloud_type(region, config.cloud.profile)
    if not cloud.region:
        example = f"{cloud.name}: {{region: {cloud.terms.example_region}}}"
        raise InputError(f"{config.file}: no region is set. Add: {example}")
    return cloud


def check_account(cache: ClusterCache, caller: Caller, terms: Terms) -> None:
    if cache.account != caller.account:
        raise InputError(
            f"`{cache.identity.name}` runs in the {terms.cloud} account {cache.account}, but these "
            f"credentials are for {caller.account}. {terms.choose_account}"
        )


class Account:
    def __init__(self, cloud_type: type[Cloud], config: ClusterConfig, state: StateFolder) -> None:
        assert config.cloud
        self.cloud_type, self.terms, self.options = cloud_type, cloud_type.terms, config.cloud
        self.route = Route(bool(config.cloud.bastion), config.cloud.bastion, config.ssh.config)
        self._config = config
        self._state = state
        self.searches: list[RegionSearch] = []  # the last that `find` made of a list of regions

    @property
    def cache(self) -> ClusterCache | None:
        return read_cache(self._state, self.cloud_type.name)

    @property
    def identity(self) -> ClusterIdentity:
        assert self.cache
        return self.cache.identity

    @property
    def is_launched(self) -> bool:
        deployment = self._state.read()
        return bool(deployment and deployment.launched and self.cache)

    @functools.cached_property
    def cloud(self) -> Cloud:
        """A running cluster stays where it is, whatever its file says now.

        With a list of regions, it is only the likeliest one until `find` has looked.
        """
        cache, regions = self.cache, self.options.regions
        if regions:
            return self.cloud_in(cache.region if cache else regions[0])
        region = cache.region if cache and self.is_launched else self.options.region
        return connect(self.cloud_type, self._config, region)

    def cloud_in(self, region: str) -> Cloud:
        return self._login.in_region(region)

    @functools.cached_property
    def _login(self) -> Cloud:
        """In none of the listed regions, since any of them may be disabled."""
        return self.cloud_type(None, self.options.profile)

    def go_to(self, region: str) -> None:
        """Later calls go there. Nothing is stored before `bind`."""
        if self.cloud.region != region:
            self.cloud = self.cloud_in(region)

    @functools.cached_property
    def caller(self) -> Caller:
        caller, cache = self.cloud.caller(), self.cache
        if cache and self.is_launched:
            check_account(cache, caller, self.terms)
        return caller

    @property
    def secret_store(self) -> SecretStore:
        return self.cloud.secret_store(self.identity, self.options.tags)

    def tracker(self) -> InstanceTracker:
        return InstanceTracker(self.cloud, self.identity, self._folder)

    def keys(self, text: str | None = None) -> Keys:
        """`text` is the cluster's key as the secret store has it now."""
        if text is None and not Keys.are_in(self._folder / "keys"):
            text = self.secret_store.required_key()
        return Keys(self._folder / "keys", text)

    def find(self) -> tuple[FoundCluster | None, list[FoundCluster]]:
        """Ours, and the others of the same name. It stores nothing.

        With a list of regions it goes to the one where ours is, and debris does not count.
        """
        if not self.options.regions:
            return self._find_here()
        if self.cache and self.is_launched:
            self.go_to(self.cache.region)
            ours, others = self._find_here()
            if ours and not ours.is_debris:
                return ours, others
        return self._find_anywhere()

    def _find_anywhere(self) -> tuple[FoundCluster | None, list[FoundCluster]]:
        cache = self.cache
        regions = [*([cache.region] if cache else ()), *self.options.regions]
        self.searches = search_regions(map(self.cloud_in, dict.fromkeys(regions)), self._config)
        self.caller = caller_in(self.searches)
        is_same_account = cache and cache.account == self.caller.account
        last = last_seen(cache if is_same_account else None, self.is_launched)
        ours = find_home(self._config.name, self.searches, last, self.caller.owner)
        self.go_to(ours.region if ours else next(s.region for s in self.searches if not s.problem))
        return ours, [one for s in self.searches for one in kept_in(s) if one is not ours]

    def _find_here(self) -> tuple[FoundCluster | None, list[FoundCluster]]:
        owner, cache = self.caller.owner, self.cache
        found = self.cloud.find_clusters(self._config.name)
        # While it is launched from here it is that one, although the cloud may not list it yet.
        owner = "" if self.is_launched else owner
        ours = choose_ours(found, cache.identity.id if cache else None, owner)
        return ours, [other for other in found if other is not ours]

    def identity_for(self, ours: FoundCluster | None) -> ClusterIdentity:
        if ours or self.is_launched:
            return ours.identity if ours else self.identity
        known = self._state.read_or_create(self._config)
        return ClusterIdentity(self._config.name, known.id, self.caller.owner)

    def bind(self, identity: ClusterIdentity, launched: bool) -> None:
        """From now on, the cluster of this name on this machine is that one."""
        cache, place = self.cache, (self.caller.account, self.cloud.region, identity.id)
        deployment = self._state.read_or_create(self._config)
        if not cache or (cache.account, cache.region, cache.identity.id) != place:
            self.forget_instances()
            is_new = deployment.id == identity.id
            self.keep(
                ClusterCache(
                    account=place[0], region=place[1], identity=identity, is_current=is_new
                )
            )
        deployment.origin = origin_of(self._config)
        self._state.write(
            replace(deployment, id=identity.id, config=self._config, launched=launched)
        )

    def update_cache(self, **fields: Any) -> None:
        cache = self.cache
        assert cache
        if (changed := replace(cache, **fields)) != cache:
            self.keep(changed)

    def live_master(self, ledger: Ledger | None = None) -> CloudInstance | None:
        assert self.cache
        known, _ = self.cache.master, self.caller
        listed = self.cloud.list_instances(self.identity)
        ids = {machine.id for machine in listed}
        for new in filter(None, [known, *(ledger.masters if ledger else ())]):
            if new.id not in ids and time.time() - new.launched < CONSISTENT_S:
                listed.append(new)
        masters = [machine for machine in listed if not machine.rank and machine.is_live]
        # Of two, the older generation acts until it is gone.
        master = min(masters, key=lambda m: (m.generation, m.id), default=None)
        if master and (not known or master.id != known.id):
            self.keys(
                self.secret_store.key()
            )  # someone may have shut it down and launched it again
        if master or known:
            with contextlib.suppress(OSError):  # it is only looked up again
                self.update_cache(master=master)
        return master

    def disconnect(self) -> None:
        """The next call goes to the region that the file names now."""
        if "cloud" in self.__dict__ and self.cloud.region != self.options.region:
            del self.cloud

    def forget_instances(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _folder(self) -> Path:
        return self._state.path / self.cloud_type.name

    def keep(self, cache: ClusterCache) -> None:
        write_atomically(cache_file(self._state, self.cloud_type.name), msgspec.json.encode(cache))
