"""A trial's own files, in its folder and behind links that lead out of the workdir."""

import os
import shutil
import subprocess
import time
from pathlib import Path
from zipfile import ZipFile

import pytest

from agent import AgentError
from agent.checkpoints.directory import CheckpointDirectory
from agent.scope import Scope
from agent.workspace import build, link_views
from agent.workspace.outside_links import delete_own_folders
from agent.workspace.template import finish_template
from tests.helpers import log_of, said, states, wait_until, wait_until_started
from tests.lab.slurm import Slurm

SCOPE = Scope("c-1", "n")


class Node:
    """The agent's side alone: a template, and trials that borrow it."""

    def __init__(self, root):
        self.scratch, self.storage = root / "scratch", root / SCOPE.cluster
        self.template = self.storage / "templates/t"
        (self.template / "work").mkdir(parents=True)

    def write(self, *paths, text="old"):
        for path in paths:
            (self.scratch / path).parent.mkdir(parents=True, exist_ok=True)
            (self.scratch / path).write_text(text)

    def seal(self, before=(), **links):
        for name, target in links.items():
            (self.template / "work" / name).symlink_to(self.scratch / target)
        shell = {"activate": "", "env": {}, "timeout_s": 60}
        finish_template(SCOPE, str(self.template), "work", "code", {}, list(before), **shell)

    def start(self, trial, command=""):
        folder = self.storage / "sweeps/s" / trial
        folder.mkdir(parents=True, exist_ok=True)
        build.borrow(self.template, folder, command)
        return folder / "work"

    def end(self, work):
        """Why it fails, if it does."""
        rows = build.borrowed_rows(work.parent)
        problem = build.shared_write(self.template, work.parent, rows)
        build.give_back(work.parent, rows)
        return problem


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(link_views, "MAX_ENTRIES", 20)
    return Node(tmp_path)


def walked(folder):
    return {
        os.path.relpath(f"{inner}/{name}", folder): Path(inner, name).read_text()
        for inner, _, names in os.walk(folder)
        for name in names
    }


def own(work):
    return sorted(build.own_files(work.parent))


def test_each_trial_reads_what_is_there_and_keeps_what_it_writes(node):
    node.write("runs/best.pt", "runs/first/log.txt")
    (node.scratch / "runs/latest").symlink_to(node.scratch / "runs/first")
    node.seal(runs="runs", logs="runs/first")
    trials = {name: node.start(name) for name in ("aaaa", "bbbb")}
    for name, work in trials.items():
        assert walked(work / "runs") == {"best.pt": "old", "first/log.txt": "old"}
        for path in ("runs/best.pt", "runs/latest/new.txt", "logs/other.txt"):
            (work / path).write_text(name)
        assert (work / "runs").resolve().is_relative_to(node.scratch)
    for name, work in trials.items():
        assert node.end(work) == ""
        names = ["best.pt", "first/new.txt", "first/other.txt"]
        assert walked(work / "runs") == dict.fromkeys(names, name)
        assert own(work) == [f"work/runs/{path}" for path in names]
        again = walked(node.start(name) / "runs")
        assert again == {**dict.fromkeys(names, name), "first/log.txt": "old"}
    assert walked(node.scratch / "runs") == {"best.pt": "old", "first/log.txt": "old"}
    delete_own_folders(SCOPE, [str(node.storage)])
    assert os.listdir(node.scratch) == ["runs"]


@pytest.mark.parametrize("count", [5, 200])
@pytest.mark.parametrize("name", ["data", "imagenet"])
def test_a_data_set_is_whole_under_a_walk_and_nothing_is_left_beside_it(node, name, count):
    node.write(*(f"output/run/{n % 3}/{n}.jpg" for n in range(count)))
    node.seal(**{name: "output"})
    work = node.start("aaaa")
    assert walked(work / name) == walked(node.scratch / "output")
    assert (node.end(work), own(work), os.listdir(node.scratch)) == ("", [], ["output"])


def test_a_large_folder_of_outputs_still_gives_each_trial_its_own(node):
    node.write("runs/best.pt", *(f"runs/exp{n % 9}/{n}.txt" for n in range(200)))
    node.seal(runs="runs")
    before, work = walked(node.scratch / "runs"), node.start("aaaa")
    assert all((work / "runs" / path).read_text() == "old" for path in before)
    (work / "runs/best.pt").write_text("new")
    (work / "runs/mine").mkdir()
    (work / "runs/mine/last.pt").write_text("new")
    assert (node.end(work), own(work)) == ("", ["work/runs/best.pt", "work/runs/mine/last.pt"])
    assert walked(node.scratch / "runs") == before


def write_old_runs(node, top, *paths):
    """Those paths are older than many more runs than a trial can be given."""
    node.write(*(f"{top}/{path}" for path in paths), text="old and large")
    for path in [*(node.scratch / top).rglob("*")]:
        os.utime(path, (1, 1))
    for n in range(30):
        node.write(*(f"{top}/{run}/best.pt" for run in (f"2026-01-02_10-{n:02}", f"vit_lr{n}.5")))


@pytest.mark.parametrize("top", ["runs", "store"])
@pytest.mark.parametrize(
    ("save", "command", "code"),
    [
        ("best.pt", "", ""),
        ("baseline/best.pt", "--out=runs/baseline", ""),
        ("baseline/weights/best.pt", "", "out = 'runs/baseline'"),
        ("vit_lr0.01/best.pt", "--model vit --lr 1e-2", 'out = f"runs/{model}_lr{lr}"'),
        ("vit/lr0.01_bs32/best.pt", "vit 0.01", 'f"{model}/lr{lr}_bs{bs}"; default="32"'),
        ("bert/checkpoint-500/model.safetensors", "--output_dir runs/bert", ""),
        ("checkpoint-500/model.safetensors", "", ""),
    ],
)
def test_trials_keep_their_own_saves_in_an_old_run_of_a_large_folder(
    node, monkeypatch, top, save, command, code
):
    monkeypatch.setattr(link_views, "COPIED_OUTPUT_BYTES", 5)
    samples = [f"{os.path.dirname(save)}/samples/{n}.png".lstrip("/") for n in range(30)]
    write_old_runs(node, top, save, *samples)
    (node.template / "work/train.py").write_text(code)
    node.seal(**{top: top})
    before = walked(node.scratch / top)
    trials = {name: node.start(name, command) for name in ("aaaa", "bbbb")}
    for name, work in trials.items():
        assert all((work / top / path).read_text() == text for path, text in before.items())
        (work / top / save).write_text(name)
        (work / top / save).with_name("result.txt").write_text(name)
    for name, work in trials.items():
        assert (node.end(work), list(walked(work / top).values())) == ("", [name] * 2)
    assert walked(node.scratch / top) == before


def test_new_files_among_a_runs_many_samples_are_the_trials_own(node):
    write_old_runs(node, "runs", *(f"gan/samples/{n}.png" for n in range(30)), "gan/best.pt")
    node.seal(runs="runs")
    work = node.start("aaaa", "--samples runs/gan/samples")
    (work / "runs/gan/samples/new.png").write_text("new")
    assert (node.end(work), own(work)) == ("", ["work/runs/gan/samples/new.png"])


@pytest.mark.parametrize("name", ["data/faces", "faces"])
def test_a_data_set_that_the_command_names_among_the_runs_stays_one_link(node, name):
    write_old_runs(node, "scratch", *(f"{name}/train/{n % 3}/{n}.jpg" for n in range(200)))
    node.seal(scratch="scratch")
    work = node.start("aaaa", f"scratch/{name}/train")
    assert (work / "scratch" / name.partition("/")[0]).is_symlink()
    assert len(walked(work / "scratch" / name)) == 200


@pytest.mark.parametrize("save", ["best.pt", "models/best.pt", "new/deep/last.ckpt"])
def test_a_save_in_a_shared_data_set_never_counts_and_is_the_trials_own_next_time(node, save):
    node.write("sets/models/notes.txt", *(f"sets/train/{n}.jpg" for n in range(200)))
    for folder in ("sets", "sets/models"):
        os.utime(node.scratch / folder, (1, 1))
    node.seal(data="sets")
    for text in ("first", "second"):
        work = node.start("aaaa")
        assert len(walked(work / "data/train")) == 200
        (work / "data" / save).parent.mkdir(parents=True, exist_ok=True)
        (work / "data" / save).write_text(text)
        assert ("all trials shared it" in node.end(work)) == (text == "first")
    assert (own(work), (node.scratch / "sets" / save).read_text()) == (
        [f"work/data/{save}"],
        "first",
    )


def test_a_save_over_an_old_run_that_is_only_linked_never_counts(node):
    node.write("runs/old/weights/best.pt", *(f"runs/newer/{n}.txt" for n in range(20)))
    os.utime(node.scratch / "runs/old", (1, 1))
    node.seal(runs="runs")
    for text in ("first", "second"):
        work = node.start("aaaa")
        (work / "runs/old/weights/best.pt").write_text(text)
        os.utime(work / "runs/old/weights/best.pt", (time.time() + 1,) * 2)
        assert ("all trials shared it" in node.end(work)) == (text == "first")
    assert (node.scratch / "runs/old/weights/best.pt").read_text() == "first"


def test_a_run_by_hand_that_goes_on_meanwhile_is_not_the_trials(node):
    saves = ["runs/2026-01-02_10-30/last.pt", "runs/2026-01-02_10-30/checkpoint-5/optimizer.pt"]
    node.write(*saves, text="x" * 2_000_000)
    node.seal(runs="runs")
    work = node.start("aaaa")
    node.write(*saves, text="later")
    assert CheckpointDirectory(work.parent).scan() == []
    assert (node.end(work), own(work)) == ("", [])


def test_a_cache_in_a_shared_data_set_is_no_fault(node):
    node.write(*(f"sets/{n}.jpg" for n in range(200)))
    os.utime(node.scratch / "sets", (1, 1))
    node.seal(data="sets")
    work = node.start("aaaa")
    (work / "data/labels.cache").write_text("new")
    assert node.end(work) == ""


@pytest.mark.parametrize("path", ["runs/best.pt", "cache/features.npy"])
def test_a_file_too_large_to_copy_is_copied_once_a_trial_has_written_over_it(
    node, monkeypatch, path
):
    for limit in ("COPIED_LAST_RUN_BYTES", "COPIED_BYTES"):
        monkeypatch.setattr(link_views, limit, 1)
    node.write(path)
    node.seal(**{os.path.dirname(path): os.path.dirname(path)})
    for text in ("first", "second"):
        work = node.start("aaaa")
        (work / path).write_text(text)
        assert ("was written over" in node.end(work)) == (text == "first")
    assert (node.scratch / path).read_text() == "first"


def test_a_link_that_the_script_points_elsewhere_costs_the_user_no_file(node):
    node.write("runs/best.pt")
    node.seal(runs="runs")
    work = node.start("aaaa")
    (work / "runs").unlink()
    (work / "runs").symlink_to(node.scratch / "runs")
    node.end(work)
    assert walked(node.scratch / "runs") == {"best.pt": "old"}


def test_what_a_fenced_attempt_is_given_goes_behind_its_link(node):
    node.write("runs/best.pt", "runs/base.txt")
    node.seal(runs="runs")
    given = node.storage / "sweeps/s/aaaa.1/work/runs/best.pt"
    given.parent.mkdir(parents=True)
    given.write_text("given")
    work = node.start("aaaa.1")
    assert walked(work / "runs") == {"best.pt": "given", "base.txt": "old"}
    assert given.resolve().is_relative_to(node.scratch)


def test_only_a_shipped_link_must_lead_somewhere(node):
    with pytest.raises(AgentError, match="scratch/runs, where the link `runs` leads, does not"):
        node.seal(runs="runs")
    node.write("runs/a")
    made = "mkdir -p env/bin; touch env/pyvenv.cfg; ln -s /usr env/bin/x; ln -s /no/where later"
    node.seal(before=[made])
    work = node.start("aaaa")
    assert (os.readlink(work / "later"), os.readlink(work / "env/bin/x")) == ("/no/where", "/usr")


def test_a_copy_of_a_shared_file_can_be_made_again_by_the_next_attempt(node):
    with (node.template / "work/set.zip").open("wb") as file:
        file.truncate(40_000_000)
    node.seal()
    work = node.start("aaaa")
    (work / "log").mkdir()
    shutil.copy(work / "set.zip", work / "log")
    node.end(work)
    assert (node.start("aaaa") / "log/set.zip").stat().st_mode & 0o200


TRAIN = """
import os, shutil, sys, zipfile
os.makedirs("log", exist_ok=True)
shutil.copy(__file__, "log")
shutil.copytree("pkg", "log/pkg", dirs_exist_ok=True)
open("pkg/version.py", "w").write("by the script")
print("read", open("runs/base.txt").read())
if not os.path.exists("runs/state.txt"):
    open("runs/state.txt", "w").write(sys.argv[1])
    with zipfile.ZipFile("runs/best.pt", "w") as file:
        file.writestr("n", sys.argv[1])
    sys.exit(1)
print("score:", zipfile.ZipFile("runs/best.pt").read("n").decode())
"""


def write_training(project, runs):
    project.write("train.py", TRAIN)
    project.write("pkg/version.py", "")
    (project.folder / "runs").symlink_to(runs)
    return {"command": "python3 train.py {{n}}", "parameters": {"n": [1, 2]}, "retries": 1}


def check_training(sweep):
    assert [(r.params["n"], r.metrics.get("score")) for r in sweep.wait()] in (
        [(1, 1), (2, 2)],
        [(2, 2), (1, 1)],
    ), log_of(sweep)
    for result in sweep.results():
        (fetched,) = sweep.fetch(trial=result.trial)
        assert int(ZipFile(fetched.folder / "work/runs/best.pt").read("n")) == result.params["n"]
        assert sorted(os.listdir(fetched.folder / "work/runs")) == ["best.pt", "state.txt"]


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


def test_a_link_that_only_looks_ignored_is_shown_where_the_node_has_its_folder(project):
    base = project.write("../scratch/runs/base.txt", "base")
    project.write("../scratch/sets/a", "")
    project.write(".gitignore", "runs/\ndata/\nprivate\n")
    (project.folder / "private").symlink_to(base.parent)
    (project.folder / "data").symlink_to(base.parent.parent / "sets")
    file = write_training(project, base.parent)
    file["command"] += " && [ ! -L data ] && [ ! -L private ]"
    cluster = project.local(0, setup=[f"rm -r '{base.parent.parent}/sets'"])
    check_training(cluster.submit(file))
    assert os.listdir(base.parent) == ["base.txt"]


SAVES_IN_DATA = """
import os, sys
assert os.path.exists("data/tokens.txt")
best = os.path.join(*sys.argv[2:])
assert not os.path.exists(best), "another trial's"
os.makedirs(os.path.dirname(best), exist_ok=True)
open(best, "w").write(sys.argv[1])
print("score:", open(best).read())
"""


@pytest.mark.parametrize("path", ["data/models/best.pt", "data models best.pt"])
@pytest.mark.parametrize("kind", ["", "node:"])
def test_trials_that_save_in_data_never_share_a_save(project, path, kind):
    sets = project.write("../sets/tokens.txt", "").parent.resolve()
    project.write("train.py", SAVES_IN_DATA)
    file = {"command": "python3 train.py {{n}} " + path, "parameters": {"n": [1, 2]}}
    sweep = project.local(0, data={"data": f"{kind}{sets}"}, slots=1).submit(file)
    if " " in path:  # nothing tells beforehand
        assert [result.state for result in sweep.wait()].count("failed") >= 1
        sweep.resume()
    assert sweep.wait().ok, log_of(sweep)
    for result in sweep.results():
        (fetched,) = sweep.fetch(trial=result.trial)
        assert walked(fetched.folder / "work/data") == {"models/best.pt": str(result.params["n"])}


@pytest.mark.parametrize("kind", ["", "node:"])
def test_data_that_is_only_read_is_a_link_that_may_hold_a_cache(project, kind):
    sets = project.write("../sets/model.pt", "pretrained").parent.resolve()
    command = "test -L data && touch data/cache-{{n}}"
    cluster = project.local(0, data={"data": f"{kind}{sets}"})
    assert cluster.submit({"command": command, "parameters": {"n": [1, 2]}}).wait().ok


def test_a_trials_own_saves_are_not_shared_for_lying_within_a_data_folder(project):
    disk = project.write("../disk/runs/readme", "").parent.parent.resolve()
    cluster = project.local(0, data={"data": f"node:{disk}"}, shared={"path": f"{disk}/runs"})
    assert cluster.submit({"command": "test -L data && touch best.pt ../../last.pt"}).wait().ok


def test_a_file_of_metrics_behind_a_link_is_read_but_not_an_earlier_runs(project):
    old = project.write("../scratch/runs/old/metrics.csv", "step,score\n1,9\n")
    (project.folder / "runs").symlink_to(old.parent.parent)
    command = "mkdir runs/new; printf 'step,score\\n1,%s\\n' {{n}} > runs/new/metrics.csv"
    metric = {"name": "score", "goal": "maximize"}
    file = {"command": command, "parameters": {"n": [1, 2]}, "metric": metric}
    assert [result.metrics["score"] for result in project.local(0).submit(file).wait()] == [2, 1]


def test_jobs_have_the_repository_and_their_own_folders_behind_a_link(lab, project):
    cluster = Slurm(lab).cluster(project)
    lab.hosts[0].run("mkdir /srv/runs; echo base > /srv/runs/base.txt")
    file = write_training(project, "/srv/runs")
    check_training(cluster.submit(file | {"command": f"{commit_all()} && {file['command']}"}))


@pytest.mark.timeout(900)
def test_instances_have_the_repository_and_their_own_folders_behind_a_link(cloud, project):
    runs = "/var/tmp/scratch/runs"
    file = write_training(project, runs)
    cluster = project.on_aws(1, setup=[f"mkdir -p {runs}; echo base > {runs}/base.txt"])
    file["command"] = f"{commit_all()} && {file['command']}"
    assert any(runs in note for note in cluster.plan_launch().notes)
    cluster.launch()
    check_training(cluster.submit(file, hosts="worker-1"))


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


def commit_all():
    """Returns a command that succeeds where git names that commit."""
    script = "git init -q; git add -A; git -c user.name=a -c user.email=a@b commit -qm x"
    commit = subprocess.check_output(f"{script}; git rev-parse HEAD", shell=True, text=True)
    return f"test $(git rev-parse HEAD) = {commit.strip()} && git diff --quiet -- train.py"
