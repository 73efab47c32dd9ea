"""List, check and terminate EC2's instances."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from datetime import datetime, timezone
from typing import Any

from clustertool.config.cloud import ON_DEMAND, SPOT
from clustertool.providers.aws.api import MAX_FILTER_VALUES, Api, AwsError, batches, where
from clustertool.providers.aws.names import tag_filters, tags_of
from clustertool.providers.cloud.instance import IMPAIRED, INITIALIZING, OK, CloudInstance
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.providers.cloud.tags import with_tags

PAGE = 1000
STATUS_IDS = 100


def describe_instances(api: Api, *filters: tuple[str, str | list[str]]) -> list[dict[str, Any]]:
    paging = {"PageSize": PAGE}
    reservations = api.all(
        "ec2:DescribeInstances", "Reservations", Filters=where(*filters), PaginationConfig=paging
    )
    return [instance for reservation in reservations for instance in reservation["Instances"]]


def list_instances(api: Api, identity: ClusterIdentity) -> list[CloudInstance]:
    return [read_instance(one) for one in describe_instances(api, *tag_filters(identity))]


def look_up(api: Api, ids: Collection[str]) -> list[CloudInstance]:
    """By filter, which unlike a list of ids does not fail for one that EC2 does not know yet."""
    return [
        read_instance(one)
        for batch in batches(sorted(ids), MAX_FILTER_VALUES)
        for one in describe_instances(api, ("instance-id", batch))
    ]


def terminate(api: Api, ids: list[str]) -> dict[str, str]:
    changes = api.call("ec2:TerminateInstances", InstanceIds=ids)["TerminatingInstances"]
    return {change["InstanceId"]: change["CurrentState"]["Name"] for change in changes}


def status_checks(api: Api, ids: list[str]) -> dict[str, str]:
    statuses: list[dict[str, Any]] = []
    for batch in batches(ids, STATUS_IDS):
        reply = api.attempt(
            "ec2:DescribeInstanceStatus",
            "InvalidInstanceID.NotFound",
            InstanceIds=batch,
            IncludeAllInstances=True,
        )
        statuses += reply["InstanceStatuses"] if reply else []
    return {status["InstanceId"]: checks_of(status) for status in statuses}


def console(api: Api, instance_id: str) -> str:
    for latest in (True, False):  # only Nitro instances give the latest
        with contextlib.suppress(AwsError):
            reply = api.call("ec2:GetConsoleOutput", InstanceId=instance_id, Latest=latest)
            return str(reply.get("Output") or "")
    return ""


def checks_of(status: dict[str, Any]) -> str:
    parts = ("InstanceStatus", "SystemStatus", "AttachedEbsStatus")
    states = {status[part]["Status"] for part in parts if status.get(part)}
    if IMPAIRED in states:
        return IMPAIRED
    return OK if OK in states and states <= {OK, "not-applicable"} else INITIALIZING


def read_instance(described: dict[str, Any], tags: dict[str, str] | None = None) -> CloudInstance:
    machine = CloudInstance(
        id=described["InstanceId"],
        rank=0,
        state=described["State"]["Name"],
        type=described["InstanceType"],
        market=SPOT if described.get("InstanceLifecycle") == "spot" else ON_DEMAND,
        zone=described.get("Placement", {}).get("AvailabilityZone", ""),
        launched=described["LaunchTime"].timestamp(),
        private=described.get("PrivateIpAddress", ""),
        public=described.get("PublicIpAddress", ""),
        token=described.get("ClientToken", ""),
        reason=described.get("StateReason", {}).get("Code", ""),
        ended=_time_in(described.get("StateTransitionReason", "")),
    )
    return with_tags(machine, tags or tags_of(described), described.get("AmiLaunchIndex", 0))


def _time_in(reason: str) -> float | None:
    match = re.search(r"\((\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) (GMT|UTC)\)", reason)
    return match and datetime.fromisoformat(match[1]).replace(tzinfo=timezone.utc).timestamp()
