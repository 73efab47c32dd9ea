"""The GPUs that trials on lab hosts are given. None of them is real."""

import re

from tests.support.fake_gpus import Nvidia, give_amd
from tests.support.gpus import FULL, HOST_PID
from tests.support.helpers import log_of, states, wait_until, wait_until_started


def test_each_trial_on_an_amd_node_gets_its_own_gpu(lab, project):
    (host,) = lab.start()
    give_amd(host, {"gfx": 100306}, {}, FULL, {})
    show = 'echo "sees $ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES/$CUDA_VISIBLE_DEVICES"; '
    keys = project.waiting_sweep(3, "/srv/go")
    keys["command"] = show + keys["command"]
    sweep = project.on(lab, activate="export HIP_VISIBLE_DEVICES=1").submit(keys)
    wait_until(lambda: "started" in log_of(sweep))
    assert project.on(lab, activate="export HIP_VISIBLE_DEVICES=1").nodes()[0].slots == 3
    wait_until_started(sweep, 2)
    assert sorted(re.findall("sees (.*)", log_of(sweep))) == ["1/0/0", "3/0/0"]


def test_in_a_container_a_sweep_waits_for_a_full_gpu_and_then_shares_it(lab, project):
    (host,) = lab.start()
    nvidia = Nvidia(host.bin, "/usr/local/bin")
    nvidia.show(FULL)
    cluster = project.on(lab, [{"host": "node1", "slots": 2}])
    first = cluster.submit(project.waiting_sweep(1, "/srv/go"))
    what = "no listed process, but 38.1 GiB in use and 100% busy"
    wait_until(lambda: what in "".join(first.status().waiting_for) or "started" in log_of(first))
    assert states(first) == ["queued"]
    assert what in project.fab("status").stdout
    nvidia.show({})
    wait_until_started(first, 1)
    nvidia.show(FULL | {"apps": {HOST_PID: 38900}})
    assert [(o.kind, o.gpus) for o in cluster.nodes()[0].occupants] == [("trial", (0,))]
    assert cluster.submit({"name": "second", "command": "true"}).wait().ok
