"""`keep_checkpoints: 1` on the layouts of real tools, written here as they write them."""

import itertools
import json
import os
import pickle
from zipfile import ZipFile

import pytest

from agent.checkpoints.directory import CheckpointDirectory
from agent.checkpoints.resuming import resume
from agent.checkpoints.watcher import CheckpointWatcher

LOSSES = [0.9, 0.7, 0.3, 0.5, 0.6, 0.4]
BEST, LAST = 2, 5


class Run:
    """A trial's `out` folder, which is looked at after each write."""

    def __init__(self, root, ranks=1):
        self.root, self.out = root, root / "work/out"
        self.out.mkdir(parents=True)
        self._keeper = CheckpointWatcher(
            CheckpointDirectory(root), 1, set, pytest.fail, count_ranks=lambda: ranks
        )
        self._times = itertools.count(1_700_000_000)

    def save(self, name, **state):
        with ZipFile(self._place(name), "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(state, 2))
        self._written(name)

    def write(self, name, text):
        self._place(name).write_text(text)
        self._written(name)

    def link(self, name, target, make=os.symlink):
        (self.out / name).unlink(missing_ok=True)
        make(self.out / target, self.out / name)
        self._keeper.look()

    def train_for(self, seconds):
        self._times = itertools.count(next(self._times) + seconds)

    def left(self):
        return set(os.listdir(self.out))

    def _place(self, name):
        (self.out / name).parent.mkdir(parents=True, exist_ok=True)
        return self.out / name

    def _written(self, name):
        os.utime(self.out / name, (moment := next(self._times), moment))
        self._keeper.look()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return Run(tmp_path / "t")


def trainer(run, epoch, best):
    for name in ("pytorch_model.bin", "training_args.bin", "optimizer.pt", "rng_state.pth"):
        run.save(f"checkpoint-{epoch + 1}0/{name}")
    state = {"best_model_checkpoint": f"out/checkpoint-{best + 1}0"}
    run.write(f"checkpoint-{epoch + 1}0/trainer_state.json", json.dumps(state))
    return {"checkpoint-30", "checkpoint-60"}


def lightning(run, epoch, best, inner=""):
    callbacks = {"best_model_path": f"/out/epoch={best}-step={best}0.ckpt"}
    state = {"pytorch-lightning_version": "2", "optimizer_states": [], "callbacks": callbacks}
    run.save(f"epoch={epoch}-step={epoch}0.ckpt{inner}", **state)
    return {"epoch=2-step=20.ckpt", "epoch=5-step=50.ckpt"}


def lightning_in_shards(run, epoch, best):
    run.save(f"epoch={epoch}-step={epoch}0.ckpt/__0_0.distcp")
    run.write(f"epoch={epoch}-step={epoch}0.ckpt/.metadata", "index")
    return lightning(run, epoch, best, "/meta.pt")


def lightning_weights_only(run, epoch, best):
    run.save(f"epoch={epoch}.ckpt", **{"pytorch-lightning_version": "2"})
    return {f"epoch={n}.ckpt" for n in range(LAST + 1)}  # any of them may be its best


def loss_in_the_name(run, epoch, best):
    run.save(f"epoch={epoch}-val_loss={LOSSES[epoch]}.ckpt", **{"pytorch-lightning_version": "2"})
    return {"epoch=2-val_loss=0.3.ckpt", "epoch=5-val_loss=0.4.ckpt"}


def accuracy_in_the_name(run, epoch, best):
    run.save(f"ckpt_epoch{epoch}_acc{100 - 100 * LOSSES[epoch]:.1f}.pt", optimizer={})
    return {"ckpt_epoch2_acc70.0.pt", "ckpt_epoch5_acc60.0.pt"}


def bare_score_in_the_name(run, epoch, best):
    run.save(f"ckpt.{epoch + 10}-{LOSSES[epoch]}.keras")
    return {"ckpt.10-0.9.keras", "ckpt.12-0.3.keras", "ckpt.15-0.4.keras"}


def timm(run, epoch, best):
    (run.out / "last.pth.tar").unlink(missing_ok=True)
    run.save("last.pth.tar", optimizer={})
    for name in [f"checkpoint-{epoch}.pth.tar", *["model_best.pth.tar"] * (best == epoch)]:
        run.link(name, "last.pth.tar", os.link)
    return {"last.pth.tar", "checkpoint-5.pth.tar", "model_best.pth.tar"}


def torchvision(run, epoch, best):
    for name in (f"model_{epoch}.pth", "checkpoint.pth"):
        run.save(name, optimizer={})
    return {"model_5.pth", "checkpoint.pth"}


def fairseq(run, epoch, best, parts=("",)):
    for kind in [epoch + 1, *["_best"] * (best == epoch), "_last"]:
        for part in parts:
            run.save(f"checkpoint{kind}{part}.pt", optimizer_history=[])
    return {f"checkpoint{kind}{part}.pt" for kind in (6, "_best", "_last") for part in parts}


def fairseq_in_parts(run, epoch, best):
    return fairseq(run, epoch, best, ["-model_part-0", "-model_part-1"])


def fairseq_with_links(run, epoch, best):
    run.save(f"checkpoint{epoch + 1}.pt", optimizer_history=[])
    run.link("checkpoint_best.pt", f"checkpoint{best + 1}.pt")
    return {"checkpoint3.pt", "checkpoint6.pt", "checkpoint_best.pt"}


def step_and_rank(run, epoch, best):
    for rank in range(3):
        run.save(f"ckpt_{epoch + 1}00_{rank}.pt", optimizer={})
        assert epoch == 0 or len(run.left()) >= 3
    return {f"ckpt_600_{rank}.pt" for rank in range(3)}


def accelerate(run, epoch, best, written=5):
    names = ["pytorch_model.bin", "optimizer.bin", "random_states_0.pkl", "random_states_1.pkl"]
    for name in [*names, "custom_checkpoint_0.pkl"][:written]:
        run.save(f"checkpoint_{epoch}/{name}")
    return {"checkpoint_5"}


def link_into_a_folder(run, epoch, best):
    accelerate(run, epoch, best)
    run.link("best.bin", f"checkpoint_{best}/pytorch_model.bin")
    return {"best.bin", "checkpoint_2", "checkpoint_5"}


def best_named_in_a_file(run, epoch, best):
    run.save(f"ckpt_{epoch}.pt", optimizer={})
    run.write("best_checkpoint.txt", f"out/ckpt_{best}.pt\n")
    return {"best_checkpoint.txt", "ckpt_2.pt", "ckpt_5.pt"}


def best_counted_in_a_file(run, epoch, best):
    run.save(f"ckpt_{epoch}00.pt", optimizer={})
    run.write("best.json", json.dumps({"loss": LOSSES[best], "step": best * 100}))
    return {"best.json", "ckpt_200.pt", "ckpt_500.pt"}


def best_counted_in_the_save(run, epoch, best):
    run.save(f"ckpt_epoch{epoch + 1}.pt", optimizer={}, best_epoch=best)
    return {"ckpt_epoch2.pt", "ckpt_epoch3.pt", "ckpt_epoch6.pt"}  # it may count from 0 or 1


TOOLS = [
    *(trainer, accelerate, timm, torchvision, fairseq, fairseq_in_parts, fairseq_with_links),
    *(lightning, lightning_in_shards, lightning_weights_only, step_and_rank, link_into_a_folder),
    *(loss_in_the_name, accuracy_in_the_name, bare_score_in_the_name),
    *(best_named_in_a_file, best_counted_in_a_file, best_counted_in_the_save),
]


def train(run, tool):
    for epoch in range(LAST + 1):
        expected = tool(run, epoch, min(epoch, BEST))
    return expected


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.__name__)
def test_the_last_save_and_the_best_are_all_that_is_left(run, tool):
    assert train(run, tool) == run.left()


@pytest.mark.parametrize(
    "tool",
    [lightning_in_shards, loss_in_the_name, best_named_in_a_file, best_counted_in_the_save],
    ids=lambda tool: tool.__name__,
)
def test_a_trial_that_moves_takes_its_best_too(run, tool):
    expected, folder = train(run, tool), run.root.with_name("t.1")
    folder.mkdir()
    resume(folder, 2, "", [], [run.root])
    assert set(os.listdir(folder / "work/out")) == expected


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (2, 0, 3, 1)])
def test_files_that_only_a_rank_numbers_are_one_save(tmp_path, order):
    run = Run(tmp_path / "t", ranks=len(order))
    for epoch in range(3):
        for written, rank in enumerate(order, 1):
            run.save(f"ckpt_{rank}.pt", optimizer={})
            assert len(run.left()) == (len(order) if epoch else written)
        run.train_for(600)


def test_epochs_are_not_taken_for_ranks(tmp_path):
    run = Run(tmp_path / "t", ranks=8)
    for epoch in range(4):
        run.save(f"ckpt_{epoch}.pt", optimizer={})
        run.train_for(600)
    assert run.left() == {"ckpt_3.pt"}


@pytest.mark.parametrize("written", [3, 4])
def test_a_folder_is_not_whole_before_it_has_the_files_that_follow_its_mark(run, written):
    train(run, accelerate)
    accelerate(run, LAST + 1, BEST, written)
    assert resume(run.root, 2, "", [], []).checkpoint.name == "checkpoint_5"


def test_the_new_save_is_on_the_disk_before_the_one_before_is_deleted(run, monkeypatch):
    """Or a power cut could leave neither."""
    train(run, trainer)
    flushed = set()

    def flush(descriptor):
        if (run.out / "checkpoint-60").exists():
            flushed.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", flush)
    trainer(run, LAST + 1, BEST)
    assert {file.stat().st_ino for file in (run.out / "checkpoint-70").iterdir()} <= flushed
    assert run.left() == {"checkpoint-30", "checkpoint-70"}
