"""The Deep Learning image, in an account whose disks are encrypted with a KMS key of its own."""

from clustertool.providers.aws.resources.policies import user_policy
from tests.support.helpers import host_of, said


def gpu_checks(cluster):
    return [(check.result, check.detail) for check in cluster.doctor() if check.name == "gpus"]


def test_a_refused_key_is_explained_and_doctor_expects_the_gpus_that_are_rented(cloud, project):
    cloud.restrict("alice", user_policy())
    cloud.disk_key.manager = "CUSTOMER"
    cluster = project.on_aws({"instance_types": ["g5.12xlarge"]}, aws={"image": "pytorch"})
    text = said(project.fab("launch", expect=1))
    assert all(part in text for part in ("KMS key", "you and AWSServiceRoleForEC2Spot")), text

    cloud.disk_key.is_granted_to_spot = True  # the master's role gets its right from `launch`
    assert [node.ready for node in cluster.launch(wait_for_checks=False)] == [True, True]
    assert gpu_checks(cluster) == [("ok", "worker-1: 4 GPUs")]
    host_of(cloud, "worker-1").set_gpus(3)
    assert gpu_checks(cluster) == [("failed", "worker-1: its type has 4 GPUs, but it sees 3")]
    host_of(cloud, "worker-1").set_gpus(0)
    ((result, detail),) = gpu_checks(cluster)
    assert (result, detail.startswith("worker-1: nvidia-smi fails")) == ("failed", True)
