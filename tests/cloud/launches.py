"""RunInstances: what AWS refuses, and how many instances it gives."""

import base64
import copy

from moto.ec2.models.instance_types import INSTANCE_TYPES

from tests.cloud import iam
from tests.cloud.environment import ACCOUNT
from tests.cloud.images import find_images
from tests.cloud.instances import Instance, Launch
from tests.cloud.listings import new_id, pick
from tests.cloud.market import family, vcpus
from tests.cloud.wire import Refusal, handles


@handles("ec2:RunInstances")
def run_instances(cloud, region, call):
    params = call.params
    subnet = _subnet(region, params)
    # With a subnet, a token holds in one zone only: in another, it launches again.
    token = (params.get("ClientToken"), subnet["AvailabilityZone"])
    if token[0] and token in region.launches and not params.get("DryRun"):
        earlier, reply = region.launches[token]
        if earlier != params:
            raise Refusal(
                "IdempotentParameterMismatch",
                "Arguments on this idempotent request are inconsistent with arguments used in "
                "previous request(s).",
            )
        return reply

    launch = _validated(cloud, region, call, subnet)
    call.stop_if_dry_run()
    if launch.market == "spot":
        iam.ensure_spot_role(cloud, call.caller)
    count = _count(cloud, region, launch)
    instances = [Instance(cloud, region, launch, index) for index in range(count)]
    reply = {"ReservationId": launch.reservation, "OwnerId": ACCOUNT}
    reply["Instances"] = copy.deepcopy([instance.describe("pending") for instance in instances])
    for each in reply["Instances"]:  # AWS assigns these after it has answered
        each.update(PublicIpAddress=None, BlockDeviceMappings=[])
    region.launches[token] = params, reply
    for instance in instances:
        region.instances[instance.id] = instance
        cloud.start(instance, call)
    return reply


def interface_of(params):
    """The network settings, wherever the request has them."""
    return (params.get("NetworkInterfaces") or [{}])[0] or {
        "SubnetId": params.get("SubnetId"),
        "Groups": params.get("SecurityGroupIds", []),
    }


def _subnet(region, params):
    subnets = region.subnets()
    if id := interface_of(params).get("SubnetId"):
        return pick(subnets, [id], "InvalidSubnetID.NotFound", "subnet ID")[0]
    zone = params.get("Placement", {}).get("AvailabilityZone", region.zones[0])
    for subnet in subnets.values():
        if subnet["DefaultForAz"] and subnet["AvailabilityZone"] == zone:
            return subnet
    raise Refusal("VPCIdNotSpecified", "No default VPC for this user")


def _validated(cloud, region, call, subnet):
    params, interface = call.params, interface_of(call.params)
    type, zone = params.get("InstanceType", "m1.small"), subnet["AvailabilityZone"]
    market = params.get("InstanceMarketOptions", {}).get("MarketType", "on-demand")
    _check_request(params, market)
    user_data = base64.b64decode(params.get("UserData", ""))
    if len(user_data) > 16384:
        raise Refusal("InvalidParameterValue", "User data is limited to 16384 bytes")
    (image,) = find_images(region, [params["ImageId"]])
    if type not in INSTANCE_TYPES:
        raise Refusal("InvalidParameterValue", f"Invalid value '{type}' for InstanceType.")
    architectures = INSTANCE_TYPES[type]["ProcessorInfo"]["SupportedArchitectures"]
    if image.arch not in architectures:
        raise Refusal(
            "InvalidParameterValue",
            f"The architecture '{','.join(architectures)}' of the specified instance type does "
            f"not match the architecture '{image.arch}' of the specified AMI.",
        )
    if not cloud.market.offers(type, zone):
        raise Refusal(
            "Unsupported",
            f"Your requested instance type ({type}) is not supported in your requested "
            f"Availability Zone ({zone}).",
        )
    groups = interface.get("Groups") or [region.default_group(subnet["VpcId"])]
    for group in pick(region.groups(), groups, "InvalidGroup.NotFound", "security group"):
        if group["VpcId"] != subnet["VpcId"]:
            raise Refusal(
                "InvalidParameter",
                f"Security group {group['GroupId']} and subnet {subnet['SubnetId']} belong to "
                "different networks.",
            )
    public_key = ""
    if name := params.get("KeyName"):
        pick(region.key_pairs(), [name], "InvalidKeyPair.NotFound", "key pair")
        public_key = region.backend.key_pairs[name].material_public
    return Launch(
        params=params,
        reservation=new_id("r"),
        type=type,
        market=market,
        image=image,
        subnet=subnet,
        groups=groups,
        public=interface.get("AssociatePublicIpAddress", subnet["MapPublicIpOnLaunch"]),
        public_key=public_key.decode() if isinstance(public_key, bytes) else public_key,
        user_data=user_data,
        disks=_disks(params, image),
        profile=iam.profile_for_launch(cloud, call),
    )


def _check_request(params, market):
    if params.get("NetworkInterfaces") and params.keys() & {
        "SecurityGroupIds",
        "SecurityGroups",
        "SubnetId",
    }:
        raise Refusal(
            "InvalidParameterCombination",
            "Network interfaces and an instance-level subnet ID or security groups may not be "
            "specified on the same request",
        )
    if not 1 <= params["MinCount"] <= params["MaxCount"]:
        raise Refusal("InvalidParameterValue", "Invalid minCount or maxCount")
    if len(params.get("ClientToken", "")) > 64:
        raise Refusal("InvalidParameterValue", "The client token is longer than 64 characters")
    spot = params.get("InstanceMarketOptions", {}).get("SpotOptions", {})
    assert spot.get("SpotInstanceType") != "persistent", "persistent requests are not emulated"
    kinds = ["instance", "volume", "network-interface"]
    kinds += ["spot-instances-request"] if market == "spot" else []
    for specification in params.get("TagSpecifications", []):
        kind, tags = specification["ResourceType"], specification.get("Tags", [])
        if kind not in kinds:
            raise Refusal(
                "InvalidParameterValue",
                f"'{kind}' is not a valid taggable resource type for this operation.",
            )
        if not 0 < len({tag["Key"] for tag in tags}) == len(tags) <= 50 or any(
            len(tag["Key"]) > 128 or len(tag.get("Value", "")) > 256 or tag["Key"][:4] == "aws:"
            for tag in tags
        ):
            raise Refusal("InvalidParameterValue", f"The tags for '{kind}' are not valid")


def _disks(params, image):
    """By device. A mapping with another name than the image's root adds a second disk."""
    root = {"VolumeSize": image.size, "DeleteOnTermination": True}
    mappings = params.get("BlockDeviceMappings", [])
    disks = {each["DeviceName"]: each["Ebs"] for each in mappings if "Ebs" in each}
    root |= disks.pop(image.root_device, {})
    if root["VolumeSize"] < image.size:
        raise Refusal(
            "InvalidBlockDeviceMapping",
            f"Volume of size {root['VolumeSize']}GB is smaller than snapshot "
            f"'{image.id.replace('ami', 'snap')}', expect size>= {image.size}GB",
        )
    return {image.root_device: root, **disks}


def _count(cloud, region, launch):
    type, market, zone = launch.type, launch.market, launch.zone
    least, most = launch.params["MinCount"], launch.params["MaxCount"]
    limit = launch.params.get("InstanceMarketOptions", {}).get("SpotOptions", {}).get("MaxPrice")
    if limit and float(limit) < (price := cloud.market.price(type, zone, market) or 0):
        raise Refusal(
            "SpotMaxPriceTooLow",
            f"Your Spot request price of {limit} is lower than the minimum required Spot request "
            f"fulfillment price of {price}.",
        )

    quota = cloud.market.quotas[region.name, family(type), market]
    others = [other.launch for other in region.instances.values() if other.state == "running"]
    used = sum(
        vcpus(o.type) for o in others if (family(o.type), o.market) == (family(type), market)
    )
    room = (quota - used) // vcpus(type)
    most = min(most, room) if cloud.trims_to_quota or most <= room else 0
    if most < least and market == "spot":
        raise Refusal("MaxSpotInstanceCountExceeded", "Max spot instance count exceeded")
    if most < least:
        raise Refusal(
            "VcpuLimitExceeded",
            f"You have requested more vCPU capacity than your current vCPU limit of {quota} "
            "allows for the instance bucket that the specified instance type belongs to.",
        )

    if count := cloud.market.take(type, zone, market, least, most):
        return count
    raise Refusal(
        "InsufficientInstanceCapacity",
        f"We currently do not have sufficient {type} capacity in the Availability Zone you "
        f"requested ({zone}).",
    )
