"""Whose AWS credentials these are."""

from __future__ import annotations

import getpass
import re
import socket

from clustertool.providers.aws.api import Api
from clustertool.providers.cloud.base import Caller

_SHARED_LOGINS = ("root", "ubuntu", "ec2-user", "admin", "user", "jovyan", "vscode")


class AwsCaller(Caller, frozen=True):
    """Its `name` is an ARN."""

    @property
    def partition(self) -> str:
        return self.name.split(":")[1]


def who_am_i(api: Api) -> AwsCaller:
    reply = api.call("sts:GetCallerIdentity")
    return AwsCaller(reply["Arn"], reply["Account"], owner_of(reply["Arn"]))


def owner_of(arn: str) -> str:
    """The same for one person every day, although tools number their role sessions."""
    who = arn.split(":", 5)[5]
    if match := re.fullmatch(r"(assumed-role/.+/)(.*?)-?[0-9]{9,}", who):
        is_anonymous = re.fullmatch(r"|botocore.*|aws.*", match[2], re.I)
        who = match[1] + (_local_name() if is_anonymous else match[2])
    return re.sub(r"[^\w.:/=+@-]", "_", who, flags=re.A)[:200]


def _local_name() -> str:
    user = getpass.getuser()
    return f"{user}@{socket.gethostname()}" if user in _SHARED_LOGINS else user
