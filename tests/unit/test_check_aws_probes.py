"""Each assumption of `check-aws` can fail, and its report gives nothing away."""

import contextlib
import re
from datetime import datetime, timezone
from types import SimpleNamespace as Has

import pytest

from clustertool.errors import ClusterToolError
from clustertool.model.check import Check
from clustertool.model.cost import Cost
from clustertool.model.readiness import Readiness
from clustertool.providers.aws.check import probes
from clustertool.providers.aws.check.redaction import redacted
from clustertool.providers.aws.check.scratch_cluster import is_over, new_name
from clustertool.providers.aws.cloud import Aws

TRIED_ON_THE_STAND_IN = {
    "images",
    "prices",
    "traffic-prices",
    "quotas",
    "master",
}  # in test_check_aws.py


def instance(rank, state="running", reason="", **more):
    return {
        "InstanceId": f"i-{rank}",
        "State": {"Name": state},
        "StateReason": {"Code": reason},
        "InstanceType": "m5.large",
        "LaunchTime": datetime.now(timezone.utc),
        "Tags": [{"Key": "clustertool:first-rank", "Value": str(rank)}],
        **more,
    }


def listing(*instances):
    return {"Reservations": [{"Instances": instances}]}


def printing(text):
    return {"run": [Has(ok=True, stdout=text, stderr="", error=None, exit=0)]}


DENIED = {"doctor": [Check("permissions", "failed", "IAM denies it")]}
DISK = {"VolumeType": "gp3", "Encrypted": False, "Attachments": [{}], "State": "in-use"}
ENDED = listing(instance(0, "terminated", "Client.UserInitiatedShutdown"))
RENAMED_GPU = {
    "InstanceType": "g4dn.xlarge",
    "SupportedUsageClasses": ["on-demand"],
    "VCpuInfo": {"DefaultVCpus": 4},
    "MemoryInfo": {"SizeInMiB": 16384},
    "GpuInfo": {
        "Gpus": [
            {
                "Name": "TU104",
                "Manufacturer": "NVIDIA",
                "Count": 1,
                "MemoryInfo": {"SizeInMiB": 16384},
            }
        ]
    },
}
# By assumption: what AWS lists, what the cluster's methods return, and what is then reported.
WORLDS = {
    "gpu-names": ({"InstanceTypes": [RENAMED_GPU]}, {}, "it lists: TU104"),
    "unknown-ids": (listing(instance(0)), {}, "it listed something"),
    "doctor": ({}, DENIED, "permissions: IAM denies it"),
    "simulator": ({}, DENIED, "IAM denies it"),
    "worker": ({}, {}, "AWS does not allow it"),
    "listings": (listing(instance(0), instance(1)), {}, "a client token is missing"),
    "spot-requests": ({"SpotInstanceRequests": [{"Type": "persistent"}] * 2}, {}, "persistent"),
    "disks": ({"Volumes": [DISK] * 2}, {}, "False"),
    "metadata": ({}, printing("200 200 404"), "it answered 200 200 404"),
    "storage": ({}, printing(""), "the contents differ"),
    "sweep": ({}, {"submit": Has(wait=lambda _: Results())}, "the wrong trial won"),
    "cost": ({}, {"cost": Cost(None, None)}, "unknown so far"),
    "deadline": (listing(instance(1)), printing(""), "it still runs after"),
    "idle-shutdown": (listing(instance(0)), {}, "it still runs after"),
    "ended-instances": (ENDED, {}, "no time that we can read"),
    "traffic-meter": ({}, {"cost": Cost()}, "0.0 MiB counted"),
    "disks-deleted": ({"Volumes": [DISK]}, {}, "a disk is still there"),
    "collect": ({}, {}, "did not come"),
    "shutdown": ({}, {"shutdown": Has(ok=False, leftovers={"sg-1": "in use"})}, "sg-1: in use"),
}


class Results(list):
    ok, best = True, Has(params={"x": 2})


@pytest.mark.parametrize(
    "assumption",
    [one for one in probes.ASSUMPTIONS if one.name not in TRIED_ON_THE_STAND_IN],
    ids=lambda one: one.name,
)
def test_an_assumption_fails_where_it_is_untrue(assumption, monkeypatch, tmp_path):
    listed, returned, words = WORLDS[assumption.name]
    monkeypatch.setattr(probes, "rounds", lambda *_, **__: [None])
    usual = {
        "doctor": [],
        "launch": [Readiness("master", "", ready=True), Readiness("worker-1", words)],
        "collecting": contextlib.nullcontext([]),
        "sweep": Has(fetch=lambda **_: [Has(error=None, folder=tmp_path)]),
    }
    methods = {name: lambda *_, v=value, **__: v for name, value in (usual | returned).items()}
    cluster, api = Has(**methods), Has(all=lambda _, key, **__: listed.get(key, []))
    scratch = Has(name="check", results=tmp_path, write=id, expect_in_aws=list)
    scratch.open = lambda: contextlib.nullcontext(cluster)
    aws = Aws("us-west-2")
    aws.api = api
    tried = probes.Probes(aws, scratch, cluster, {})
    with contextlib.suppress(ClusterToolError):
        tried.doctor()
    tried.master()
    with pytest.raises(ClusterToolError, match=words) as failure:
        assumption.probe(tried)
    assert not isinstance(failure.value, probes.Undecided)


@pytest.mark.parametrize(
    "private",
    [
        "arn:aws:sts::210987654321:assumed-role/Research/kim@example.org",
        "210987654321",
        "2109-8765-4321",
        "kim@example.org",
        "user/lee",
        "KIM",
        "198.51.100.4/32",
        "2001:db8::7",
        "ip-172-31-5-9",
        "ec2-198-51-100-4.us-west-2.compute.amazonaws.com",
        "gate.example.org",
        "https://me:word@proxy.example.org:3128",
        "/Users/lee/.aws/config",
        "i-0123456789abcdef0",
        "vpc-0123abcd",
        "0a1b2c3d-0000-4000-8000-00000000d15c",
        "AKIA" + "EXAMPLE0" * 2,
        "made/up+Secret0" * 3,
    ],
)
def test_what_is_private_is_taken_out(private):
    text = redacted(f"It refused {private} today.\nkim's console", ["kim", ""])
    assert text.startswith("It refused [")
    assert text.endswith("] today.")
    assert text.count("[") == 1


def test_what_explains_a_failure_is_kept():
    for text in (
        "AWS refused ec2:DescribeInstanceTypeOfferings: InvalidAMIID.NotFound in us-west-2b.",
        "terminated, as Client.InstanceInitiatedShutdown; m7i-flex.large at $0.045",
        "SSM has no /aws/service/canonical/ubuntu/server/26.04/stable/current/arm64/hvm",
    ):
        assert redacted(text, ["kim"]) == text


def test_only_the_name_of_a_check_that_began_hours_ago_is_over():
    now = datetime(2030, 1, 1, 12, tzinfo=timezone.utc)
    names = ("20300101-0859-0123abcd", "20300101-0901-0123abcd", "20301399-0000-0123abcd", "mine")
    assert [is_over(f"check-aws-{name}", now) for name in names] == [True, False, False, False]
    assert not is_over(new_name(), datetime.now(timezone.utc))
    assert new_name() != new_name()


@pytest.mark.parametrize(
    "private",
    [
        "Encoded authorization failure message: 4GIOHlTk-IaWHQD0Q0m6X_nuUMCm-ghijkl9mnop",
        "o-a1b2c3d4e5",
        "ou-ab12-cdef3456",
        "mrk-1234abcd12ab34cd56ef1234567890ab",
        "invented0Secret0With0Aaa+/slash0in0it000",
    ],
)
def test_no_part_of_a_private_word_is_left(private):
    secrets = [private] * ("Secret" in private)
    assert re.fullmatch(r"Refused\. \[\w+\] Sorry", redacted(f"Refused. {private} Sorry", secrets))
