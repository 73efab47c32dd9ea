"""RunInstances: within AWS's request rates, and never twice for one wish.

A request is written to disk, with its client token, before it is sent. Until its answer is on
disk too, nothing else is started, and whoever comes next sends the same request again.
"""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct

from clustertool.config.cloud import SPOT
from clustertool.model.node import role_of
from clustertool.providers.aws.api import Api, AwsError
from clustertool.providers.cloud import spec as tags
from clustertool.providers.cloud.fleet.offers import Offer
from clustertool.providers.cloud.fleet.user_data import user_data
from clustertool.providers.cloud.instance import CloudInstance, read_machine
from clustertool.providers.cloud.keys import Keys
from clustertool.providers.cloud.master.failover.bootstrap import bootstrap
from clustertool.providers.cloud.master.settings import Summons
from clustertool.providers.cloud.spec import ClusterSpec, tags_of
from clustertool.providers.cloud.waiting import CONSISTENT_S, NEW_RESOURCE_S
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.hosting.install import kit_digest, supervisor_folder
from clustertool.util.files import write_atomically
from clustertool.util.waiting import rounds

FEWEST_AT_ONCE, MOST_AT_ONCE = 50, 500
NEW_RIGHTS_S = 40.0
NO_CAPACITY = (
    *("InsufficientInstanceCapacity", "UnfulfillableCapacity", "InsufficientCapacity"),
    *("InsufficientFreeAddressesInSubnet", "Unsupported", "SpotMaxPriceTooLow"),
)
OVER_QUOTA = ("MaxSpotInstanceCountExceeded", "VcpuLimitExceeded", "InstanceLimitExceeded")
_TOO_NEW = ("InvalidGroup.NotFound", "InvalidSecurityGroupID.NotFound", "InvalidKeyPair.NotFound")


class MasterStart(Struct, frozen=True):
    """What only a master is started with."""

    generation: int
    succeeds: str = ""
    deployment: Deployment | None = None  # for a successor, which installs itself


class TokenBucket:
    """A token bucket like AWS's own."""

    def __init__(self, burst: float, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._full_at = 0.0

    def delay_s(self, amount: float, now: float) -> float:
        self._full_at = max(self._full_at, now) + amount / self._per_second
        return max(0.0, self._full_at - now - self._burst / self._per_second)

    def left(self, now: float) -> float:
        return self._burst - max(0.0, self._full_at - now) * self._per_second


class InstanceLauncher:
    def __init__(
        self, api: Api, folder: Path | None, keep: Callable[[list[CloudInstance]], None]
    ) -> None:
        """`keep` puts what was started on disk."""
        self._api = api
        self._folder = folder
        self._keep = keep
        # AWS allows 5 requests and then 2 a second, to the whole account.
        self._requests, self._instances = TokenBucket(3, 1.5), TokenBucket(1000, 2)
        self._rights_known_at = 0.0

    @property
    def _order(self) -> Path:
        assert self._folder
        return self._folder / "order.json"

    def expect_new_rights(self) -> None:
        """A policy may just have been changed, and EC2 goes by the old one for some seconds."""
        self._rights_known_at = time.monotonic() + NEW_RIGHTS_S

    def settle(self) -> None:
        """Learn the fate of a request that was never answered."""
        if not self._folder:
            return
        try:
            age_s = time.time() - self._order.stat().st_mtime
        except FileNotFoundError:
            return
        if age_s > 2 * CONSISTENT_S:  # what it started, if anything, is in the listings by now
            self._order.unlink()
            return
        try:
            self._send(json.loads(self._order.read_bytes()), was_sent=True)
        except AwsError:
            if self._order.exists():
                raise

    def room_for(self, wanted: int) -> int:
        """How many AWS's rate allows now. 0, rather than a trickle that fills the whole turn."""
        left = int(self._instances.left(time.monotonic()))
        return min(wanted, left) if left >= min(wanted, FEWEST_AT_ONCE) else 0

    def start(
        self,
        spec: ClusterSpec,
        keys: Keys,
        offer: Offer,
        ranks: list[int],
        deadline: float,
        term: MasterStart | None,
    ) -> None:
        """As many of `ranks` as there is room for."""
        self.settle()
        token = secrets.token_hex(16)
        own = ""
        if term and term.deployment:
            folder = supervisor_folder(term.deployment)
            summons = Summons(
                region=spec.region, identity=spec.identity, token=token, folder=folder
            )
            assert self._folder
            export, kit = spec.exports[offer.subnet.zone], kit_digest(self._folder)
            own = bootstrap(term.deployment, export, summons, kit)
        boot = user_data(
            spec.user, keys.public, keys.boot_key(token), spec.limits.orphan_after_s, deadline, own
        )
        request = launch_request(spec, offer, ranks, term) | {
            "ClientToken": token,
            "UserData": boot,
        }
        write_atomically(self._order, json.dumps(request).encode(), mode=0o600)
        self._send(request, was_sent=False)

    def _send(self, request: dict[str, Any], was_sent: bool) -> None:
        for _ in rounds(NEW_RESOURCE_S, longest_pause_s=10):
            time.sleep(self._requests.delay_s(1, time.monotonic()))
            try:
                reply = self._api.call("ec2:RunInstances", **request)
            except AwsError as error:
                failure = error
                was_sent |= error.may_pass
                is_early = error.is_denial and time.monotonic() < self._rights_known_at
                if not (error.may_pass or is_early or _is_too_new(error)):
                    break
            else:
                self._instances.delay_s(len(reply["Instances"]), time.monotonic())
                marks = tags_of(request["TagSpecifications"][0])
                self._keep([read_machine(one, marks) for one in reply["Instances"]])
                self._order.unlink(missing_ok=True)
                return
        is_answer = failure.code in NO_CAPACITY + OVER_QUOTA or failure.code.startswith(
            ("Idempotent", "Invalid")
        )
        if is_answer or not was_sent:
            self._order.unlink(missing_ok=True)
        raise failure


def launch_request(
    spec: ClusterSpec, offer: Offer, ranks: list[int], term: MasterStart | None = None
) -> dict[str, Any]:
    role, is_spot = role_of(ranks[0]), offer.market == SPOT
    shape, image = spec.shape(role), spec.images[offer.type.architecture]
    prices = {tags.PRICE: offer.instance_usd, tags.EXTRAS: offer.extras_usd}
    marks = {
        "Name": f"{spec.identity.name} {role}",
        **spec.tags,
        tags.ROLE: role,
        tags.FIRST_RANK: str(ranks[0]),
        tags.USER: spec.user,
        tags.SHAPE: spec.version(role),
        **{name: f"{usd:.6f}" for name, usd in prices.items() if usd is not None},
    }
    if term:
        marks[tags.GENERATION] = str(term.generation)
        marks |= {tags.SUCCEEDS: term.succeeds} if term.succeeds else {}
    tagged = ["instance", "volume", "network-interface", *["spot-instances-request"] * is_spot]
    disk = {"VolumeSize": shape.disk_gb, "VolumeType": "gp3", "Encrypted": True}
    request: dict[str, Any] = {
        "ImageId": image.id,
        "InstanceType": offer.type.name,
        "MinCount": 1,
        "MaxCount": min(len(ranks), MOST_AT_ONCE),
        "BlockDeviceMappings": [
            {"DeviceName": image.root_device, "Ebs": {**disk, "DeleteOnTermination": True}}
        ],
        "NetworkInterfaces": [
            {
                "DeviceIndex": 0,
                "SubnetId": offer.subnet.id,
                "Groups": list(spec.groups),
                "AssociatePublicIpAddress": offer.subnet.public,
                "DeleteOnTermination": True,
            }
        ],
        # Two hops, so that a container on the node can use its role.
        "MetadataOptions": {
            "HttpEndpoint": "enabled",
            "HttpTokens": "required",
            "HttpPutResponseHopLimit": 2,
        },
        "TagSpecifications": [
            {"ResourceType": kind, "Tags": spec.identity.tags(marks)} for kind in tagged
        ],
    }
    if spec.key_pair:
        request["KeyName"] = spec.key_pair
    if shape.profile:
        request["IamInstanceProfile"] = {"Name": shape.profile}
    if offer.type.name.startswith(("t2.", "t3.", "t3a.", "t4g.")):
        request["CreditSpecification"] = {"CpuCredits": "standard"}  # else load costs extra
    if is_spot:
        options = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        if shape.machines.max_price:
            options["MaxPrice"] = f"{shape.machines.max_price:.6f}".rstrip("0").rstrip(".")
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": options}
    else:
        request["InstanceInitiatedShutdownBehavior"] = "terminate"
    return request


def _is_too_new(error: AwsError) -> bool:
    signs = ("Invalid IAM Instance Profile", "has no associated IAM Roles")
    return error.code in _TOO_NEW or any(sign in error.said for sign in signs)
