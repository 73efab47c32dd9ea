"""What `fab launch` makes in AWS, what it takes from the user, and that it may be interrupted."""

import signal
import subprocess
from pathlib import Path

import pytest
from botocore.exceptions import ClientError

from clustertool.providers.aws.resources.policies import user_policy
from tests.support.aws_launch import (
    MASTER,
    SUPERVISOR,
    WORKER,
    Background,
    changes,
    ids,
    is_change,
    nodes,
    said,
    tags,
)
from tests.support.helpers import FAB, wait_until
from tests.support.lab import make_key

NFS_OPTIONS = "rsize=1048576 wsize=1048576 hard timeo=600 retrans=2 noresvport"
TRUST = (
    '{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "sts:AssumeRole", '
    '"Principal": {"Service": "ec2.amazonaws.com"}}]}'
)


def rules(cloud, group):
    """Each as its port, or None for all, and its source."""
    (found,) = cloud.client("ec2").describe_security_groups(GroupIds=[group])["SecurityGroups"]
    return {
        (rule.get("FromPort"), source.get("CidrIp") or source["GroupId"])
        for rule in found["IpPermissions"]
        for source in rule["IpRanges"] + rule["UserIdGroupPairs"]
    }


def tag_sets(call):
    specifications = call.params.get("TagSpecifications", [call.params])
    return [tags(each) for each in specifications]


def served_key(host):
    words = ["ssh-keyscan", "-T", "30", "-t", "ed25519", host.public_address]
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout.split()[-1]


def key_in_user_data(cloud, id, folder):
    lines = [line.strip() for line in cloud.user_data(id).splitlines()]
    start = next(n for n, line in enumerate(lines) if "BEGIN OPENSSH PRIVATE KEY" in line)
    end = next(n for n, line in enumerate(lines) if "END OPENSSH PRIVATE KEY" in line)
    path = folder / id
    path.write_text("\n".join(["-----BEGIN OPENSSH PRIVATE KEY-----", *lines[start + 1 : end + 1]]))
    with path.open("a") as file:
        file.write("\n")
    path.chmod(0o600)
    return subprocess.check_output(["ssh-keygen", "-y", "-f", path], text=True).split()[1]


def test_a_cluster_is_made_once_and_removed_under_the_least_policy(cloud, project, tmp_path):
    cloud.restrict("alice", user_policy())
    cloud.fail("DescribeSubnets", "RequestLimitExceeded", times=2)
    aws = {"tags": {"team": "vision"}, "policies": ["AmazonS3ReadOnlyAccess"]}
    project.on_aws({"count": 1, "disk_gb": 30}, aws=aws, timeouts={"connect": "5s"})
    assert "2 of 2 nodes ready" in project.fab("launch").stdout
    ec2, made = cloud.client("ec2"), nodes(cloud)

    creations = ("Create", "Import", "Run", "PutParameter")
    untaggable = ("CreateMountTarget", "CreateServiceLinkedRole")
    for call in changes(cloud):
        if call.name.startswith(creations) and call.name not in untaggable:
            for marks in [] if call.params.get("Overwrite") else tag_sets(call):
                assert (marks.get("team"), marks.get("clustertool:cluster")) == ("vision", "test")
    disks = ec2.describe_volumes()["Volumes"]
    assert sorted((d["Size"], d["VolumeType"], d["Encrypted"], tags(d)["team"]) for d in disks) == [
        (size, "gp3", True, "vision") for size in (30, 100)
    ]
    requests = ec2.describe_spot_instance_requests()["SpotInstanceRequests"]
    assert [tags(request)["team"] for request in requests] == ["vision"] * 2
    for call in cloud.called("RunInstances"):
        assert call.params["InstanceMarketOptions"]["SpotOptions"]["SpotInstanceType"] == "one-time"

    (group,) = {g["GroupId"] for one in made.values() for g in one["SecurityGroups"]}
    assert rules(cloud, group) == {(22, f"{cloud.my_address}/32"), (None, group)}
    efs = cloud.client("efs")
    (system,) = efs.describe_file_systems()["FileSystems"]
    targets = efs.describe_mount_targets(FileSystemId=system["FileSystemId"])["MountTargets"]
    assert system["Encrypted"]
    assert sorted(t["AvailabilityZoneName"] for t in targets) == sorted(cloud.subnets())
    (door,) = {g for c in cloud.called("CreateMountTarget") for g in c.params["SecurityGroups"]}
    assert rules(cloud, door) == {(2049, group)}
    for instance in made.values():
        host = cloud.host(instance["InstanceId"])
        assert instance["MetadataOptions"]["HttpTokens"] == "required"
        assert set(NFS_OPTIONS.split()) <= set(host.mount_options[-1].split(","))
        assert "vers=4.1" in host.mount_options[-1]
        assert served_key(host) != key_in_user_data(cloud, host.id, tmp_path)

    check_what_the_roles_may_do(cloud, made)

    # Again, from another address.
    cloud.my_address, since = "203.0.113.8", len(cloud.calls)
    assert "2 of 2 nodes ready" in project.fab("launch").stdout
    repeated = {c.name for c in changes(cloud, since) if not c.params.get("Overwrite")}
    assert repeated <= {
        "RevokeSecurityGroupIngress",
        "AuthorizeSecurityGroupIngress",
        "PutRolePolicy",
    }
    assert rules(cloud, group) == {(22, "203.0.113.8/32"), (None, group)}
    cloud.my_address = "203.0.113.9"
    assert [node["state"] for node in project.json("list-running-instances")] == ["idle"] * 2
    assert rules(cloud, group) == {(22, "203.0.113.9/32"), (None, group)}

    check_that_another_host_key_is_refused(cloud, project)

    project.fab("shutdown", "--delete-storage", "--yes")
    assert cloud.leftovers() == {}
    denied = [c for c in cloud.calls if (c.error or "").startswith(("Unauth", "AccessDenied"))]
    assert [call.op for call in denied if call.caller == "alice"] == []


def check_what_the_roles_may_do(cloud, made):
    image = {"ImageId": cloud.images["ubuntu", "x86_64"], "MinCount": 1, "MaxCount": 1}
    cloud.boots_hosts = False
    other = cloud.client("ec2").run_instances(**image)["Instances"][0]["InstanceId"]
    master, worker = (made[name]["InstanceId"] for name in ("master", "worker-1"))
    for caller, service, method, params in [
        (master, "ec2", "terminate_instances", {"InstanceIds": [other]}),
        (master, "ec2", "run_instances", image),
        (master, "ssm", "get_parameter", {"Name": "/clustertool/other/0/key"}),
        (master, "iam", "create_role", {"RoleName": "r", "AssumeRolePolicyDocument": TRUST}),
        (worker, "ec2", "terminate_instances", {"InstanceIds": [master]}),
    ]:
        with pytest.raises(ClientError, match=r"Unauthorized|AccessDenied"):
            getattr(cloud.client(service, caller=caller), method)(**params)
    cloud.client("s3", "us-east-1").create_bucket(Bucket="data")
    cloud.client("s3", caller=worker).list_objects_v2(Bucket="data")
    cloud.client("ec2").terminate_instances(InstanceIds=[other])


def check_that_another_host_key_is_refused(cloud, project):
    host = cloud.host(ids(cloud)["worker-1"])
    before = served_key(host)
    host.run("rm /etc/ssh/ssh_host_ed25519_key*; ssh-keygen -A; systemctl reload ssh", "root")
    wait_until(lambda: host.runs("sshd") and served_key(host) != before)
    project.write("reached", "")  # `put` logs in, where a command uses the master's connection
    text = said(project.fab("put", "--local", "reached", "--hosts", "worker-1", expect=1))
    assert "host key" in text
    assert not (host.home / "reached").exists()


def test_what_the_user_names_is_used_but_never_changed(cloud, project, tmp_path):
    ec2, iam, efs = map(cloud.client, ("ec2", "iam", "efs"))
    key = make_key(tmp_path / "key")
    ec2.import_key_pair(KeyName="mine", PublicKeyMaterial=Path(f"{key}.pub").read_bytes())
    group = ec2.create_security_group(GroupName="mine", Description="mine")["GroupId"]
    ssh = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22}
    ec2.authorize_security_group_ingress(
        GroupId=group,
        IpPermissions=[
            {**ssh, "IpRanges": [{"CidrIp": "203.0.113.0/24"}]},
            {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]},
        ],
    )
    for name in ("boss", "hand"):
        iam.create_role(RoleName=name, AssumeRolePolicyDocument=TRUST)
        iam.create_instance_profile(InstanceProfileName=name)
        iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)
    iam.attach_role_policy(RoleName="boss", PolicyArn="arn:aws:iam::aws:policy/AdministratorAccess")
    system = efs.create_file_system(CreationToken="mine")["FileSystemId"]
    subnet = cloud.subnets()["us-west-2c"]
    efs.create_mount_target(FileSystemId=system, SubnetId=subnet, SecurityGroups=[group])
    (cloud.efs_folder(system) / "thesis").write_text("years of work")
    before, before_rules = cloud.leftovers(), rules(cloud, group)

    aws = {"key_pair": "mine", "instance_profile": "boss", "worker_instance_profile": "hand"}
    aws["image"] = cloud.images["al2023", "arm64"]
    workers = {"instance_types": ["m7g.large"]}
    project.on_aws(workers, aws=aws, shared={"efs": system})
    assert "would not admit the nodes" in project.fab("launch", expect=2).stderr
    project.on_aws(workers, aws=aws | {"security_groups": [group]}, shared={"efs": system})
    project.fab("launch")
    for name, profile in (("master", "boss"), ("worker-1", "hand")):
        instance = nodes(cloud)[name]
        assert (instance["KeyName"], instance["SubnetId"]) == ("mine", subnet)
        assert [g["GroupId"] for g in instance["SecurityGroups"]] == [group]
        assert instance["IamInstanceProfile"]["Arn"].endswith(f"/{profile}")
        assert instance["Architecture"] == "arm64"
        assert [disk["DeviceName"] for disk in instance["BlockDeviceMappings"]] == ["/dev/xvda"]
        assert "nfs-utils" in " ".join(cloud.host(instance["InstanceId"]).package_calls)
    assert project.fab("run-command", "--command", "whoami").stdout.split()[1:] == [
        "master,worker-1",
        "ec2-user",
    ]

    project.fab("shutdown", "--delete-storage", "--yes")
    assert (cloud.leftovers(), rules(cloud, group)) == (before, before_rules)
    assert (cloud.efs_folder(system) / "thesis").read_text() == "years of work"
    touched = {call.name for call in changes(cloud) if call.service != "ssm"}
    assert touched <= {
        *("RunInstances", "TerminateInstances"),
        *("CreateServiceLinkedRole", "CancelSpotInstanceRequests"),
    }


def test_a_private_subnet_is_reached_through_a_bastion(cloud, lab, project):
    (bastion,) = lab.start()
    aws = {"subnets": [cloud.private_subnet()], "bastion": bastion.name, "image": "amazon-linux"}
    project.on_aws(aws=aws, ssh={"config": str(lab.config)})
    project.fab("launch")
    made = nodes(cloud)
    assert [instance.get("PublicIpAddress") for instance in made.values()] == [None, None]
    group = made["master"]["SecurityGroups"][0]["GroupId"]
    assert rules(cloud, group) == {(22, "10.77.0.0/17"), (None, group)}

    logins = bastion.logins()
    shell = subprocess.run(
        [FAB, "ssh", "--hosts", "worker-1", "--command", "hostname"], capture_output=True, text=True
    )
    assert made["worker-1"]["PrivateIpAddress"].replace(".", "-") in shell.stdout, shell.stderr
    assert bastion.logins() > logins
    project.fab("shutdown", "--delete-storage", "--yes")
    assert cloud.leftovers() == {}


def test_a_launch_that_is_cut_off_at_each_change_doubles_nothing(cloud, project):
    """A cut after one change is also a cut before the next: only a request for instances is
    written down here first, so only that is cut on both sides."""
    project.on_aws(2)
    cut, running = [], []

    def cut_off(what):
        number = (signal.SIGKILL, signal.SIGINT)[len(cut) % 2]
        cut.append(what)
        running[-1].process.send_signal(number)
        running[-1].process.wait()

    def after_a_new_change(call):
        names = ("Name", "GroupName", "GroupId", "IpPermissions", "SubnetId")
        what = (call.name, *(str(call.params.get(name)) for name in names))
        if is_change(call) and not call.error and what not in cut:
            cut_off(what)

    hook = cloud.after("*", after_a_new_change, caller="alice")
    cloud.fail("RunInstances", None, caller="alice")  # it never arrives
    cloud.before("RunInstances", lambda call: cut_off("before"), times=1, caller="alice")
    while not cloud.instances():
        count = len(cut)
        running.append(Background("launch"))
        running[-1].process.wait()
        assert len(cut) == count + 1, running[-1].text
        if count % 2:
            assert "To go on: fab launch" in running[-1].end(130)
    assert len(cut) > 15
    hook.cancel()

    def kill_supervisor(call):
        host = cloud.host(call.caller)
        host.run(f"kill -9 {' '.join(map(str, host.runs(SUPERVISOR)))}", "root")

    # The supervisor's first request never arrives, and it dies. It dies again before it hears the
    # answer to the second, and the answer to the third is lost.
    cloud.lag = 6
    cloud.fail("RunInstances", None, caller="i-*")
    cloud.fail("RunInstances", None, after=True, times=2, caller="i-*")
    cloud.after("RunInstances", kill_supervisor, times=2, caller="i-*")
    assert "3 of 3 nodes ready" in project.fab("launch").stdout
    assert [call.error for call in cloud.called("RunInstances")[-4:]] == ["lost"] * 3 + [None]
    assert len(cloud.instances(live=False)) == 3
    assert [len(cloud.instances(tags=role)) for role in (MASTER, WORKER)] == [1, 2]
    made = {kind: len(names) for kind, names in cloud.leftovers().items()}
    assert made == {
        **dict.fromkeys(("instances", "volumes", "spot_requests", "mount_targets"), 3),
        **dict.fromkeys(("groups", "parameters"), 2),
        **dict.fromkeys(("roles", "profiles", "key_pairs", "file_systems"), 1),
    }
