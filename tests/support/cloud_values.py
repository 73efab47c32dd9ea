"""Instance types, specs and instances, for the decisions that need no AWS."""

from clustertool.config.cloud import Limits, Machines
from clustertool.providers.cloud.fleet import health
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.spec import (
    ClusterIdentity,
    ClusterSpec,
    Image,
    InstanceType,
    RoleSpec,
    Subnet,
)

HOUR = 3600
G5 = InstanceType("g5", "x86_64", 4, 1, ("a", "b"), 1.0)
G6 = InstanceType("g6", "x86_64", 4, 1, ("a", "b"), 0.8)
M7 = InstanceType("m7", "x86_64", 2, 0, ("a", "b"), 0.1)


def spec_with(budget=None, **machines):
    return ClusterSpec(
        region="r",
        identity=ClusterIdentity("test", "1234", "user/alice"),
        tags={},
        network="vpc-1",
        subnets=(Subnet("subnet-a", "a", True), Subnet("subnet-b", "b", True)),
        image="ubuntu",
        images={"x86_64": Image("ami-1", "/dev/sda1", 8)},
        user="ubuntu",
        master=RoleSpec(Machines(), (M7,), 73),
        workers=RoleSpec(Machines(**machines), (G5, G6), 73),
        count=2,
        disk_usd_per_gb_month=0.1,
        limits=Limits(budget_usd=budget),
        boot_s=900,
    )


def machine(rank=1, **fields):
    usual = {"id": f"i-{rank}", "state": "running", "type": "g5", "market": "spot", "zone": "a"}
    usual |= {"launched": 1, "instance_usd": 0.9, "extras_usd": 0.1}
    return CloudInstance(rank=rank, **usual | {"shape": spec_with().version("worker")} | fields)


def why(record, holder=None, ranks=(1,), busy=(), now=10):
    dismissal = health.reason_to_dismiss(record, holder or record, spec_with(), ranks, busy, now)
    return dismissal and dismissal.why
