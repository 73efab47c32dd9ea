"""Files that are saved together are kept, restored and moved together. No cluster takes part."""

import functools
import os
import random

import pytest

from agent.checkpoints import saves, watcher
from agent.checkpoints.directory import CheckpointDirectory
from agent.checkpoints.resuming import put_back
from agent.checkpoints.watcher import CheckpointWatcher
from agent.files import write_json
from agent.trial_folder.own_links import LINKS
from tests.support.checkpoints import chosen, new_watcher, put, resumed, step_in
from tests.support.checkpoints import saved as save_afresh

LAYOUTS = [
    ["work/model.pt", "work/optimizer.pt"],
    ["work/optimizer.pt", "work/model.pt"],
    ["work/G.pth", "work/D.pth"],
    ["work/nets/model.pt", "checkpoints/opt.pt", "work/ema.pt", "work/state.json"],
    ["work/model_{}.pt", "work/optimizer_{}.pt"],
    ["work/models/{}.pt", "work/optim/{}.pt", "work/models/meta_{}.json"],
    ["work/model_epoch{}.pt", "work/optimizer.pt"],
    ["work/model.pt", "work/optimizer_{}.pt"],
    ["work/out/{}/model.pt", "work/out/{}/optimizer.pt"],
    ["work/model_rank0.pt", "work/model_rank1.pt", "work/optim_rank0.pt", "work/optim_rank1.pt"],
    [f"work/{name}.pt" for name in "abcdefghij"],
]


saved = functools.cache(save_afresh)


def write(root, name, step):
    text = name.endswith(".json") and str(step).encode()
    return put(root, name.format(step), text or saved(step, optimizer="opt" in name))


def train(root, names, steps, watching=None):
    """With a look after each file, if there is a watcher."""
    for step in steps:
        for name in names:
            write(root, name, step)
            if watching:
                watching.look()


def newest_steps(root, names):
    """What a script would load, if it took the highest number of each."""
    read = {".json": lambda file: int(file.read_text())}
    return {
        max((read.get(file.suffix, step_in)(file) for file in files), default=None)
        for files in (root.glob(name.format("[0-9]*")) for name in names)
    }


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # which would take most of the time
    (tmp_path / "t").mkdir()
    return tmp_path / "t"


@pytest.mark.parametrize("moves", [False, True], ids=["stays", "moves"])
@pytest.mark.parametrize("cut", ["not", "unseen end", "between", "unseen between", "within"])
@pytest.mark.parametrize("names", LAYOUTS, ids=lambda names: "+".join(names[:2]))
def test_a_resume_gets_one_save(root, names, cut, moves):
    watching = new_watcher(root)
    train(root, names, [11, 12], watching)
    written = names if cut in ("not", "unseen end") else names[:-1]
    train(root, written, [13], None if "unseen" in cut else watching)
    if cut == "within":
        put(root, names[-1].format(13), b"PK")
    folder, found = resumed(root, moves)
    expected = 13 if written is names else 12
    assert newest_steps(folder, names) == {expected}
    assert step_in(folder / found.checkpoint.path) == expected
    assert "opt" not in found.checkpoint.path


@pytest.mark.parametrize("names", LAYOUTS, ids=lambda names: "+".join(names[:2]))
def test_a_signal_waits_from_the_first_file_of_a_save_to_its_last(root, names, monkeypatch):
    monkeypatch.setattr(watcher, "FOLDER_REST_S", 999)
    watching = new_watcher(root)
    train(root, names[:1], [11], watching)
    assert watching.is_amid_a_save()  # nothing tells yet what a save is
    train(root, names[1:], [11], watching)
    train(root, names, [12], watching)
    for watching in (watching, new_watcher(root)):  # noqa: B020 - and the next attempt knows it at once
        assert not watching.is_amid_a_save()
        step = 1 + max(newest_steps(root, names))
        for name in names:
            write(root, name, step)
            watching.look()
            assert watching.is_amid_a_save() == (name != names[-1])


@pytest.mark.parametrize("seed", range(20))
def test_however_few_writes_are_seen_no_resume_is_mixed(root, seed):
    chance = random.Random(seed)
    names, watching = chance.choice(LAYOUTS[:9]), new_watcher(root)
    train(root, names, [10], watching)
    step = 10
    for _ in range(3):
        writes = [(name, n) for n in range(step + 1, step + 6) for name in names]
        for name, number in writes[: chance.randrange(len(writes))]:
            write(root, name, number)
            if chance.random() < 0.4:
                watching.look()
        resumed(root, False)
        (reached,) = newest_steps(root, names)
        assert reached >= step
        step, watching = reached, new_watcher(root)
        watching.look()


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("names", [LAYOUTS[n] for n in (4, 5, 8)], ids=lambda names: names[0])
def test_numbers_pair_the_files_of_a_folder_that_nobody_watched(root, names, moves):
    train(root, names, [10, 20, 30])
    (root / names[0].format(10)).unlink()
    write(root, names[0], 40)
    folder, found = resumed(root, moves)
    assert (newest_steps(folder, names), found.checkpoint.path) == ({30}, names[0].format(30))


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("torn", [False, True])
def test_copies_with_no_record_are_paired_by_their_times(root, moves, torn):
    """Folders of the first release have none."""
    names, watching = LAYOUTS[0], new_watcher(root)
    buffer = put(root, "work/replay_buffer.pkl", b"of a format that does not tell")
    for step in (1, 2, 3):
        train(root, names[: 1 if step == 3 else 2], [step], watching)
        train(root, ["work/time.log"], range(5))
    if torn:
        put(root, names[1], b"PK")
    for name in ("kept/saves.json", ".rested.json"):
        (root / name).unlink()
    folder, found = resumed(root, moves)
    assert (found.checkpoint.path, newest_steps(folder, names)) == (names[0], {2})
    assert (folder / "work" / buffer.name).exists()


def test_a_pattern_names_the_file_to_pass_and_its_partners_follow_it(root):
    names = ["work/actor.pt", "work/critic.pt", "work/optimizer.pt"]
    watching = CheckpointWatcher(CheckpointDirectory(root, "actor.pt"), 0, set, pytest.fail)
    train(root, names, [1, 2], watching)
    train(root, names[:2], [3], watching)
    folder, found = resumed(root, True, pattern="actor.pt")
    assert (newest_steps(folder, names), found.checkpoint.path) == ({2}, names[0])


@pytest.mark.parametrize("names", [LAYOUTS[0], LAYOUTS[4]], ids=["in place", "numbered"])
def test_a_crash_on_a_save_takes_all_of_it_back_and_all_of_it_can_return(root, names):
    train(root, names, [11, 12, 13], new_watcher(root))
    stamp = resumed(root, False)[1].checkpoint.stamp
    _, found = resumed(root, False, [stamp])
    assert newest_steps(root, names) == {12}
    put_back(root, 2, found.doubted)
    assert newest_steps(root, names) == {13}


def test_a_first_optimizer_waits_for_its_weights(root, monkeypatch):
    for name in ("NEAR_S", "FIRST_WEIGHTS_S"):
        monkeypatch.setattr(saves, name, 0)
    watching = new_watcher(root)
    train(root, ["work/optimizer.pt"], [1], watching)
    assert watching.is_amid_a_save()
    train(root, ["work/model.pt"], [1], watching)
    assert not watching.is_amid_a_save()


def test_half_of_a_first_save_is_no_checkpoint(root):
    watching = new_watcher(root)
    train(root, ["work/model.pt"], [1], watching)
    put(root, "work/optimizer.pt", b"PK")
    assert chosen(root) is None
    assert not os.listdir(root / "work")


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (["init.pt", "model.pt", "optimizer.pt"], ["model.pt", "optimizer.pt"]),
        (["model.pt", "optimizer.pt", "best.pt"], ["model.pt", "optimizer.pt"]),
        (["model.pt", "best.pt", "optimizer.pt"], ["model.pt", "optimizer.pt"]),
    ],
)
def test_a_file_that_is_not_in_each_save_holds_none_back(root, first, later):
    watching = new_watcher(root)
    train(root, [f"work/{name}" for name in first], [1], watching)
    train(root, [f"work/{name}" for name in later], [2], watching)
    assert not watching.is_amid_a_save()
    assert (chosen(root), step_in(root / "work/model.pt")) == ("work/model.pt", 2)


def test_what_is_saved_at_another_pace_parts_no_pair(root):
    names, watching = LAYOUTS[0], new_watcher(root)
    for step in (1, 2, 3):
        train(root, ["work/samples.pt"], range(3), watching)
        train(root, names[: 1 if step == 3 else 2], [step], watching)
    resumed(root, False)
    assert newest_steps(root, names) == {2}


def test_one_state_under_two_names_needs_only_one(root):
    watching = new_watcher(root)
    for step, name in [(n, name) for n in (1, 2, 3) for name in (f"epoch={n}", "last")][:-1]:
        put(root, f"checkpoints/{name}.ckpt", saved(step))
        watching.look()
    assert chosen(root) == "checkpoints/epoch=3.ckpt"


def test_a_save_is_over_once_the_training_goes_on(root, monkeypatch):
    watching = new_watcher(root)
    train(root, ["work/ckpt.pt", "work/model.pt"], [1, 2], watching)
    train(root, ["work/ckpt.pt"], [3], watching)
    assert watching.is_amid_a_save()
    watching.progress_at = watcher.time.monotonic() + saves.PATIENCE_S
    watching.look()
    assert not watching.is_amid_a_save()
    assert (chosen(root), step_in(root / "work/ckpt.pt")) == ("work/ckpt.pt", 3)


@pytest.mark.parametrize("log", ["work/episode_state.txt", "work/rollouts.h5"])
def test_a_file_that_stays_open_does_not_keep_every_save_open(root, log):
    names, writing = LAYOUTS[0], []
    watching = new_watcher(root, writing=writing)
    for step in range(1, 8):
        train(root, names, [step], watching)
        put(root, log, b"row\n" * 200 * step)
        watching.look()
        writing[:] = [log]
    assert not watching.is_amid_a_save()
    resumed(root, False)
    assert newest_steps(root, names) == {7}


@pytest.mark.parametrize("names", [LAYOUTS[0], LAYOUTS[6]], ids=["in place", "half numbered"])
def test_a_search_that_the_program_overtakes_pairs_nothing(root, names, monkeypatch):
    watching, scan, steps = new_watcher(root), CheckpointDirectory.scan, iter(range(13, 99))
    train(root, names, [11, 12], watching)

    def overtaken(directory):
        """It has the weights of one save, and the optimizer of the next."""
        weights = [family for family in scan(directory) if "model" in family[0].path]
        if directory.root == root:
            train(root, names, [next(steps)])
        return weights + [family for family in scan(directory) if "model" not in family[0].path]

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointDirectory, "scan", overtaken)
        for _ in range(3):
            watching.look()
    train(root, names[:1], [next(steps)], watching)
    resumed(root, False)
    assert len(newest_steps(root, names)) == 1


@pytest.mark.parametrize("names", [LAYOUTS[0], LAYOUTS[7]], ids=["in place", "half numbered"])
def test_a_first_look_amid_a_later_save_does_not_turn_the_order_around(root, names, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(watcher.time, "monotonic", lambda: -99)
        watching = new_watcher(root)
    train(root, names, [11, 12])
    train(root, names[:1], [13], watching)
    train(root, names[1:], [13], watching)
    train(root, names, [14], watching)
    train(root, names[:1], [15], watching)
    resumed(root, False)
    assert newest_steps(root, names) == {14}


def test_with_no_whole_save_left_weights_do_not_get_an_older_optimizer(root):
    names, watching = LAYOUTS[0], new_watcher(root)
    train(root, names[:1], [1], watching)
    put(root, names[1], b"PK")
    watching.look()
    train(root, [names[1], *names], [1])
    train(root, names[:1], [2])
    assert chosen(root) is None


def test_ranks_may_finish_in_any_order(root):
    names, watching = LAYOUTS[9], new_watcher(root)
    for step in range(1, 6):
        train(root, random.Random(step).sample(names, 4 if step < 5 else 2), [step], watching)
    resumed(root, False)
    assert newest_steps(root, names) == {4}


def test_a_script_that_deletes_as_it_goes_still_has_a_whole_save(root):
    names, watching = LAYOUTS[4], new_watcher(root)
    for name, step in [(name, step) for step in (11, 12, 13) for name in names][:-1]:
        write(root, name, step)
        (root / name.format(step - 1)).unlink(missing_ok=True)
        watching.look()
    assert (chosen(root), newest_steps(root, names)) == ("work/model_12.pt", {12})


def test_the_copies_are_of_two_saves_however_long_it_trains(root):
    train(root, LAYOUTS[0], range(1, 15), new_watcher(root))
    assert sorted(map(step_in, root.glob("kept/*/work/*"))) == [13, 13, 14, 14]


@pytest.mark.parametrize("names", [LAYOUTS[4], ["work/ckpt_{}.pt", "checkpoints/optim_{}.pt"]])
def test_keep_checkpoints_counts_whole_saves(root, names):
    def left():
        return sorted(step_in(file) for name in names for file in root.glob(name.format("*")))

    watching = new_watcher(root, keep=1)
    train(root, [*names, "work/predictions_{}.pt"], [11, 12, 13], watching)
    assert left() == [13, 13]
    train(root, names[:1], [14], watching)
    assert left() == [13, 13, 14]
    train(root, [names[1], "work/predictions_{}.pt"], [14], watching)
    assert (left(), len(list(root.glob("work/predictions_*")))) == ([14, 14], 4)


def test_weights_that_are_saved_more_often_than_their_optimizer_go_back_to_it(root):
    watching = new_watcher(root, keep=1)
    for step in range(1, 9):
        train(root, ["work/ckpt_step{}.pt", "work/optim_step{}.pt"][: 2 - bool(step % 3)], [step])
        watching.look()
    assert chosen(root) == "work/ckpt_step6.pt"


@pytest.mark.parametrize(("apart_s", "moved"), [(1, 4), (45, 4), (600, 1)])
def test_a_move_takes_the_files_of_ranks_that_save_in_turn(root, apart_s, moved):
    for rank in range(4):
        os.utime(put(root, f"work/ckpt_{rank}.pt"), (moment := 1.7e9 + rank * apart_s, moment))
    folder, _ = resumed(root, True)
    assert sorted(os.listdir(folder / "work")) == [f"ckpt_{n}.pt" for n in range(4)][-moved:]


def test_a_move_takes_large_shards_and_buffers_but_no_environment(root):
    watching, large = new_watcher(root), bytes(range(256)) * 5000
    put(root, "work/.venv/pyvenv.cfg", b"")
    put(root, "work/env/pyvenv.cfg", b"")
    put(root, "work/env/lib/last.pth")
    names = ["model-00001-of-00002.bin", "model-00002-of-00002.bin", "memory.npz", "rms.pkl"]
    for name in names:
        put(root, f"work/{name}", large)
    for name in (shards := [f"ckpt_{rank}.pt" for rank in range(3)]):
        put(root, f"work/{name}")
    watching.look()
    folder, _ = resumed(root, True)
    assert sorted(os.listdir(folder / "work")) == sorted(names + shards)


@pytest.mark.parametrize("moves", [False, True])
def test_saves_are_found_behind_the_trials_own_links_and_no_others(root, tmp_path, moves):
    (root / "work").mkdir()
    for name in ("runs", "others"):
        (tmp_path / name).mkdir()
        (root / "work" / name).symlink_to(tmp_path / name)
    write_json(root / LINKS, {"work/runs": os.path.realpath(tmp_path / "runs")})
    names, watching = ["work/runs/model.pt", "work/runs/optimizer.pt"], new_watcher(root)
    train(root, names, [1, 2], watching)
    train(root, [names[0], "work/others/ckpt.pt"], [3], watching)
    folder, found = resumed(root, moves)
    assert (found.checkpoint.path, newest_steps(folder, names)) == (names[0], {2})
    assert (root / "work/runs").is_symlink()
