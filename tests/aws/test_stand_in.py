"""The EC2 stand-in is as harsh as the tests of the AWS provider take it to be."""

import json
import os
import socket
import subprocess
from pathlib import Path

import boto3
import pytest
from botocore.exceptions import ClientError, ConnectionClosedError

from tests.support.helpers import wait_until
from tests.support.lab import make_key

TAGS = [{"Key": "team", "Value": "a"}]
SPOT = {"InstanceMarketOptions": {"MarketType": "spot"}}
BOOT = """
echo booted >>/var/lib/boots
cat >/etc/systemd/system/job.service <<EOF
[Service]
User=ubuntu
ExecStart=/bin/sleep 777
Restart=always
[Install]
WantedBy=multi-user.target
EOF
systemctl daemon-reload
systemctl enable --now job
echo the script has run
"""


@pytest.fixture
def ec2(cloud):
    return cloud.client("ec2", caller="alice")


def refusal(function, *words, **params):
    with pytest.raises(ClientError) as caught:
        function(*words, **params)
    return caught.value.response["Error"]["Code"]


def launch(cloud, client, count=1, image="ubuntu", script=None, **params):
    if script:
        path = "/var/lib/cloud/scripts/per-boot/boot.sh"
        file = {"path": path, "permissions": "0700", "content": f"#!/bin/sh -e\n{script}"}
        params["UserData"] = "#cloud-config\n" + json.dumps({"write_files": [file]})
    params = {"ImageId": cloud.images[image, "x86_64"], "InstanceType": "t3.small", **params}
    reply = client.run_instances(MinCount=1, MaxCount=count, **params)
    return [instance["InstanceId"] for instance in reply["Instances"]]


def listed(ec2):
    pages = ec2.get_paginator("describe_instances").paginate()
    return list(pages.search("Reservations[].Instances[].State.Name"))


def group(ec2, name):
    return ec2.create_security_group(GroupName=name, Description=name)["GroupId"]


def rule(group, port, **source):
    permission = {"IpProtocol": "tcp", "FromPort": port, "ToPort": port, **source}
    return {"GroupId": group, "IpPermissions": [permission]}


def allow(action, resource="*", **condition):
    statement = {"Effect": "Allow", "Action": action, "Resource": resource}
    return statement | ({"Condition": condition} if condition else {})


def policy(*statements):
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


def profile(iam, *statements):
    trust = {"Effect": "Allow", "Action": "sts:AssumeRole"}
    trust["Principal"] = {"Service": "ec2.amazonaws.com"}
    iam.create_role(RoleName="node", AssumeRolePolicyDocument=policy(trust), Tags=TAGS)
    iam.put_role_policy(RoleName="node", PolicyName="own", PolicyDocument=policy(*statements))
    iam.create_instance_profile(InstanceProfileName="node", Tags=TAGS)
    iam.add_role_to_instance_profile(InstanceProfileName="node", RoleName="node")
    return {"IamInstanceProfile": {"Name": "node"}}


def test_instances_lag_and_pass_through_every_state(cloud, ec2):
    cloud.boots_hosts = False
    used = group(ec2, "used")
    ids = launch(cloud, ec2, SecurityGroupIds=[used], **SPOT)
    assert refusal(ec2.describe_instances, InstanceIds=ids) == "InvalidInstanceID.NotFound"
    assert [listed(ec2) for _ in range(3)] == [[], ["pending"], ["running"]]
    checks = [ec2.describe_instance_status()["InstanceStatuses"][0] for _ in range(3)]
    assert [c["InstanceStatus"]["Status"] for c in checks] == ["initializing"] * 2 + ["ok"]
    assert set(cloud.leftovers()) == {"instances", "volumes", "spot_requests", "groups"}

    assert refusal(ec2.delete_security_group, GroupId=used) == "DependencyViolation"
    cloud.reclaim(ids[0])
    assert [listed(ec2) for _ in range(2)] == [["shutting-down"], ["terminated"]]
    ec2.delete_security_group(GroupId=used)
    assert cloud.leftovers() == {}


def test_a_lost_reply_is_replayed_by_its_token(cloud, ec2):
    cloud.boots_hosts = False
    cloud.fail("RunInstances", None, after=True)
    with pytest.raises(ConnectionClosedError):
        launch(cloud, ec2, 2, ClientToken="t")
    assert launch(cloud, ec2, 2, ClientToken="t") == [i["InstanceId"] for i in cloud.instances()]
    assert refusal(launch, cloud, ec2, 3, ClientToken="t") == "IdempotentParameterMismatch"
    assert [call.error for call in cloud.calls] == ["lost", None, "IdempotentParameterMismatch"]


def test_launches_meet_capacity_quotas_prices_and_validation(cloud):
    cloud.boots_hosts = False
    ec2 = cloud.client("ec2")
    cloud.set_capacity(2, market="spot")
    assert len(launch(cloud, ec2, 5, **SPOT)) == 2
    cloud.set_quota(6, "standard", "on-demand")
    assert len(launch(cloud, ec2, 5)) == 3
    cloud.set_quota(0, "g")
    cloud.withdraw("m5.large")
    cheap = {"MarketType": "spot", "SpotOptions": {"MaxPrice": "0.001"}}
    small = [{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 7}}]
    for code, params in [
        ("InsufficientInstanceCapacity", SPOT),
        ("VcpuLimitExceeded", {}),
        ("MaxSpotInstanceCountExceeded", {"InstanceType": "g5.xlarge", **SPOT}),
        ("SpotMaxPriceTooLow", {"InstanceMarketOptions": cheap}),
        ("Unsupported", {"InstanceType": "m5.large"}),
        ("InvalidParameterValue", {"InstanceType": "t4g.small"}),
        ("InvalidParameterValue", {"UserData": "x" * 16385}),
        ("InvalidKeyPair.NotFound", {"KeyName": "none"}),
        ("InvalidBlockDeviceMapping", {"BlockDeviceMappings": small}),
        ("DryRunOperation", {"DryRun": True}),
    ]:
        assert refusal(launch, cloud, ec2, **params) == code


def test_a_large_fleet_is_paged_and_a_burst_is_throttled(cloud, ec2):
    cloud.boots_hosts = False
    ids = launch(cloud, ec2, 250)
    cloud.settle()
    assert listed(ec2) == ["running"] * 250
    assert len(cloud.called("DescribeInstances")) == 3
    assert refusal(ec2.describe_instance_status, InstanceIds=ids) == "InvalidParameterValue"
    too_many = [{"Name": "instance-id", "Values": ids}]
    assert refusal(ec2.describe_instances, Filters=too_many) == "FilterLimitExceeded"
    assert any(
        refusal(launch, cloud, ec2, DryRun=True) == "RequestLimitExceeded" for _ in range(99)
    )
    assert cloud.throttled == 1


def test_the_catalogue(cloud, ec2):
    name = "/aws/service/canonical/ubuntu/server/24.04/stable/current/arm64/hvm/ebs-gp3/ami-id"
    id = cloud.client("ssm").get_parameter(Name=name)["Parameter"]["Value"]
    assert ec2.describe_images(ImageIds=[id])["Images"][0]["Architecture"] == "arm64"
    assert ec2.describe_instance_types(InstanceTypes=["g5.xlarge"])["InstanceTypes"][0]["GpuInfo"]
    cloud.withdraw("g5.xlarge", "us-west-2a")
    offerings = ec2.describe_instance_type_offerings(
        LocationType="availability-zone",
        Filters=[{"Name": "instance-type", "Values": ["g5.xlarge"]}],
    )["InstanceTypeOfferings"]
    assert [offering["Location"] for offering in offerings] == ["us-west-2b", "us-west-2c"]
    cloud.set_price(None, zone="us-west-2c")
    history = ec2.describe_spot_price_history(
        InstanceTypes=["g5.xlarge"], ProductDescriptions=["Linux/UNIX"]
    )
    assert [row["SpotPrice"] for row in history["SpotPriceHistory"]] == ["0.352100"]
    disks = {"productFamily": "Storage", "volumeApiName": "gp3", "regionCode": "us-west-2"}
    (row,) = cloud.client("pricing", "us-east-1").get_products(
        ServiceCode="AmazonEC2",
        Filters=[{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in disks.items()],
    )["PriceList"]
    assert "GB-Mo" in row
    quotas, code = cloud.client("service-quotas"), {"ServiceCode": "ec2", "QuotaCode": "L-3819A6DF"}
    assert quotas.get_aws_default_service_quota(**code)["Quota"]["Value"] == 0

    private = cloud.private_subnet()
    tables = ec2.describe_route_tables()["RouteTables"]
    ways_out = {t["Associations"][0].get("SubnetId"): len(t["Routes"]) - 1 for t in tables}
    assert ways_out == {None: 1, private: 0}
    cloud.remove_default_vpc()
    assert ec2.describe_vpcs(Filters=[{"Name": "is-default", "Values": ["true"]}])["Vpcs"] == []


def test_parameters_and_buckets_obey_a_users_policy(cloud):
    cloud.act_as("bob")
    assert boto3.Session().client("sts").get_caller_identity()["Arn"].endswith("user/bob")
    cloud.client("s3", "us-east-1").create_bucket(Bucket="data")
    cloud.client("s3").put_object(Bucket="data", Key="a/b", Body=b"0123")
    own = allow("ssm:*Parameter*", "arn:aws:ssm:*:*:parameter/own/*")
    cloud.restrict("bob", policy(own, allow("s3:GetObject", "arn:aws:s3:::data/*")))
    ssm, s3 = cloud.client("ssm", caller="bob"), cloud.client("s3", caller="bob")

    put = {"Name": "/own/x", "Value": "1", "Type": "SecureString"}
    assert refusal(ssm.put_parameter, **put, Tags=TAGS) == "AccessDeniedException"
    ssm.put_parameter(**put)
    assert (
        ssm.get_parameters(Names=["/own/x"], WithDecryption=True)["Parameters"][0]["Value"] == "1"
    )
    assert refusal(ssm.get_parameter, Name="/own/y") == "ParameterNotFound"
    assert cloud.leftovers() == {"parameters": ["/own/x"]}
    assert s3.get_object(Bucket="data", Key="a/b", Range="bytes=1-2")["Body"].read() == b"12"
    assert refusal(s3.list_objects_v2, Bucket="data") == "AccessDenied"


def test_an_instance_may_do_what_its_role_allows(cloud, ec2):
    cloud.boots_hosts = False
    cloud.restrict("alice", policy(allow("*")))
    iam = cloud.client("iam", caller="alice")
    rest = [f"arn:aws:ec2:*:*:{kind}/*" for kind in ("image", "subnet", "volume", "network-*")]
    node = profile(
        iam,
        allow("ec2:RunInstances", StringEquals={"aws:RequestTag/team": "a"}),
        allow("ec2:RunInstances", rest),
        allow("ec2:CreateTags", StringEquals={"ec2:CreateAction": "RunInstances"}),
        allow("ec2:TerminateInstances", StringEquals={"ec2:ResourceTag/team": "a"}),
    )
    iam.attach_role_policy(RoleName="node", PolicyArn="arn:aws:iam::aws:policy/AmazonS3FullAccess")
    assert refusal(iam.delete_role, RoleName="node") == "DeleteConflict"
    assert refusal(launch, cloud, ec2, **node) == "InvalidParameterValue"
    (master,) = launch(cloud, ec2, **node)

    own = cloud.client("ec2", caller=master)
    tagged = {"TagSpecifications": [{"ResourceType": "instance", "Tags": TAGS}]}
    assert refusal(launch, cloud, own) == "UnauthorizedOperation"
    assert refusal(launch, cloud, own, **tagged, **node) == "UnauthorizedOperation"
    own.terminate_instances(InstanceIds=launch(cloud, own, **tagged))
    assert refusal(own.terminate_instances, InstanceIds=[master]) == "UnauthorizedOperation"
    results = iam.simulate_principal_policy(
        PolicySourceArn=iam.get_role(RoleName="node")["Role"]["Arn"],
        ActionNames=["s3:GetObject", "iam:PassRole"],
    )["EvaluationResults"]
    assert [result["EvalDecision"] for result in results] == ["allowed", "implicitDeny"]


def test_an_instance_is_a_host_behind_its_groups(cloud, ec2, tmp_path):
    key, door = make_key(tmp_path / "key"), group(ec2, "door")
    ec2.import_key_pair(KeyName="key", PublicKeyMaterial=Path(f"{key}.pub").read_bytes())
    (id,) = launch(cloud, ec2, script=BOOT, KeyName="key", SecurityGroupIds=[door])
    host = cloud.host(id).wait_for_boot()
    assert "the script has run" in ec2.get_console_output(InstanceId=id)["Output"]
    with pytest.raises(TimeoutError):
        socket.create_connection((host.public_address, 22), timeout=0.2)
    mine = [{"CidrIp": f"{cloud.my_address}/32", "Description": "alice"}]
    ec2.authorize_security_group_ingress(**rule(door, 22, IpRanges=mine))
    (described,) = ec2.describe_security_groups(GroupIds=[door])["SecurityGroups"]
    assert described["IpPermissions"][0]["IpRanges"] == mine

    def ssh(command):
        known = tmp_path / "known_hosts"
        known.write_text("* " + (host.root / "etc/ssh/ssh_host_ed25519_key.pub").read_text())
        options = ["-F", os.devnull, "-i", key, "-tt", f"-oUserKnownHostsFile={known}"]
        words = ["ssh", *options, "-oBatchMode=yes", f"ubuntu@{host.public_address}", command]
        return subprocess.check_output(words, stdin=subprocess.DEVNULL, text=True)

    assert "AWS_ACCESS_KEY_ID" not in ssh("env; ! python3 -c 'import clustertool'")
    assert "ubuntu" in ssh("who")
    ssh(
        "sudo rm /etc/ssh/*ed25519* && sudo ssh-keygen -A && sudo systemctl reload ssh && "
        "! sudo systemctl reload sshd && sudo touch /usr/bin/only-on-the-instance"
    )
    assert not Path("/usr/bin/only-on-the-instance").exists()
    (first,) = wait_until(lambda: host.runs("sleep 777"))
    ssh(f"kill {first}")
    wait_until(lambda: set(host.runs("sleep 777")) - {first})
    ssh("sudo systemctl stop job && ! systemctl is-active job")
    assert not host.runs("sleep 777")

    host.reboot()
    assert ssh("cat /var/lib/boots; systemctl is-active job").split() == ["booted"] * 2 + ["active"]
    host.spawn("poweroff", "root")
    wait_until(lambda: cloud.instances()[0]["State"]["Name"] == "stopped")


ASK_METADATA = """
import os, urllib.error, urllib.request
def ask(path, method="GET", **headers):
    url = os.environ["AWS_EC2_METADATA_SERVICE_ENDPOINT"] + "/latest/" + path
    headers = {"X-aws-ec2-metadata-" + k.replace("_", "-"): v for k, v in headers.items()}
    try:
        request = urllib.request.Request(url, method=method, headers=headers)
        return urllib.request.urlopen(request).read().decode()
    except urllib.error.HTTPError as error:
        return error.code
token, notice = ask("api/token", "PUT", token_ttl_seconds="60"), "meta-data/spot/instance-action"
print(ask("api/token", "PUT"), ask(notice), ask(notice, token="old"), ask(notice, token=token))
"""


def test_a_notice_shows_only_on_its_instance_to_a_token_and_then_comes_true(cloud, ec2):
    noticed, other = (cloud.host(id).wait_for_boot() for id in launch(cloud, ec2, 2, **SPOT))

    def answers(host):
        wait_until(lambda: host.run("ss -Hltn src 127.0.0.1"))
        return host.run(f"python3 <<'END'{ASK_METADATA}END").strip().split(maxsplit=3)

    assert answers(noticed) == ["400", "401", "401", "404"]
    cloud.give_notice(noticed.id)
    noticed.reboot()
    assert json.loads(answers(noticed)[-1]).keys() == {"action", "time"}
    assert answers(other)[-1] == "404"

    cloud.give_notice(other.id, seconds=0.1)
    wait_until(lambda: not other.is_on)
    reasons = [one.get("StateReason", {}).get("Code") for one in cloud.instances(live=False)]
    assert reasons == [None, "Server.SpotInstanceTermination"]


def test_a_mount_needs_the_client_and_an_open_group(cloud, ec2):
    efs, nfs = cloud.client("efs", caller="alice"), group(ec2, "nfs")
    id = efs.create_file_system(CreationToken="t")["FileSystemId"]
    with pytest.raises(efs.exceptions.FileSystemAlreadyExists) as caught:
        efs.create_file_system(CreationToken="t")
    assert caught.value.response["FileSystemId"] == id
    where = {"FileSystemId": id, "SubnetId": cloud.subnets()["us-west-2a"], "SecurityGroups": [nfs]}
    assert refusal(efs.create_mount_target, **where) == "IncorrectFileSystemLifeCycleState"
    target = efs.create_mount_target(**where)
    assert efs.describe_mount_targets(FileSystemId=id)["MountTargets"] == [
        {key: value for key, value in target.items() if key != "ResponseMetadata"}
    ]
    nodes = group(ec2, "nodes")
    (instance,) = launch(cloud, ec2, SecurityGroupIds=[nodes])
    host = cloud.host(instance)

    host.run(f"echo '{target['IpAddress']}:/ /mnt nfs4 hard 0 0' >>/etc/fstab", "root")
    assert "helper program" in host.run("! sudo mount /mnt 2>&1")
    assert "Could not get lock" in host.run("! sudo apt-get install -y nfs-common 2>&1")
    assert "timed out" in host.run("sudo apt-get install -y nfs-common; ! sudo mount -a 2>&1")
    ec2.authorize_security_group_ingress(**rule(nfs, 2049, UserIdGroupPairs=[{"GroupId": nodes}]))
    host.reboot()
    host.run("mountpoint /mnt && ! touch /mnt/file && sudo touch /mnt/file")
    assert (cloud.efs_folder(id) / "file").exists()
    assert set(host.mount_options) == {"hard"}

    cloud.client("ec2").terminate_instances(InstanceIds=[instance])
    cloud.settle()
    assert not host.is_on
    assert refusal(ec2.delete_security_group, GroupId=nodes) == "DependencyViolation"
    efs.delete_mount_target(MountTargetId=target["MountTargetId"])
    assert refusal(efs.delete_file_system, FileSystemId=id) == "FileSystemInUse"
    efs.delete_file_system(FileSystemId=id)
    assert not cloud.efs_folder(id).exists()


def test_boots_go_wrong_on_demand(cloud, ec2):
    for trouble in ("hang", "broken-systemctl", "read-only", "reclaimed"):
        cloud.next_boots(trouble)
    hung, broken, read_only, doomed = map(cloud.host, launch(cloud, ec2, 4, script=BOOT, **SPOT))
    assert "Failed to connect to bus" in broken.wait_for_boot().console
    assert "Read-only file system" in read_only.wait_for_boot().console
    assert not hung.runs("sshd")
    hung.release()
    assert "the script has run" in hung.wait_for_boot().console
    wait_until(lambda: "terminated" in listed(ec2))
    assert not doomed.is_on


def test_the_images_have_their_own_tools(cloud, ec2):
    node = profile(cloud.client("iam"), allow("ec2:Describe*"))
    torch = cloud.host(*launch(cloud, ec2, image="pytorch", **node))
    amazon = cloud.host(*launch(cloud, ec2, image="al2023")).wait_for_boot()
    assert amazon.run("whoami; type -P dnf; ! type -P apt-get") == "ec2-user\n/usr/bin/dnf\n"
    amazon.run("sudo systemctl try-reload-or-restart sshd")
    found = "import importlib.util as u; print(*(bool(u.find_spec(n)) for n in {}))"
    found = found.format(["torch", "sklearn", "clustertool"])
    assert torch.run(f'. /opt/pytorch/bin/activate; python -c "{found}"') == "True True False\n"
    torch.run("python3 -m venv v && v/bin/pip install boto3")
    ask = "import boto3; print(boto3.client('sts', 'us-west-2').get_caller_identity()['Arn'])"
    assert torch.run(f'v/bin/python -c "{ask}"').endswith(f"assumed-role/node/{torch.id}\n")


def test_the_guard_notices_an_address_without_a_route(cloud, ec2):
    first, second = map(cloud.host, launch(cloud, ec2, 2))
    first.run(f"! nc -z {second.public_address} 22")
    first.power_off()
    assert cloud.problems.pop() == f"{first.id} tried an address it has no route to"
