"""One pass at removing what carries a cluster's tags, other than instances and secrets."""

from __future__ import annotations

from clustertool.config.cluster_file import ClusterConfig
from clustertool.providers.aws.api import Api, batches, where
from clustertool.providers.aws.names import resource_name, tag_filters
from clustertool.providers.aws.resources import efs, security_groups
from clustertool.providers.aws.resources.roles import remove_role
from clustertool.providers.cloud.shutdown.leftovers import Leftovers
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec

_GONE = r"NotFound"


class Removal:
    def __init__(self, api: Api, identity: ClusterIdentity, leftovers: Leftovers) -> None:
        self._api, self._identity, self._left = api, identity, leftovers

    def remove_resources(
        self, config: ClusterConfig, spec: ClusterSpec | None, delete_storage: bool
    ) -> None:
        assert config.cloud
        named = config.file_system if config.file_system != "create" else None
        self._volumes()
        self._storage(named, spec.file_system if spec else None, delete_storage)
        self._groups()
        self._key_pairs()
        self._profile("master", is_made=not config.cloud.instance_profile)
        self._profile("worker", is_made=bool(config.cloud.policies))

    def cancel_spot_requests(self) -> None:
        """A persistent one would start another instance."""
        with self._left.noting("spot requests"):
            filters = where(*tag_filters(self._identity), ("state", ["open", "active", "disabled"]))
            found = self._api.all(
                "ec2:DescribeSpotInstanceRequests", "SpotInstanceRequests", Filters=filters
            )
            ids = [request["SpotInstanceRequestId"] for request in found]
            for batch in batches(ids, 500):
                self._api.call("ec2:CancelSpotInstanceRequests", SpotInstanceRequestIds=batch)
            self._left.going(ids, "the spot request is still open")

    def _volumes(self) -> None:
        with self._left.noting("volumes"):
            filters = where(*tag_filters(self._identity))
            for volume in self._api.all("ec2:DescribeVolumes", "Volumes", Filters=filters):
                if volume["State"] not in ("deleting", "deleted"):
                    self._delete(
                        volume["VolumeId"], "ec2:DeleteVolume", VolumeId=volume["VolumeId"]
                    )

    def _storage(self, named: str | None, used: str | None, delete_storage: bool) -> None:
        """The user's `named` file system stays, but may hold mount targets of ours.

        So may the one that was `used`, which an earlier file may have named.
        """
        with self._left.noting("EFS"):
            ours = efs.our_file_system(self._api, self._identity)
            own_id = ours["FileSystemId"] if ours else None
            marks = {
                g["GroupId"]
                for g in security_groups.find_groups(self._api, self._identity).values()
            }
            before = len(self._left.causes)
            for system in filter(None, {named, used, own_id}):
                for target in efs.mount_targets(self._api, system):
                    name = target["MountTargetId"]
                    if target["LifeCycleState"] == "deleting":
                        self._left.going([name], "the mount target is still being deleted")
                    elif target["LifeCycleState"] == "creating":
                        self._left.going([name], "the mount target is still being made")
                    elif marks & set(efs.groups_of(self._api, target)):
                        self._delete(
                            name, "elasticfilesystem:DeleteMountTarget", MountTargetId=name
                        )
            is_doomed = delete_storage and own_id != named
            if ours and is_doomed and len(self._left.causes) == before:
                if ours["LifeCycleState"] in ("creating", "deleting"):
                    self._left.going([str(own_id)], f"it is still {ours['LifeCycleState']}")
                else:
                    action = "elasticfilesystem:DeleteFileSystem"
                    self._delete(str(own_id), action, FileSystemId=own_id)

    def _groups(self) -> None:
        with self._left.noting("security groups"):
            found = security_groups.find_groups(self._api, self._identity)
            for name in sorted(found, key=len, reverse=True):  # the NFS group names the other
                group = found[name]["GroupId"]
                self._delete(group, "ec2:DeleteSecurityGroup", GroupId=group)

    def _key_pairs(self) -> None:
        with self._left.noting("key pairs"):
            filters = where(*tag_filters(self._identity))
            for pair in self._api.call("ec2:DescribeKeyPairs", Filters=filters)["KeyPairs"]:
                self._delete(pair["KeyName"], "ec2:DeleteKeyPair", KeyName=pair["KeyName"])

    def _profile(self, role: str, is_made: bool) -> None:
        name = resource_name(self._identity, role)
        with self._left.noting(name, may_be_denied=not is_made):
            if remove_role(self._api, self._identity, role):
                self._left.going([name], "the IAM role is still there")

    def _delete(self, name: str, action: str, **parameters: object) -> None:
        with self._left.noting(name):
            self._api.attempt(action, _GONE, **parameters)
            self._left.going([name], "it is still there")
