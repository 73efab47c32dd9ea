"""Calls to AWS, each named as IAM names it, and their failures in the user's words."""

from __future__ import annotations

import contextlib
import copy
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from clustertool.providers.cloud.errors import NEW_RESOURCE_S, CloudError, Failure
from clustertool.util.masking import HIDDEN
from clustertool.util.trace import trace
from clustertool.util.waiting import rounds

T = TypeVar("T")

DIRECTORY_REGION = "us-east-1"  # no account can disable it, and it has the most instance types
NO_ANSWER = "NoAnswer"
NO_CREDENTIALS = "NoCredentials"
MAX_FILTER_VALUES = 100  # EC2 takes 200 a call, over all its filters

# A region that the account has not enabled answers in the same way as to an unknown key.
UNKNOWN_KEY = ("AuthFailure", "InvalidClientTokenId", "UnrecognizedClientException")
_BAD_CREDENTIALS = (
    *(NO_CREDENTIALS, *UNKNOWN_KEY),
    *("ExpiredToken", "ExpiredTokenException", "RequestExpired", "SignatureDoesNotMatch"),
)
_CODES = {
    Failure.NO_CAPACITY: (
        *("InsufficientInstanceCapacity", "UnfulfillableCapacity", "InsufficientCapacity"),
        *("InsufficientFreeAddressesInSubnet", "Unsupported", "SpotMaxPriceTooLow"),
    ),
    Failure.OVER_QUOTA: (
        *("MaxSpotInstanceCountExceeded", "VcpuLimitExceeded", "InstanceLimitExceeded"),
    ),
    Failure.DENIED: ("UnauthorizedOperation", "AccessDenied", "AccessDeniedException"),
    Failure.THROTTLED: (
        *("RequestLimitExceeded", "Throttling", "ThrottlingException", "TooManyUpdates"),
    ),
    Failure.UNAVAILABLE: ("InternalError", "ServerInternal", "ServiceUnavailable", "Unavailable"),
    Failure.NO_ANSWER: (NO_ANSWER,),
    Failure.NOT_KNOWN_YET: (
        *("InvalidGroup.NotFound", "InvalidSecurityGroupID.NotFound", "InvalidKeyPair.NotFound"),
        "InvalidInstanceID.NotFound",
    ),
    Failure.IN_USE: ("DependencyViolation", "FileSystemInUse", "DeleteConflict", "VolumeInUse"),
}
# EC2 has no code of its own for these.
_NEW_PROFILE = ("Invalid IAM Instance Profile", "has no associated IAM Roles")
_CLIENTS = {"elasticfilesystem": "efs", "servicequotas": "service-quotas"}
_OPERATIONS = {"s3:ListBucket": "ListObjectsV2"}
_TRIES = {
    "ec2:RunInstances": 1,  # a lack of capacity is an HTTP 500, which botocore would ask again
    "pricing:GetProducts": 3,
    "servicequotas:GetServiceQuota": 2,
    "sts:GetCallerIdentity": 3,
}
_USUAL_TRIES = 6


class AwsError(CloudError):
    def __init__(self, action: str, aws_code: str, said: str) -> None:
        self.action, self.aws_code = action, aws_code
        said = re.sub(r"\s*Encoded authorization failure message.*", "", said, flags=re.S)
        failure = _failure_of(aws_code, said)
        text = _explanation(action, aws_code, failure, said.rstrip(". "))
        super().__init__(text, failure, _advice(aws_code, said))

    @property
    def is_unknown_caller(self) -> bool:
        return self.aws_code in (*UNKNOWN_KEY, "OptInRequired")


def _failure_of(code: str, said: str) -> Failure:
    for failure, codes in _CODES.items():
        if code in codes:
            return failure
    if any(sign in said for sign in _NEW_PROFILE):
        return Failure.NOT_KNOWN_YET
    return Failure.INVALID if code.startswith(("Idempotent", "Invalid")) else Failure.OTHER


def _explanation(action: str, code: str, failure: Failure, said: str) -> str:
    if code in _BAD_CREDENTIALS:
        region = " If they work in other regions, enable this one, or change `aws.region`."
        return (
            f"AWS has no valid credentials of yours: {said}. "
            "Run `aws login`, `aws sso login` or `aws configure`, or set AWS_PROFILE."
        ) + region * (code in UNKNOWN_KEY)
    if failure is Failure.DENIED:
        return (
            f"AWS does not allow {action}: {said}. "
            "docs/run-on-aws.md lists what is needed; to check it all: fab doctor"
        )
    if failure is Failure.THROTTLED:
        return f"AWS is throttling {action} for your account. Try again in a minute."
    if failure is Failure.NO_ANSWER:
        return f"AWS did not answer {action}: {said}. Check the network and `aws.region`."
    if code == "MissingDependencyException":  # botocore's own, before any request
        return f"This installation cannot read your AWS credentials. {said}."
    return f"AWS refused {action}: {code}: {said}."


def _advice(code: str, said: str) -> str:
    if "ServiceLinkedRole" in code:
        return (
            "the account has never used spot instances. Someone with IAM rights must run:\n"
            "aws iam create-service-linked-role --aws-service-name spot.amazonaws.com"
        )
    if "Free Tier" in said:
        return (
            "an account on AWS's free plan may start only a few small types, such as "
            "m7i-flex.large. Name that under `instance_types`, or upgrade the account"
        )
    return ""


class Api:
    """Safe to share between threads."""

    def __init__(self, region: str | None, profile: str | None = None) -> None:
        import boto3

        with translated("sts:GetCallerIdentity"):
            self._session = boto3.Session(profile_name=profile, region_name=region)
            self.region: str = self._session.region_name or ""
        self._clients: dict[tuple[str, str, int], Any] = {}
        self._lock = threading.Lock()

    def in_region(self, region: str) -> Api:
        """With the same session, so that credentials are asked for once, as with MFA."""
        other = copy.copy(self)
        other.region = region
        return other

    @property
    def partition(self) -> str:
        with translated("sts:GetCallerIdentity"):
            return str(self._session.get_partition_for_region(self.region))

    def call(self, action: str, **parameters: Any) -> dict[str, Any]:
        with self._traced(action, parameters), translated(action):
            client, method = self._method(action)
            return dict(getattr(client, method)(**parameters))

    def attempt(self, action: str, harmless: str, **parameters: Any) -> dict[str, Any] | None:
        """None if it fails with a code that matches the pattern `harmless`."""
        try:
            return self.call(action, **parameters)
        except AwsError as error:
            if re.search(harmless, error.aws_code):
                return None
            raise

    def all(self, action: str, key: str, **parameters: Any) -> list[Any]:
        """What every page lists under `key`."""
        with self._traced(action, parameters), translated(action):
            client, method = self._method(action)
            pages = client.get_paginator(method).paginate(**parameters)
            return [item for page in pages for item in page.get(key, ())]

    @contextlib.contextmanager
    def _traced(self, action: str, parameters: dict[str, Any]) -> Iterator[None]:
        """Neither answers nor AWS's own words are shown: they may quote a parameter's value."""
        heading = f"aws {self.region} {action}"
        trace(heading, {**parameters, "Value": HIDDEN} if "Value" in parameters else parameters)
        try:
            yield
        except AwsError as error:
            trace(f"{heading}:", error.aws_code)
            raise

    def _method(self, action: str) -> tuple[Any, str]:
        from botocore import xform_name
        from botocore.config import Config

        service, operation = action.split(":")
        tries = _TRIES.get(action, _USUAL_TRIES)
        # The price list has few endpoints, and each of them knows every region.
        region = "us-east-1" if service == "pricing" else self.region
        key = service, region, tries
        with self._lock:
            if key not in self._clients:
                retries = {"mode": "standard", "total_max_attempts": tries}
                self._clients[key] = self._session.client(
                    _CLIENTS.get(service, service),
                    region_name=region or None,
                    config=Config(retries=retries, connect_timeout=10, max_pool_connections=32),
                )
        return self._clients[key], xform_name(_OPERATIONS.get(action, operation))


@contextlib.contextmanager
def translated(action: str) -> Iterator[None]:
    from botocore import exceptions as boto
    from botocore.parsers import ResponseParserError

    try:
        yield
    except boto.ClientError as error:
        details = error.response.get("Error", {})
        code = details.get("Code") or "InternalError"
        is_bare_status = code.isdigit() and code.startswith("5")
        said = details.get("Message") or code
        raise AwsError(action, "InternalError" if is_bare_status else code, said) from None
    except (boto.ConnectionError, boto.HTTPClientError, ResponseParserError) as error:
        raise AwsError(action, NO_ANSWER, str(error)[:300]) from None
    except boto.BotoCoreError as error:
        kind = type(error).__name__
        is_login = re.search("Credential|Token|SSO|Profile|Login", kind)
        raise AwsError(action, NO_CREDENTIALS if is_login else kind, str(error)) from None


def once_known(work: Callable[[], T], codes: str) -> T:
    """Repeat it while it fails with `codes`, as it may just after something was made."""
    for _ in rounds(NEW_RESOURCE_S):
        try:
            return work()
        except AwsError as error:
            if not re.search(codes, error.aws_code):
                raise
    return work()


def where(*pairs: tuple[str, str | Sequence[str]]) -> list[dict[str, Any]]:
    """EC2's `Filters`."""
    return [{"Name": n, "Values": [v] if isinstance(v, str) else list(v)} for n, v in pairs]


def batches(items: Sequence[T], size: int) -> Iterator[list[T]]:
    return (list(items[start : start + size]) for start in range(0, len(items), size))
