"""From `aws.image` to an image for each architecture, and its login user."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from clustertool.errors import InputError
from clustertool.providers.aws.api import Api
from clustertool.providers.cloud.spec import Image

PYTORCH = "2.12"
UBUNTU = "24.04"
_UBUNTU_FROM_PYTORCH = {(2, 13): "26.04", (2, 8): "24.04", (0, 0): "22.04"}
_USERS = {
    "ubuntu": "ubuntu",
    r"amzn|amazon linux|al2023|rhel|suse": "ec2-user",
    "debian": "admin",
    "rocky": "rocky",
    "fedora": "fedora",
}


def parameter_of(image: str, architecture: str) -> str:
    """The SSM parameter that holds the newest image's id."""
    if image.startswith("ssm:"):
        return image.removeprefix("ssm:")
    family, _, version = image.partition("-")
    if family == "pytorch":
        version = version or PYTORCH
        number = tuple(map(int, version.split(".")))
        release = next(one for first, one in _UBUNTU_FROM_PYTORCH.items() if number >= first)
        name = f"oss-nvidia-driver-gpu-pytorch-{version}-ubuntu-{release}"
        return f"/aws/service/deeplearning/ami/{architecture}/{name}/latest/ami-id"
    if family == "ubuntu":
        debian_name = "amd64" if architecture == "x86_64" else architecture
        release, disk = version or UBUNTU, "gp2" if version == "22.04" else "gp3"
        path = f"{release}/stable/current/{debian_name}/hvm/ebs-{disk}/ami-id"
        return f"/aws/service/canonical/ubuntu/server/{path}"
    return f"/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-{architecture}"


def find_images(
    api: Api, image: str, architectures: Collection[str], pinned: dict[str, Image]
) -> tuple[dict[str, Image], str | None]:
    """`pinned` images are kept while they exist, so that a replacement matches the other nodes."""
    images, user = {}, None
    for architecture in sorted(architectures):
        described = architecture in pinned and _describe(api, pinned[architecture].id)
        described = described or _describe(api, _id_of(api, image, architecture))
        if not described:
            raise InputError(f"`aws.image`: your account sees no {image} in {api.region}.")
        if described["Architecture"] != architecture:
            raise InputError(
                f"`aws.image`: {image} is for {described['Architecture']}, but `instance_types` "
                f"has a type for {architecture}. Change one of them."
            )
        root = described["RootDeviceName"]
        disks = {d["DeviceName"]: d.get("Ebs", {}) for d in described["BlockDeviceMappings"]}
        size = disks.get(root, {}).get("VolumeSize", 8)
        images[architecture] = Image(described["ImageId"], root, size)
        words = f"{image} {described.get('Name', '')} {described.get('Description', '')}"
        user = user or login_user(words)
    return images, user


def login_user(description: str) -> str | None:
    return next((u for sign, u in _USERS.items() if re.search(sign, description, re.I)), None)


def _id_of(api: Api, image: str, architecture: str) -> str:
    if image.startswith("ami-"):
        return image
    name = parameter_of(image, architecture)
    reply = api.attempt("ssm:GetParameter", "ParameterNotFound", Name=name)
    if not reply:
        raise InputError(
            f"`aws.image`: {api.region} has no `{image}` for {architecture} (SSM has no {name}). "
            "Name another, as in pytorch-2.10 or ubuntu, or an image's id."
        )
    return str(reply["Parameter"]["Value"])


def _describe(api: Api, image_id: str) -> dict[str, Any] | None:
    reply = api.attempt("ec2:DescribeImages", "InvalidAMIID", ImageIds=[image_id])
    return next(iter(reply["Images"]), None) if reply else None
