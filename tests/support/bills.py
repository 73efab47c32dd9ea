"""What the stand-in would bill, and what the master has counted."""

import time

# A cent a second, beside which disks and addresses are lost in the rounding.
PRICE = 36


def true_bill(cloud):
    instances = [cloud.instance(one["InstanceId"]) for one in cloud.instances(live=False)]
    return sum(
        ((one.ended.timestamp() if one.ended else time.time()) - one.launched.timestamp())
        * (PRICE / 3600)
        for one in instances
    )


def ledger_in(cloud):
    found = cloud.client("ssm").get_parameters_by_path(Path="/clustertool", Recursive=True)
    return next(one["Value"] for one in found["Parameters"] if one["Name"].endswith("/ledger"))
