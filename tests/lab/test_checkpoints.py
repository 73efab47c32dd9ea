"""Which checkpoint an attempt gets, on real torch files. No cluster takes part."""

import io
import json
import os
import pickle
import struct
import zipfile

import pytest

from agent.checkpoints import layouts
from agent.checkpoints.directory import CheckpointDirectory
from agent.checkpoints.resuming import put_back, resume
from agent.checkpoints.watcher import CheckpointWatcher
from tests.support.checkpoints import chosen, new_watcher, put, saved, step_in


def tensors():
    header = json.dumps({"w": {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]}}).encode()
    return struct.pack("<Q", len(header)) + header + b"123456789"


def put_trainer(root, step, **changes):
    files = {
        "model.safetensors": tensors(),
        "training_args.bin": saved(),
        "optimizer.pt": saved(),
        "trainer_state.json": b"{}",
    }
    for name, data in (files | {k.replace("__", "."): v for k, v in changes.items()}).items():
        if data is not None:
            put(root, f"checkpoints/checkpoint-{step}/{name}", data)


@pytest.mark.parametrize(
    "names",  # the newest is first, and is written first, so that times mislead
    [
        ["checkpoints/ckpt-1000.pt", "checkpoints/ckpt-999.pt"],
        ["work/model_10.pth", "work/model_9.pth"],
        ["work/resnet50_epoch10.pth.tar", "work/resnet50_epoch9.pth.tar"],
        ["work/epoch=10-step=5.ckpt", "work/epoch=9-step=900.ckpt"],
        [
            "work/loss=0.10-epoch=10.ckpt",
            "work/loss=0.95-epoch=9.ckpt",
            "work/loss=nan-epoch=1.ckpt",
        ],
        [
            "work/lightning_logs/version_0/checkpoints/epoch=3-step=400.ckpt",
            "work/lightning_logs/version_1/checkpoints/epoch=0-step=100.ckpt",
        ],
        ["work/anything_12", "work/anything_2"],
    ],
)
def test_the_highest_step_wins(tmp_path, names):
    for name in names:
        put(tmp_path, name)
    assert chosen(tmp_path) == names[0]


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("checkpoints/last.ckpt", "checkpoints/last-v1.ckpt"),
        ("checkpoints/epoch=1-step=9.ckpt", "checkpoints/last.ckpt"),
        ("work/outputs/2026-01-02/23-00-00/ckpt.pt", "work/outputs/2026-01-03/01-00-00/ckpt.pt"),
        ("work/fold2_epoch9.pt", "work/fold1_epoch1.pt"),
        ("work/phase1_epoch5.pt", "work/phase2_epoch1.pt"),
        ("work/task1/ckpt_500.pt", "work/task2/ckpt_100.pt"),
        ("work/ckpt_1.pt", "work/ckpt_0.pt"),
    ],
)
def test_the_later_wins_where_numbers_do_not_compare(tmp_path, older, newer):
    put(tmp_path, older)
    put(tmp_path, newer)
    assert chosen(tmp_path) == newer


def test_weights_alone_caches_drafts_and_our_own_files_lose_to_training_state(tmp_path):
    put(tmp_path, "work/run.pt")
    for name in ("best_model.pt", "optimizer.pt", "model.pt"):
        put(tmp_path, f"work/{name}", saved(optimizer=name == "optimizer.pt"))
    for name in ("data/train.pt", ".cache/x.pt", "ckpt.pt.tmp", "tmp-checkpoint-5/optimizer.pt"):
        put(tmp_path, f"work/{name}")
    put(tmp_path, "work/epoch_3/sample.png", b"png")
    put(tmp_path, "work/checkpoint.log", b"text")
    put(tmp_path, "result-1.json", b"{}")
    assert chosen(tmp_path) == "work/run.pt"
    assert not (tmp_path / "set-aside").exists()


@pytest.mark.parametrize("damage", ["empty", "two bytes", "half", "last byte", "hole", "zeros"])
def test_a_torn_file_is_moved_out_of_sight_and_kept(tmp_path, damage):
    whole = saved()
    middle = whole.index(struct.pack("<f", 1.0) * 9) + 400
    torn = {
        "empty": b"",
        "two bytes": whole[:2],
        "half": whole[: len(whole) // 2],
        "last byte": whole[:-1],
        "hole": whole[:middle] + bytes(64) + whole[middle + 64 :],
        "zeros": bytes(len(whole)),
    }[damage]
    put(tmp_path, "checkpoints/step-1.pt")
    put(tmp_path, "checkpoints/step-2.pt", torn)
    (tmp_path / "checkpoints/last.pt").symlink_to("step-2.pt")
    assert chosen(tmp_path) == "checkpoints/step-1.pt"
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["last.pt", "step-1.pt"]
    assert os.readlink(tmp_path / "checkpoints/last.pt") == "step-1.pt"
    assert (tmp_path / "set-aside/attempt-2/checkpoints/step-2.pt").read_bytes() == torn


@pytest.mark.parametrize(
    "changes",
    [
        {"trainer_state__json": None},
        {"trainer_state__json": b'{"global_st'},
        {"checkpoint-is-incomplete__txt": b""},
        {"model__safetensors": tensors()[:-1]},
        {"optimizer__pt": b""},
    ],
)
def test_a_trainers_folder_counts_only_when_all_of_it_is_there(tmp_path, changes):
    put_trainer(tmp_path, 999)
    put_trainer(tmp_path, 1000, **changes)
    put(tmp_path, "checkpoints/model.safetensors", tensors())
    assert chosen(tmp_path) == "checkpoints/checkpoint-999"
    assert not (tmp_path / "checkpoints/checkpoint-1000").exists()


def test_a_folder_with_no_marker_counts_once_it_was_seen_at_rest_or_has_a_successor(tmp_path):
    def put_ray(number, *names):
        for name in names:
            put(tmp_path, f"work/checkpoint_{number:06}/{name}", pickle.dumps(number))

    put_ray(9, "model.pkl", "meta")
    put_ray(10, "model.pkl", "meta")
    assert chosen(tmp_path) == "work/checkpoint_000009"
    put_ray(10, "model.pkl", "meta")
    new_watcher(tmp_path).look(is_at_rest=True)
    assert chosen(tmp_path, number=3) == "work/checkpoint_000010"
    put_ray(11, "model.pkl")
    new_watcher(tmp_path).look(is_at_rest=True)
    assert chosen(tmp_path, number=4) == "work/checkpoint_000010"


def test_a_file_of_unknown_format_counts_only_if_it_was_seen_closed(tmp_path):
    put(tmp_path, "work/snap_1.dat", b"whole")
    CheckpointWatcher(
        CheckpointDirectory(tmp_path, "snap_*.dat"), 0, lambda: (), pytest.fail
    ).look()
    put(tmp_path, "work/snap_2.dat", b"wh")
    put(tmp_path, "work/other.pt")
    CheckpointWatcher(
        CheckpointDirectory(tmp_path, "snap_*.dat"), 0, lambda: ["work/snap_2.dat"], pytest.fail
    ).look()
    assert chosen(tmp_path, pattern="snap_*.dat") == "work/snap_1.dat"


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Trap()))
    put(tmp_path, "checkpoints/state.pkl", pickle.dumps(Trap()))
    put(tmp_path, "checkpoints/ckpt.pt", buffer.getvalue())
    new_watcher(tmp_path).look()
    assert chosen(tmp_path) == "checkpoints/ckpt.pt"
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("by_rename", [False, True])
def test_a_file_that_is_saved_over_comes_back_under_its_name(tmp_path, by_rename):
    watching, file = new_watcher(tmp_path), tmp_path / "work/out/ckpt.pt"
    for step in (1, 2, 3):
        put(tmp_path, "work/out/new" if by_rename else file, saved(step)).rename(file)
        watching.look()
    assert (watching.saves, len(os.listdir(tmp_path / "kept"))) == (3, 2)
    file.unlink()
    put(tmp_path, file, saved(4)[:500])
    watching.look()
    first = resume(tmp_path, 2, "", [], []).checkpoint
    assert (first.path, step_in(file)) == ("work/out/ckpt.pt", 3)

    second = resume(tmp_path, 3, "", [first.stamp], [])
    assert step_in(file) == 2
    put_back(tmp_path, 3, second.doubted)
    assert step_in(file) == 3


def test_a_folder_that_is_saved_over_never_comes_back_as_a_mixture(tmp_path):
    for name in ("model.pt", "optimizer.pt", "random_states_0.pkl"):
        put(tmp_path, f"work/state/{name}", saved(1))
    new_watcher(tmp_path).look(is_at_rest=True)
    put(tmp_path, "work/state/model.pt", saved(2))
    assert chosen(tmp_path) == "work/state"
    assert step_in(tmp_path / "work/state/model.pt") == 1


def test_the_only_checkpoint_gets_two_tries(tmp_path):
    put(tmp_path, "checkpoints/step-1.pt")
    stamp = resume(tmp_path, 2, "", [], []).checkpoint.stamp
    again = resume(tmp_path, 3, "", [stamp], [])
    assert (again.checkpoint.path, again.notes) == ("checkpoints/step-1.pt", [])
    assert chosen(tmp_path, [stamp, stamp], number=4) is None
    assert not os.listdir(tmp_path / "checkpoints")


def test_a_fenced_folder_gets_a_copy_and_its_predecessor_is_not_touched(tmp_path):
    old, empty, new = tmp_path / "t", tmp_path / "t.1", tmp_path / "t.2"
    for folder in (empty, new):
        folder.mkdir()
    for step in (1, 2):
        put(old, f"checkpoints/step-{step}.pt", saved(step))
    put(old, "checkpoints/step-3.pt", saved()[:99])
    put(old, "checkpoints/scheduler.pt")
    put(old, "checkpoints/args.json", b"{}")
    (old / "checkpoints/latest").symlink_to(old / "checkpoints/step-3.pt")
    before = {path: path.stat().st_mtime_ns for path in old.rglob("*")}
    found = resume(new, 3, "", [], [empty, old]).checkpoint
    assert sorted(os.listdir(new / "checkpoints")) == [
        "args.json",
        "latest",
        "scheduler.pt",
        "step-2.pt",
    ]
    assert os.readlink(new / "checkpoints/latest") == "step-2.pt"
    assert not (new / found.path).samefile(old / found.path)
    assert chosen(new, [found.stamp], predecessors=[empty, old], number=4).endswith("step-1.pt")
    assert {path: path.stat().st_mtime_ns for path in old.rglob("*")} == before


def test_pruning_spares_the_best_other_series_and_all_while_the_newest_is_torn(tmp_path):
    watching = new_watcher(tmp_path, keep=2)
    state = json.dumps({"best_model_checkpoint": "/elsewhere/checkpoint-1"}).encode()
    for step in range(1, 6):
        put_trainer(tmp_path, step, trainer_state__json=state)
        put(tmp_path, f"work/predictions_{step}.pt", saved(optimizer=False))
    put_trainer(tmp_path, 6, trainer_state__json=None)
    watching.look()
    assert len(os.listdir(tmp_path / "checkpoints")) == 6
    put_trainer(tmp_path, 6, trainer_state__json=state)
    watching.look()
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [f"checkpoint-{n}" for n in (1, 5, 6)]
    assert len(os.listdir(tmp_path / "work")) == 5


@pytest.mark.parametrize(
    ("path", "is_one"),
    [
        ("work/out/ckpt.pt", True),
        ("checkpoints/checkpoint-5/tokenizer.json", True),
        ("checkpoints/train.log", False),
        ("checkpoints/runs/events.out.tfevents.1.host", False),
        ("work/wandb/run/model.pt", False),
    ],
)
def test_which_open_files_hold_a_signal_back(path, is_one):
    assert layouts.is_part_of_one(path) is is_one


@pytest.mark.parametrize("pattern", ["", "checkpoint*"])
@pytest.mark.parametrize(
    "folder",
    [
        "checkpoints",
        "work/lr0.1_epochs10",
        "work/warmup_step500",
        "work/temp_0.07",
        "work/tmp_trainer",
    ],
)
def test_a_folder_that_is_named_for_its_settings_is_searched_like_any(tmp_path, folder, pattern):
    put(tmp_path, f"{folder}/checkpoint_19.pt")
    put(tmp_path, f"{folder}/checkpoint_20.pt", saved()[:99])
    assert chosen(tmp_path, pattern=pattern) == f"{folder}/checkpoint_19.pt"


@pytest.mark.parametrize("torn", [b"", saved()[:99]])
@pytest.mark.parametrize("path", ["work/batch32/ckpt.pt", "work/net_epoch90.pt", "work/model.tar"])
def test_a_number_or_an_odd_name_does_not_leave_a_file_unguarded(tmp_path, path, torn):
    put(tmp_path, path, saved(7))
    watching = new_watcher(tmp_path)
    watching.look()
    put(tmp_path, path, torn)
    assert (watching.knows(path), chosen(tmp_path), step_in(tmp_path / path)) == (True, path, 7)


def test_a_series_that_keeps_one_member_is_not_copied(tmp_path):
    watching = new_watcher(tmp_path)
    for step in (1, 2):
        file = put(tmp_path, f"checkpoints/step={step}.ckpt")
        watching.look()
        file.unlink()
    assert not os.listdir(tmp_path / "kept")


def test_pruning_spares_shards_earlier_stages_and_what_the_newest_names(tmp_path):
    names = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    for name in names:
        put(tmp_path, f"checkpoints/{name}", tensors())
    for name in [
        "stage1_epoch4.ckpt",
        "stage1_epoch5.ckpt",
        *(f"stage2_epoch{n}.ckpt" for n in (1, 2)),
    ]:
        put(tmp_path, f"checkpoints/{name}")
    put(tmp_path, "checkpoints/stage2_epoch3.ckpt", saved("/runs/stage2_epoch1.ckpt"))
    before = set(os.listdir(tmp_path / "checkpoints"))
    new_watcher(tmp_path, keep=1).look()
    assert before - set(os.listdir(tmp_path / "checkpoints")) == {"stage2_epoch2.ckpt"}


def test_a_fenced_folder_gets_the_trainers_best_too_and_a_log_in_json_lines_is_no_damage(tmp_path):
    state = json.dumps({"best_model_checkpoint": "out/checkpoint-10"}).encode()
    for step in (1, 10, 20, 30):
        put_trainer(tmp_path / "t", step, trainer_state__json=state, log__json=b"{}\n{}\n")
    (tmp_path / "t.1").mkdir()
    assert chosen(tmp_path / "t.1", predecessors=[tmp_path / "t"]) == "checkpoints/checkpoint-30"
    assert sorted(os.listdir(tmp_path / "t.1/checkpoints")) == ["checkpoint-10", "checkpoint-30"]
