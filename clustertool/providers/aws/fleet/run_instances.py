"""RunInstances: the request, and sending it within AWS's rates."""

from __future__ import annotations

import time
from typing import Any

from clustertool.config.cloud import SPOT
from clustertool.providers.aws.api import Api
from clustertool.providers.aws.fleet.instances import read_instance
from clustertool.providers.aws.names import tag_list, tags_of
from clustertool.providers.cloud.fleet.offers import Offer
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.spec import ClusterSpec

FEWEST_AT_ONCE, MOST_AT_ONCE = 50, 500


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


class RunInstances:
    def __init__(self, api: Api) -> None:
        self._api = api
        # AWS allows 5 requests and then 2 a second, to the whole account.
        self._requests, self._instances = TokenBucket(3, 1.5), TokenBucket(1000, 2)

    def room_for(self, wanted: int) -> int:
        """How many AWS's rate allows now. 0, rather than a trickle that fills the whole turn."""
        left = int(self._instances.left(time.monotonic()))
        return min(wanted, left) if left >= min(wanted, FEWEST_AT_ONCE) else 0

    def send(self, request: dict[str, Any]) -> list[CloudInstance]:
        time.sleep(self._requests.delay_s(1, time.monotonic()))
        started = self._api.call("ec2:RunInstances", **request)["Instances"]
        self._instances.delay_s(len(started), time.monotonic())
        return [read_instance(one, tags_of(request["TagSpecifications"][0])) for one in started]


def launch_request(
    spec: ClusterSpec, offer: Offer, role: str, count: int, tags: dict[str, str]
) -> dict[str, Any]:
    is_spot = offer.market == SPOT
    shape, image = spec.shape(role), spec.images[offer.type.architecture]
    tagged = ["instance", "volume", "network-interface", *["spot-instances-request"] * is_spot]
    disk = {"VolumeSize": shape.disk_gb, "VolumeType": "gp3", "Encrypted": True}
    request: dict[str, Any] = {
        "ImageId": image.id,
        "InstanceType": offer.type.name,
        "MinCount": 1,
        "MaxCount": min(count, MOST_AT_ONCE),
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
        "TagSpecifications": [{"ResourceType": kind, "Tags": tag_list(tags)} for kind in tagged],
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
