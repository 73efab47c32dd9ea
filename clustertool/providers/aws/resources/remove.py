"""Remove what carries one cluster's tags, until AWS itself says that nothing is left."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator

from clustertool.providers.aws.api import Api, AwsError, batches, where
from clustertool.providers.aws.resources import efs, security_groups
from clustertool.providers.aws.resources.roles import remove_role
from clustertool.providers.aws.resources.ssm import SecretStore
from clustertool.providers.cloud.fleet.instances import InstanceTracker
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.util.waiting import rounds

IN_USE_S = 120.0  # a group can stay in use for a while after its last user has gone
_GONE = r"NotFound"
_IN_USE = ("DependencyViolation", "FileSystemInUse", "DeleteConflict", "VolumeInUse")


class Removal:
    def __init__(
        self,
        api: Api,
        identity: ClusterIdentity,
        tracker: InstanceTracker,
        named_file_systems: Collection[str],
        used_file_systems: Collection[str],
        roles: Collection[str],
        delete_storage: bool,
    ) -> None:
        """`named_file_systems` are the user's: they may hold mount targets of ours, and stay.

        So may the `used_file_systems`, which an earlier file may have named.
        """
        self._used = used_file_systems
        self._api, self._identity, self._tracker = api, identity, tracker
        self._named, self._roles, self._delete_storage = named_file_systems, roles, delete_storage
        self._left: dict[str, str] = {}
        self._is_moving = False  # something is on its way out, and only needs time
        self._is_in_use = False

    def run(
        self, limit_s: float, when_stopped: Callable[[], None], watch_until: float = 0
    ) -> dict[str, str]:
        """Returns the leftovers, with their causes. `when_stopped` comes before SSM is cleared.

        Up to `watch_until`, an instance that no one knows of may yet turn up in the listings.
        """
        clean_rounds, blocked_since = 0, None
        for _ in rounds(limit_s, longest_pause_s=3):
            self._round()
            clean_rounds = 0 if self._left or time.time() < watch_until else clean_rounds + 1
            blocked_since = None if self._is_moving else blocked_since or time.monotonic()
            patience_s = min(IN_USE_S, limit_s) if self._is_in_use else 0
            is_stuck = (
                self._left and blocked_since and time.monotonic() - blocked_since >= patience_s
            )
            if clean_rounds == 2 or is_stuck:  # twice, because listings lag
                break
        secret_store = SecretStore(self._api, self._identity)
        with self._noting("SSM parameters"):
            when_stopped()
            secret_store.delete_secrets() if self._left else secret_store.delete()
            for name in () if self._left else secret_store.names():
                self._left[name] = "it is still there"
        return self._left

    def _round(self) -> None:
        self._left, self._is_moving, self._is_in_use = {}, False, False
        self._cancel_spot_requests()
        self._terminate()
        if self._left:
            return  # the rest is what a living instance needs, in order to be reached or to end
        for remove in (self._volumes, self._storage, self._groups, self._key_pairs, self._profiles):
            remove()

    def _cancel_spot_requests(self) -> None:
        """First, because a persistent one would start another instance."""
        with self._noting("spot requests"):
            filters = where(*self._identity.filters, ("state", ["open", "active", "disabled"]))
            found = self._api.all(
                "ec2:DescribeSpotInstanceRequests", "SpotInstanceRequests", Filters=filters
            )
            ids = [request["SpotInstanceRequestId"] for request in found]
            for batch in batches(ids, 500):
                self._api.call("ec2:CancelSpotInstanceRequests", SpotInstanceRequestIds=batch)
            self._going(ids, "the spot request is still open")

    def _terminate(self) -> None:
        tracker = self._tracker
        with self._noting("instances"):
            with contextlib.suppress(AwsError):
                tracker.launcher.settle()
            with self._noting("instances"):  # those that are known are ended all the same
                tracker.refresh()
            refusal = None
            for role in ("master", "worker"):  # the master first, or it would replace the others
                try:
                    tracker.terminate(
                        [m.id for m in tracker.machines() if m.role == role and not m.is_ending]
                    )
                except AwsError as error:
                    refusal = error
            for machine in tracker.machines():
                label = f"{machine.id} ({machine.name})"
                if refusal and not machine.is_ending:
                    self._left[label] = f"it still runs, and bills: {refusal}"
                    self._is_moving |= refusal.may_pass
                elif machine.state != "terminated":
                    self._going([label], f"it is still {machine.state}")

    def _volumes(self) -> None:
        with self._noting("volumes"):
            filters = where(*self._identity.filters)
            for volume in self._api.all("ec2:DescribeVolumes", "Volumes", Filters=filters):
                if volume["State"] not in ("deleting", "deleted"):
                    self._delete(
                        volume["VolumeId"], "ec2:DeleteVolume", VolumeId=volume["VolumeId"]
                    )

    def _storage(self) -> None:
        with self._noting("EFS"):
            ours = efs.our_file_system(self._api, self._identity)
            own_id = ours["FileSystemId"] if ours else None
            marks = {
                g["GroupId"]
                for g in security_groups.find_groups(self._api, self._identity).values()
            }
            before = len(self._left)
            for system in {*self._named, *self._used, own_id} - {None}:
                for target in efs.mount_targets(self._api, str(system)):
                    name = target["MountTargetId"]
                    if target["LifeCycleState"] == "deleting":
                        self._going([name], "the mount target is still being deleted")
                    elif target["LifeCycleState"] == "creating":
                        self._going([name], "the mount target is still being made")
                    elif marks & set(efs.groups_of(self._api, target)):
                        self._delete(
                            name, "elasticfilesystem:DeleteMountTarget", MountTargetId=name
                        )
            is_doomed = self._delete_storage and own_id not in self._named
            if ours and is_doomed and len(self._left) == before:
                if ours["LifeCycleState"] in ("creating", "deleting"):
                    self._going([str(own_id)], f"it is still {ours['LifeCycleState']}")
                else:
                    action = "elasticfilesystem:DeleteFileSystem"
                    self._delete(str(own_id), action, FileSystemId=own_id)

    def _groups(self) -> None:
        with self._noting("security groups"):
            found = security_groups.find_groups(self._api, self._identity)
            for name in sorted(found, key=len, reverse=True):  # the NFS group names the other
                group = found[name]["GroupId"]
                self._delete(group, "ec2:DeleteSecurityGroup", GroupId=group)

    def _key_pairs(self) -> None:
        with self._noting("key pairs"):
            filters = where(*self._identity.filters)
            for pair in self._api.call("ec2:DescribeKeyPairs", Filters=filters)["KeyPairs"]:
                self._delete(pair["KeyName"], "ec2:DeleteKeyPair", KeyName=pair["KeyName"])

    def _profiles(self) -> None:
        for role in ("master", "worker"):
            name = self._identity.resource(role)
            with self._noting(name, may_be_denied=role not in self._roles):
                if remove_role(self._api, self._identity, role):
                    self._going([name], "the IAM role is still there")

    def _delete(self, name: str, action: str, **parameters: object) -> None:
        with self._noting(name):
            self._api.attempt(action, _GONE, **parameters)
            self._going([name], "it is still there")

    def _going(self, names: list[str], text: str) -> None:
        self._left |= dict.fromkeys(names, text)
        self._is_moving |= bool(names)

    @contextlib.contextmanager
    def _noting(self, name: str, may_be_denied: bool = False) -> Iterator[None]:
        """One failure must not spare the rest."""
        try:
            yield
        except AwsError as error:
            if not (may_be_denied and error.is_denial):
                self._left[name] = str(error)
                self._is_in_use |= error.code in _IN_USE or error.may_pass
