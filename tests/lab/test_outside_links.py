"""A trial's own files, in its folder and behind links that lead out of the workdir."""

import os

import pytest

from tests.support.helpers import log_of, said, states, wait_until, wait_until_started
from tests.support.lab.slurm import Slurm
from tests.support.outside_links import check_training, commit_all, write_training


def test_trials_on_a_host_copy_their_source_twice_and_save_behind_a_link(lab, project):
    (host,) = lab.start()
    runs = f"{host.run('pwd').strip()}/scratch/runs"
    file, cluster = write_training(project, runs), project.on(lab, slots=2)
    assert f"{runs}, where the link `runs` leads" in said(project.fab("doctor", expect=1))
    sweep = cluster.submit(file)
    sweep.wait()
    assert states(sweep) == ["queued"] * 2
    assert f"{runs}, where the link `runs` leads, does not exist" in sweep.status().waiting_for[0]
    host.run(f"mkdir -p {runs}; cd {runs}; echo base > base.txt; echo 9 > best.pt")
    sweep.resume()
    check_training(sweep)
    assert cluster.shutdown(delete_storage=True).ok
    assert host.run("cd scratch; ls -A; cat runs/best.pt").split() == ["runs", "9"]


def test_jobs_have_the_repository_and_their_own_folders_behind_a_link(lab, project):
    cluster = Slurm(lab).cluster(project)
    lab.hosts[0].run("mkdir /srv/runs; echo base > /srv/runs/base.txt")
    file = write_training(project, "/srv/runs")
    check_training(cluster.submit(file | {"command": f"{commit_all()} && {file['command']}"}))


def test_a_rank_on_another_node_has_its_own_disk_behind_the_link(lab, project):
    hosts = lab.start(2)
    for host in hosts:
        host.run("mkdir -p /tmp/scratch/runs; hostname > /tmp/scratch/runs/base.txt")
    (project.folder / "runs").symlink_to("/tmp/scratch/runs")
    command = 'test "$(cat runs/base.txt)" = "$(hostname)" && echo $RANK > runs/mine'
    cluster = project.on(lab, shared={"path": "/srv"})
    sweep = cluster.submit({"command": command, "nodes": 2})
    assert sweep.wait().ok, log_of(sweep)
    for host in hosts:
        listing = "find /tmp/scratch -type f -printf '%f\\n' | sort"
        wait_until(lambda: host.run(listing).split() == ["base.txt", "mine"])  # noqa: B023
    assert cluster.shutdown(delete_storage=True).ok
    assert [host.run("ls -A /tmp/scratch") for host in hosts] == ["runs\n"] * 2


SAVER = """
import glob, os, time, zipfile
path = os.environ.get("CLUSTERTOOL_CHECKPOINT")
print("score:", zipfile.ZipFile(path).read("n").decode() if path else 0)
if not path:
    for name, n in [("best", "5"), ("step-6", "6"), ("step-7", "7")]:
        with zipfile.ZipFile(f"runs/{name}.pt", "w") as file:
            file.writestr("n", n)
        while not glob.glob("../kept/*/work/runs/*.pt"):  # a safe copy, soon out of date
            time.sleep(0.1)
    print("started")
    time.sleep(600)
"""


@pytest.mark.parametrize("runs", ["/tmp/scratch/runs", "/srv/scratch/runs"])
def test_a_trial_that_moves_resumes_from_its_own_save_behind_the_link(lab, project, runs):
    for host in lab.start(2):
        host.run(f"mkdir -p {runs}; cd {runs}; python3 -m zipfile -c step-9.pt /etc/hostname")
    (project.folder / "runs").symlink_to(runs)
    project.write("saver.py", SAVER)
    cluster = project.on(lab, ["node1"], shared={"path": "/srv"})
    sweep = cluster.submit({"command": "python3 saver.py"})
    wait_until_started(sweep, 1)
    project.on(lab, ["node2"], shared={"path": "/srv"}).launch()
    (result,) = sweep.wait()
    assert (result.node, result.metrics) == ("node2", {"score": 7}), log_of(sweep)
    (fetched,) = sweep.fetch()
    assert set(os.listdir(fetched.folder / "work/runs")) - {"step-6.pt"} == {"best.pt", "step-7.pt"}
    assert not list(lab.shared.glob("*/sweeps/*/*.carr*"))
