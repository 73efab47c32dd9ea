"""Slurm's words, what they mean for a trial, and the queue's place in the scheduler."""


def test_max_slices_alone_gets_a_notice_except_on_slurm(project):
    sweep = {"command": "true", "max_slices": 2}
    assert "does nothing without `time_slice`" in project.local().preview(sweep).notices[0]
    project.write("cluster.yaml", {"name": "hpc", "provider": "slurm", "hosts": "login.invalid"})
    assert project.load().preview(sweep | {"nodes": 4}).notices == []
