"""Start instances, and never twice for one need.

A request is written to disk, with its idempotency token, before it is sent. Until its answer is on
disk too, nothing else is started, and whoever comes next sends the same request again.
"""

from __future__ import annotations

import json
import secrets
import time
from pathlib import Path

from clustertool.model.node import role_of
from clustertool.providers.cloud.base import Cloud, StartRequest
from clustertool.providers.cloud.errors import NEW_RESOURCE_S, CloudError, Failure
from clustertool.providers.cloud.fleet.actions import StartInstances
from clustertool.providers.cloud.fleet.user_data import user_data
from clustertool.providers.cloud.instance import CONSISTENT_S, CloudInstance
from clustertool.providers.cloud.keys import Keys
from clustertool.providers.cloud.master.failover.bootstrap import bootstrap
from clustertool.providers.cloud.master.settings import SuccessorSettings
from clustertool.providers.cloud.tags import instance_tags
from clustertool.supervisor.hosting.install import kit_digest, supervisor_folder
from clustertool.util.files import write_atomically
from clustertool.util.waiting import rounds

REQUEST_FILE = "order.json"
_FINAL = (Failure.NO_CAPACITY, Failure.OVER_QUOTA, Failure.NOT_KNOWN_YET, Failure.INVALID)


class InstanceLauncher:
    def __init__(self, cloud: Cloud, folder: Path) -> None:
        self._cloud, self._folder = cloud, folder
        self._request_file = folder / REQUEST_FILE

    def repeat_last_request(self) -> list[CloudInstance]:
        """Learn the fate of a request whose answer was never saved."""
        try:
            age_s = time.time() - self._request_file.stat().st_mtime
        except FileNotFoundError:
            return []
        if age_s > 2 * CONSISTENT_S:  # what it started, if anything, is in the listings by now
            self.forget_last_request()
            return []
        try:
            return self._send(json.loads(self._request_file.read_bytes()), was_sent=True)
        except CloudError:
            if self._request_file.exists():
                raise
        return []

    def forget_last_request(self) -> None:
        """Once what it started is on disk."""
        self._request_file.unlink(missing_ok=True)

    def start(self, action: StartInstances, keys: Keys) -> list[CloudInstance]:
        """As many of its ranks as there is room for. The last request must have been forgotten."""
        spec, offer, master = action.spec, action.offer, action.master
        if not (ranks := action.ranks[: self._cloud.room_to_start(len(action.ranks))]):
            return []
        token = secrets.token_hex(16)
        own = ""
        if master and master.deployment:
            folder = supervisor_folder(master.deployment)
            successor = SuccessorSettings(
                region=spec.region, identity=spec.identity, token=token, folder=folder
            )
            export, kit = spec.exports[offer.subnet.zone], kit_digest(self._folder)
            own = bootstrap(master.deployment, export, successor, kit)
        boot = user_data(
            spec.user,
            keys.public,
            keys.boot_key(token),
            spec.limits.orphan_after_s,
            action.deadline,
            own,
        )
        tags = instance_tags(spec, offer, ranks[0], master)
        request = self._cloud.start_request(spec, offer, role_of(ranks[0]), len(ranks), tags, boot)
        request[self._cloud.token_key] = token
        write_atomically(self._request_file, json.dumps(request).encode(), mode=0o600)
        return self._send(request, was_sent=False, rights_s=action.new_rights_s)

    def _send(
        self, request: StartRequest, was_sent: bool, rights_s: float = 0
    ) -> list[CloudInstance]:
        rights_known_at = time.monotonic() + rights_s
        for _ in rounds(NEW_RESOURCE_S, longest_pause_s=10):
            try:
                return self._cloud.start(request)
            except CloudError as error:
                last = error
                was_sent |= error.may_pass
                is_early = error.is_denial and time.monotonic() < rights_known_at
                if not (error.may_pass or is_early or error.failure is Failure.NOT_KNOWN_YET):
                    break
        if last.failure in _FINAL or not was_sent:  # so nothing was started
            self.forget_last_request()
        raise last
