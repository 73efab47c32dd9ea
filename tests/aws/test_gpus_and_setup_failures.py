"""An instance that lacks its GPUs, or whose set-up fails, takes no trials and stops billing."""

import pytest

from clustertool.providers.aws.fleet.gpu_drivers import lacks_driver
from clustertool.providers.cloud.spec import InstanceType
from tests.support.helpers import PATIENCE_S, said, wait_until

pytestmark = pytest.mark.timeout(600)

NVIDIA_SMI = """#!/bin/sh
case $1 in --query-gpu=*) echo '0, GPU-1, NVIDIA A10G, 0, 23028, 0' ;; esac
"""


def test_a_worker_with_no_driver_is_terminated_for_good_until_setup_installs_one(cloud, project):
    workers = {"count": 1, "instance_types": ["g5.xlarge"]}
    # By its id, so that nothing is known of the image beforehand.
    keys = {"aws": {"image": cloud.images["ubuntu", "x86_64"]}, "ssh": {"user": "ubuntu"}}
    cluster = project.on_aws(workers, **keys)
    assert "it sees 0 of the 1 GPUs of a g5.xlarge" in said(project.fab("launch", expect=1))
    wait_until(lambda: len(cloud.instances()) == 1)
    looks = len(cloud.called("DescribeInstances"))
    sweep = cluster.submit({"command": "echo on=$CUDA_VISIBLE_DEVICES"})
    wait_until(lambda: len(cloud.called("DescribeInstances")) > looks)
    assert "was terminated, because it sees 0" in " ".join(sweep.status().waiting_for)
    assert len(cloud.instances(live=False)) == 2

    project.write("nvidia-smi", NVIDIA_SMI)
    project.on_aws(workers | {"setup": ["sudo install nvidia-smi /usr/local/bin"]}, **keys)
    project.fab("launch")
    assert sweep.wait(PATIENCE_S).ok
    assert "on=0" in project.fab("logs").stdout


def test_a_master_that_is_alone_and_has_no_driver_shuts_the_cluster_down(cloud, project):
    keys = {"aws": {"image": cloud.images["ubuntu", "x86_64"]}, "ssh": {"user": "ubuntu"}}
    project.on_aws(0, master={"instance_types": ["g5.xlarge"]}, **keys)
    assert "it sees 0 of the 1 GPUs" in said(project.fab("launch", expect=1))
    wait_until(lambda: not cloud.instances())
    assert "its master could take no trials" in project.json("cost")["stopped"]


def test_the_plan_foresees_an_image_that_has_no_driver_for_the_type(cloud, project):
    def plan(image, kind, **keys):
        workers = {"count": 1, "instance_types": [kind]}
        return project.on_aws(workers, aws={"image": image}, **keys).plan_launch()

    assert not plan("pytorch", "g5.xlarge").obstacle
    assert not plan("ubuntu", "m5.large").obstacle
    assert lacks_driver("pytorch-2.7", InstanceType("p3.2xlarge", "x86_64", 8, 1, (), None))
    hopeful = plan("ubuntu", "g5.xlarge", setup=["sh install-driver.sh"])
    assert not hopeful.obstacle
    assert "Unless `setup` installs one" in str(hopeful.notes)

    assert plan("amazon-linux", "g5.xlarge").obstacle
    assert "has no driver" in said(project.fab("launch", "--dry-run", expect=1))
    assert "Nothing was started" in said(project.fab("launch", expect=1))
    assert not cloud.leftovers()
