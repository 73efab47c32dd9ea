"""Start instances, and never twice for one wish.

A request is written to disk, with its idempotency token, before it is sent. Until its answer is on
disk too, nothing else is started, and whoever comes next sends the same request again.
"""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from clustertool.model.node import role_of
from clustertool.providers.cloud.base import Cloud, StartRequest
from clustertool.providers.cloud.errors import NEW_RESOURCE_S, CloudError, Failure
from clustertool.providers.cloud.fleet.offers import Offer
from clustertool.providers.cloud.fleet.user_data import user_data
from clustertool.providers.cloud.instance import CONSISTENT_S, CloudInstance
from clustertool.providers.cloud.keys import Keys
from clustertool.providers.cloud.master.failover.bootstrap import bootstrap
from clustertool.providers.cloud.master.settings import Summons
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.providers.cloud.tags import MasterStart, instance_tags
from clustertool.supervisor.hosting.install import kit_digest, supervisor_folder
from clustertool.util.files import write_atomically
from clustertool.util.waiting import rounds

NEW_RIGHTS_S = 40.0
REQUEST_FILE = "order.json"
_FINAL = (Failure.NO_CAPACITY, Failure.OVER_QUOTA, Failure.NOT_KNOWN_YET, Failure.INVALID)


class InstanceLauncher:
    def __init__(
        self, cloud: Cloud, folder: Path | None, keep: Callable[[list[CloudInstance]], None]
    ) -> None:
        """`keep` puts what was started on disk."""
        self._cloud = cloud
        self._folder = folder
        self._keep = keep
        self._rights_known_at = 0.0

    @property
    def _request_file(self) -> Path:
        assert self._folder
        return self._folder / REQUEST_FILE

    def expect_new_rights(self) -> None:
        """A policy may just have been changed, and the old one holds for some seconds."""
        self._rights_known_at = time.monotonic() + NEW_RIGHTS_S

    def settle(self) -> None:
        """Learn the fate of a request that was never answered."""
        if not self._folder:
            return
        try:
            age_s = time.time() - self._request_file.stat().st_mtime
        except FileNotFoundError:
            return
        if age_s > 2 * CONSISTENT_S:  # what it started, if anything, is in the listings by now
            self._request_file.unlink()
            return
        try:
            self._send(json.loads(self._request_file.read_bytes()), was_sent=True)
        except CloudError:
            if self._request_file.exists():
                raise

    def start(
        self,
        spec: ClusterSpec,
        keys: Keys,
        offer: Offer,
        ranks: list[int],
        deadline: float,
        master: MasterStart | None,
    ) -> None:
        """As many of `ranks` as there is room for."""
        self.settle()
        token = secrets.token_hex(16)
        own = ""
        if master and master.deployment:
            folder = supervisor_folder(master.deployment)
            summons = Summons(
                region=spec.region, identity=spec.identity, token=token, folder=folder
            )
            assert self._folder
            export, kit = spec.exports[offer.subnet.zone], kit_digest(self._folder)
            own = bootstrap(master.deployment, export, summons, kit)
        boot = user_data(
            spec.user, keys.public, keys.boot_key(token), spec.limits.orphan_after_s, deadline, own
        )
        tags = instance_tags(spec, offer, ranks[0], master)
        request = self._cloud.start_request(spec, offer, role_of(ranks[0]), len(ranks), tags, boot)
        request[self._cloud.token_key] = token
        write_atomically(self._request_file, json.dumps(request).encode(), mode=0o600)
        self._send(request, was_sent=False)

    def _send(self, request: StartRequest, was_sent: bool) -> None:
        for _ in rounds(NEW_RESOURCE_S, longest_pause_s=10):
            try:
                started = self._cloud.start(request)
            except CloudError as error:
                last = error
                was_sent |= error.may_pass
                is_early = error.is_denial and time.monotonic() < self._rights_known_at
                if not (error.may_pass or is_early or error.failure is Failure.NOT_KNOWN_YET):
                    break
            else:
                self._keep(started)
                self._request_file.unlink(missing_ok=True)
                return
        if last.failure in _FINAL or not was_sent:  # so nothing was started
            self._request_file.unlink(missing_ok=True)
        raise last
