"""Which of the images that we name have no driver for which GPUs. No I/O."""

from __future__ import annotations

from clustertool.config.cluster_file import ClusterConfig
from clustertool.providers.cloud.base import Shortfall
from clustertool.providers.cloud.spec import ClusterSpec, InstanceType

_WITHOUT_DRIVERS = ("ubuntu", "amazon-linux")
# The PyTorch images have NVIDIA's open kernel modules, which need Turing or later. G4ad is AMD's.
_NOT_IN_PYTORCH = ("p2", "p3", "p3dn", "g2", "g3", "g3s", "g4ad")


def lacks_driver(image: str, kind: InstanceType) -> bool:
    """False if that is not known, as for an image's id."""
    is_left_out = image.startswith("pytorch") and kind.name.partition(".")[0] in _NOT_IN_PYTORCH
    return bool(kind.gpus) and (is_left_out or image.startswith(_WITHOUT_DRIVERS))


def missing_driver(spec: ClusterSpec, config: ClusterConfig, role: str) -> Shortfall | None:
    """It is total if it is certain that the role's types would not work."""
    is_master = role == "master"
    names = [kind.name for kind in spec.shape(role).types if lacks_driver(spec.image, kind)]
    if not names or (config.master.slots == 0 if is_master else not spec.count):
        return None
    lack = f"The image `{spec.image}` has no driver for the GPUs of {', '.join(names)}."
    if config.setup or (config.master if is_master else config.workers).setup:
        return Shortfall(
            f"{lack} Unless `setup` installs one, such a {role} takes no trials.", False
        )
    return Shortfall(
        f"{lack} Change `aws.image` or the types, or install a driver in `setup`.", True
    )
