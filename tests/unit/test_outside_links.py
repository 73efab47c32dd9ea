"""A trial's own files, in its folder and behind links that lead out of the workdir."""

import os
import shutil
import time

import pytest

from agent import AgentError
from agent.checkpoints.directory import CheckpointDirectory
from agent.scope import Scope
from agent.workspace import build, link_views
from agent.workspace.outside_links import delete_own_folders
from agent.workspace.template import finish_template
from tests.support.agent_requests import template_request
from tests.support.outside_links import walked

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
        finish_template(SCOPE, template_request(self.template, before))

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
    delete_own_folders(SCOPE, {"storages": [str(node.storage)]})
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
