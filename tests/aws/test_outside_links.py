"""A trial's own files, in its folder and behind links that lead out of the workdir."""

import pytest

from tests.support.outside_links import check_training, commit_all, write_training


@pytest.mark.timeout(900)
def test_instances_have_the_repository_and_their_own_folders_behind_a_link(cloud, project):
    runs = "/var/tmp/scratch/runs"
    file = write_training(project, runs)
    cluster = project.on_aws(1, setup=[f"mkdir -p {runs}; echo base > {runs}/base.txt"])
    file["command"] = f"{commit_all()} && {file['command']}"
    assert any(runs in note for note in cluster.plan_launch().notes)
    cluster.launch()
    check_training(cluster.submit(file, hosts="worker-1"))
