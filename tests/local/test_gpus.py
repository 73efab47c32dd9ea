"""The GPUs that a trial on a `local` cluster is given. None of them is real."""

import re

from tests.support.fake_gpus import mig_uuid
from tests.support.gpus import HOST_PID
from tests.support.helpers import log_of, states, wait_until_started


def test_trials_on_local_get_the_named_mig_instances_that_are_free(project, nvidia, monkeypatch):
    nvidia.show({}, {"used": 9000, "apps": {HOST_PID: 8900}, "mig": [13, 8900, 13, 13]})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-cd0,MIG-cd1,MIG-cd3")
    keys = project.waiting_sweep(3)
    keys["command"] = 'echo "sees $CUDA_VISIBLE_DEVICES"; ' + keys["command"]
    sweep = project.local(workers=0).submit(keys)
    wait_until_started(sweep, 2)
    assert sorted(re.findall("sees (.*)", log_of(sweep))) == [mig_uuid(0), mig_uuid(3)]
    assert states(sweep) == ["queued", "running", "running"]
