"""What is found before anything is created: by `doctor`, by a dry run and by `launch` itself."""

import json

import pytest

from clustertool.providers.aws.resources.policies import user_policy
from tests.cloud.resource_types import fits, takes_resources
from tests.support.aws_launch import changes, said

GPU = {"instance_types": ["g5.xlarge"]}


@pytest.fixture(autouse=True)
def nothing_is_created(cloud):
    yield
    assert changes(cloud) == []


def verdicts(project, expect):
    return {c["name"]: (c["result"], c["detail"]) for c in project.json("doctor", expect=expect)}


def failures(project):
    found = verdicts(project, expect=1)
    return {name: detail for name, (result, detail) in found.items() if result == "failed"}


def test_doctor_passes_an_account_with_the_least_policy(cloud, project):
    cloud.restrict("alice", user_policy())
    project.on_aws({"count": 2, **GPU}, aws={"image": "pytorch"})
    found = verdicts(project, expect=0)
    assert {result for result, _ in found.values()} == {"ok"}, found
    assert found.keys() >= {"credentials", "region", "permissions", "quotas", "image", "network"}
    assert cloud.images["pytorch", "x86_64"] in found["image"][1]
    assert f"SSH from {cloud.my_address}/32" in found["network"][1]


def test_missing_credentials_are_named_with_the_way_to_get_them(cloud, project, monkeypatch):
    project.on_aws()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    ((name, detail),) = failures(project).items()
    assert (name, "aws configure" in detail) == ("credentials", True)
    assert "aws configure" in project.fab("launch", expect=1).stderr
    project.on_aws(aws={"profile": "nobody"})
    ((name, detail),) = failures(project).items()
    assert (name, "nobody" in detail) == ("credentials", True)


def test_a_region_that_is_not_enabled_is_not_blamed_on_the_credentials(cloud, project):
    project.on_aws(aws={"region": "af-south-1"})
    ((name, detail),) = failures(project).items()
    assert (name, "af-south-1 is not enabled" in detail) == ("region", True)
    assert "`aws.region`" in project.fab("launch", expect=1).stderr


def test_doctor_names_each_denied_permission(cloud, project):
    denied = ["ec2:TerminateInstances", "iam:CreateRole"]
    deny = {"Statement": [{"Effect": "Deny", "Action": denied, "Resource": "*"}]}
    cloud.restrict("alice", user_policy(), deny)
    project.on_aws()
    assert list(failures(project).items()) == [
        ("permissions", f"IAM denies {', '.join(denied)}. docs/run-on-aws.md has the policy.")
    ]


def test_a_zero_gpu_quota_stops_doctor_a_dry_run_and_a_launch(cloud, project):
    cloud.set_quota(0, "g")
    project.on_aws({"count": 3, **GPU})
    for text in (
        failures(project)["quotas"],
        project.fab("launch", "--dry-run", expect=1).stdout,
        project.fab("launch", expect=1).stderr,
    ):
        assert "All G and VT Spot Instance Requests" in text
        assert "--quota-code L-3819A6DF --desired-value 12" in text


def test_the_master_counts_against_a_quota_that_it_shares_with_the_workers(cloud, project):
    project.on_aws(2)
    cloud.set_quota(5, "standard")  # a new account's
    result, detail = verdicts(project, expect=0)["quotas"]
    assert (result, "At most 1 of the 2 workers" in detail) == ("warning", True)
    assert "--desired-value 6" in detail
    cloud.set_quota(3, "standard")
    assert "No worker can start" in project.fab("launch", expect=1).stderr


def test_doctor_finds_a_bad_image_and_a_missing_default_vpc(cloud, project):
    project.on_aws(aws={"image": "ami-0123456789abcdef0"})
    assert "sees no ami-0123456789abcdef0" in failures(project)["image"]
    cloud.remove_default_vpc()
    assert "aws ec2 create-default-vpc" in failures(project)["network"]
    assert "`aws.subnets`" in project.fab("launch", expect=2).stderr


def test_a_dry_run_prints_the_plan_and_its_price(cloud, project):
    project.on_aws({"count": 3, **GPU}, master={"market": "on-demand"}, aws={"image": "pytorch"})
    text = project.fab("launch", "--dry-run").stdout
    extras = 100 * cloud.disk_price / 730 + 0.005
    worker = cloud.price("g5.xlarge", "us-west-2b", "spot") + extras
    master = cloud.price("m6i.large") + extras
    assert "Would add master,worker-[1-3]" in text
    assert f"worker-[1-3]: g5.xlarge spot in us-west-2b, ${worker:.3f} an hour each" in text
    assert f"master: m7i.large on-demand in us-west-2b, ${master:.3f} an hour" in text
    assert f"That is ${master + 3 * worker:.2f} an hour" in text
    assert "after 1h idle" in text


def test_what_the_file_names_wrongly_is_refused_by_its_key(cloud, project):
    cloud.withdraw("c5.large", "us-west-2a")
    arm, x86 = {"instance_types": ["m7g.large"]}, cloud.images["ubuntu", "x86_64"]
    for keys, words in [
        ({"aws": {"image": "pytorch-2.99"}}, "`aws.image`: us-west-2 has no `pytorch-2.99`"),
        ({"aws": {"image": x86}, "workers": arm}, "is for x86_64"),
        ({"workers": {"instance_types": ["g5.xlarg"]}}, "us-west-2 has no `g5.xlarg`"),
        ({"aws": {"zones": ["us-west-2z"]}}, "`aws.zones`: no subnet is in `us-west-2z`"),
        (
            {"aws": {"zones": ["us-west-2a"]}, "workers": {"instance_types": ["c5.large"]}},
            "none of c5.large is offered in us-west-2a",
        ),
        ({"aws": {"image": "pytorch"}, "workers": {"disk_gb": 20}}, "the image needs 45"),
        ({"aws": {"subnets": ["subnet-0abc"]}}, "`aws.subnets`: there is no subnet-0abc"),
        ({"aws": {"subnets": [cloud.private_subnet()]}}, "`aws.bastion`"),
        ({"aws": {"key_pair": "mine"}}, "`aws.key_pair`: there is no `mine`"),
        ({"aws": {"security_groups": ["sg-0abc"]}}, "`aws.security_groups`: there is no sg-0abc"),
        ({"aws": {"instance_profile": "mine"}}, "`aws.instance_profile`: there is no"),
        ({"aws": {"policies": ["NoSuchAccess"]}}, "`aws.policies`: there is no policy"),
        ({"shared": {"efs": "fs-0abc"}}, "`shared.efs`: there is no fs-0abc"),
    ]:
        project.on_aws(**keys)
        assert words in said(project.fab("launch", expect=2))
        assert changes(cloud) == [], keys


def test_a_max_price_under_every_spot_price_is_refused_with_the_lowest(cloud, project):
    project.on_aws({**GPU, "max_price": 0.2})
    text = project.fab("launch", expect=1).stderr
    assert "$0.3521 an hour, over `max_price` ($0.2)" in text


def test_doctor_passes_a_policy_that_is_narrowed_as_the_docs_advise(cloud, project):
    text = json.dumps(user_policy()).replace(
        "parameter/clustertool/", "parameter/clustertool/test/"
    )
    policy = json.loads(text.replace('clustertool:cluster": "*"', 'clustertool:cluster": "test"'))
    cloud.restrict("alice", policy)
    project.on_aws()
    assert verdicts(project, expect=0)["permissions"][0] == "ok"
    for call in cloud.called("SimulatePrincipalPolicy"):
        (resource,) = call.params["ResourceArns"]
        for action in call.params["ActionNames"]:
            assert fits(action, resource), (action, resource)
            assert resource != "*" or not takes_resources(action), action


def test_a_denial_by_the_organisation_alone_is_a_warning(cloud, project):
    def denying(*actions):
        return {"Statement": [{"Effect": "Deny", "Action": [*actions], "Resource": "*"}]}

    everything = {"Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}
    cloud.simulated_organisation = [everything, denying("ec2:DeleteVolume", "iam:TagRole")]
    project.on_aws()
    result, detail = verdicts(project, expect=0)["permissions"]
    assert (result, "organisation" in detail, "ec2:DeleteVolume" in detail) == (
        "warning",
        True,
        True,
    )
    cloud.restrict("alice", user_policy(), denying("iam:TagRole"))
    assert failures(project)["permissions"].startswith("IAM denies iam:TagRole. ")


def test_doctor_finds_the_accounts_own_key_for_disks(cloud, project):
    cloud.restrict("alice", user_policy())
    cloud.disk_key.manager = "CUSTOMER"
    project.on_aws()
    result, detail = verdicts(project, expect=0)["disk key"]
    assert result == "warning"
    assert (
        f"create-grant --region us-west-2 --key-id {cloud.disk_key.arn(cloud.region())}" in detail
    )
    assert "role/aws-service-role/spot.amazonaws.com/AWSServiceRoleForEC2Spot" in detail
    cloud.disk_key.state = "Disabled"
    assert "is Disabled" in failures(project)["disk key"]


def test_a_policy_without_the_disk_key_statements_still_passes(cloud, project):
    kept = [one for one in user_policy()["Statement"] if "DiskKey" not in one["Sid"]]
    cloud.restrict("alice", {"Statement": kept})
    project.on_aws()
    found = verdicts(project, expect=0)
    assert (found["permissions"][0], found["disk key"][0]) == ("ok", "warning")


@pytest.mark.parametrize("image", ["pytorch-2.13", "ubuntu-26.04"])
def test_images_on_ubuntu_26_04_are_found(cloud, project, image):
    cluster = project.on_aws(aws={"image": image})
    (found,) = (check for check in cluster.doctor() if check.name == "image")
    assert found.detail == f"{cloud.images[image, 'x86_64']} (x86_64), login ubuntu"
