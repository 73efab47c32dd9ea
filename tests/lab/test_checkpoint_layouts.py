"""The layouts of DeepSpeed, Orbax and TensorFlow, by the names and markers that they write."""

import io
import json
import os
import struct
import zipfile

import pytest

from agent.checkpoints import layouts
from agent.checkpoints.directory import exists
from agent.checkpoints.resuming import put_back, resume
from tests.support.checkpoints import chosen, new_watcher, put, resumed

LARGE = bytes(range(1, 256)) * 5000
SHARDS = ["mp_rank_00_model_states.pt"] + [
    f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(12)
]
EITHER_WAY = pytest.mark.parametrize("moves", [False, True], ids=["stays", "moves"])


@pytest.fixture
def root(tmp_path):
    return tmp_path / "t"


def put_deepspeed(root, tag, shards=SHARDS, folder="checkpoints"):
    for name in shards:
        put(root, f"{folder}/{tag}/{name}")
    if shards is SHARDS:
        put(root, f"{folder}/latest", tag.encode())


def put_orbax(root, name, committed=1):
    put(root, f"{name}/default/ocdbt.process_0/d/9f3d", LARGE)
    put(root, f"{name}/default/_METADATA", b"{}")
    notes = json.dumps({"commit_timestamp_nsecs": committed})
    put(root, f"{name}/_CHECKPOINT_METADATA", notes.encode())


def varints(*numbers):
    return b"".join(
        bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varints(n >> 7) for n in numbers
    )


def index_of(sizes):
    """A table with one tensor at the end of each shard."""

    def block(entries):
        rows = (varints(0, len(key), len(value)) + key + value for key, value in entries)
        return b"".join(rows) + struct.pack("<II", 0, 1)

    tensors = [(b"w%d" % n, varints(24, n, 32, size - 4, 40, 4)) for n, size in enumerate(sizes)]
    data = block([(b"", varints(8, len(sizes))), *tensors])
    blocks = block([(b"x", varints(0, len(data)))])
    footer = varints(0, 0, len(data) + 5, len(blocks)).ljust(40, b"\0")
    return data + bytes(5) + blocks + bytes(5) + footer + struct.pack("<Q", 0xDB4775248B80FB57)


def put_tensorflow(root, steps, folder=""):
    for step in steps:
        for shard in (0, 1):
            put(root, f"work/out/ckpt-{step}.data-0000{shard}-of-00002", LARGE)
        put(root, f"work/out/ckpt-{step}.index", index_of([len(LARGE)] * 2))
    put(root, "work/out/checkpoint", listing(steps, folder).encode())


def listing(steps, folder=""):
    lines = [f'model_checkpoint_path: "{folder}ckpt-{steps[-1]}"']
    lines += [f'all_model_checkpoint_paths: "{folder}ckpt-{step}"' for step in steps]
    lines += [f"all_model_checkpoint_timestamps: {step}.5" for step in steps]
    return "\n".join([*lines, "last_preserved_timestamp: 0.5\n"])


@EITHER_WAY
@pytest.mark.parametrize("place", ["checkpoints", "work/out"])
@pytest.mark.parametrize("fault", ["none", "torn", "unfinished", "crashes", "emptied", "missing"])
def test_deepspeeds_latest_names_the_chosen_step(root, place, fault, moves):
    for step in (9, 10):
        put_deepspeed(root, f"global_step{step}", folder=place)
    rejected = [resumed(root, False)[1].checkpoint.stamp] * (fault == "crashes")
    if fault == "torn":
        os.truncate(root / place / "global_step10" / SHARDS[3], 99)
    elif fault == "unfinished":
        put_deepspeed(root, "global_step11", SHARDS[:5], place)
    elif fault == "emptied":
        put(root, f"{place}/latest", b"")
    elif fault == "missing":
        (root / place / "latest").unlink()
    folder, found = resumed(root, moves, rejected)
    tag = "global_step9" if fault in ("torn", "crashes") else "global_step10"
    assert (found.checkpoint.path, (folder / place / "latest").read_text()) == (
        f"{place}/{tag}",
        tag,
    )
    assert sorted(os.listdir(folder / place / tag)) == sorted(SHARDS)


def test_latest_leaves_with_the_last_step_and_returns_with_it(root):
    put_deepspeed(root, "my-tag")
    stamp = resume(root, 2, "", [], []).checkpoint.stamp
    found = resume(root, 3, "", [stamp, stamp], [])
    assert (found.checkpoint, os.listdir(root / "checkpoints")) == (None, [])
    put_back(root, 3, found.doubted)
    assert chosen(root, number=4) == "checkpoints/my-tag"
    assert (root / "checkpoints/latest").read_text() == "my-tag"


@pytest.mark.parametrize(
    ("pointer", "name", "text"),
    [
        ("last_checkpoint", "model_{:07}.pth", "model_{:07}.pth"),
        ("last_checkpoint", "epoch_{}.pth", "ROOT/work/epoch_{}.pth"),
        ("latest_checkpointed_iteration.txt", "iter_{:07}/mp_rank_00/model_optim_rng.pt", "{}\n"),
    ],
)
@EITHER_WAY
def test_other_pointers_follow_a_fall_back(root, pointer, name, text, moves):
    put(root, f"work/{name.format(20)}")
    put(root, f"work/{name.format(30)}", b"PK")
    put(root, f"work/{pointer}", text.format(30).replace("ROOT", str(root)).encode())
    folder, found = resumed(root, moves)
    assert found.checkpoint.path == f"work/{name.format(20)}"
    assert (folder / "work" / pointer).read_text() == text.format(20).replace("ROOT", str(folder))


def test_a_text_that_names_nothing_is_a_checkpoint_itself(root):
    put(root, "checkpoints/latest", b"42")
    new_watcher(root).look()
    assert chosen(root) == "checkpoints/latest"


@EITHER_WAY
@pytest.mark.parametrize("pattern", ["", "checkpoints/*"])
@pytest.mark.parametrize("draft", ["300.orbax-checkpoint-tmp-7", "300.orbax-checkpoint-tmp", "300"])
def test_orbax_resumes_from_its_last_committed_folder(root, draft, pattern, moves):
    for step in (99, 200):
        put_orbax(root, f"checkpoints/{step}")
    put_orbax(root, f"checkpoints/{draft}", None if draft == "300" else 1)
    folder, found = resumed(root, moves, pattern=pattern)
    assert found.checkpoint.path == "checkpoints/200"
    assert (folder / "checkpoints/200/default/ocdbt.process_0/d/9f3d").read_bytes() == LARGE
    assert not moves or os.listdir(folder / "checkpoints") == ["200"]


@EITHER_WAY
@pytest.mark.parametrize("pattern", ["", "ckpt-*"])
@pytest.mark.parametrize("lost", ["", ".index", ".data-00001-of-00002"])
def test_tensorflow_gets_its_prefix_with_all_its_files(root, lost, pattern, moves):
    put_tensorflow(root, [9, 10, 11], f"{root}/work/out/")
    if lost:
        (root / f"work/out/ckpt-11{lost}").unlink()
    folder, found = resumed(root, moves, pattern=pattern)
    step = 10 if lost else 11
    assert found.checkpoint.path == f"work/out/ckpt-{step}"
    assert exists(folder / found.checkpoint.path)
    assert len(list(folder.glob(f"work/out/ckpt-{step}.*"))) == 3
    assert not list(folder.glob(f"work/out/ckpt-{step + 1}.*"))
    steps = [step] if moves else range(9, step + 1)
    assert (folder / "work/out/checkpoint").read_text() == listing(steps)


@pytest.mark.parametrize("mark", ["default/checkpoint", "state/_METADATA"])
def test_the_folders_of_an_older_orbax_move_whole(root, mark):
    for name in ("200", "400", "600.orbax-checkpoint-tmp-1"):
        put(root, f"work/out/{name}/{mark}", b"tree")
        put(root, f"work/out/{name}/default/w/0.0", LARGE)
    folder, found = resumed(root, True)
    assert found.checkpoint.path == "work/out/400"
    assert (folder / "work/out/400/default/w/0.0").read_bytes() == LARGE


def test_a_shard_that_is_shorter_than_its_index_says_is_torn(root):
    put_tensorflow(root, [10, 11])
    put(root, "work/out/ckpt-11.index", index_of([len(LARGE), len(LARGE) + 1]))
    assert chosen(root) == "work/out/ckpt-10"


def test_a_prefix_that_is_saved_over_never_comes_back_as_a_mixture(root):
    put_tensorflow(root, [1])
    new_watcher(root).look()
    shard = put(root, "work/out/ckpt-1.data-00000-of-00002", b"newer")
    assert (chosen(root), shard.read_bytes()) == ("work/out/ckpt-1", LARGE)


def test_keep_checkpoints_deletes_whole_prefixes_and_folders(tmp_path):
    put_tensorflow(tmp_path / "a", [9, 10, 11])
    for step in (9, 10, 11):
        put_orbax(tmp_path / "b", f"work/out/{step}")
        put_deepspeed(tmp_path / "c", f"global_step{step}", folder="work/out")
    left = {}
    for name in "abc":
        new_watcher(tmp_path / name, keep=1).look()
        left[name] = sorted(entry[:13] for entry in os.listdir(tmp_path / name / "work/out"))
    assert left == {
        "a": ["checkpoint", "ckpt-11.data-", "ckpt-11.data-", "ckpt-11.index"],
        "b": ["11"],
        "c": ["global_step11", "latest"],
    }


def test_a_copy_of_latest_that_the_first_release_kept_is_no_checkpoint(root):
    put(root, "checkpoints/latest", b"global_step9")
    new_watcher(root).look()  # with no step beside it, it is copied as one was then
    put_deepspeed(root, "global_step10")
    new_watcher(root).look(is_at_rest=True, guard=False)
    (root / "checkpoints/latest").unlink()
    found = resume(root, 2, "", [], [])
    assert found.checkpoint.path == "checkpoints/global_step10", found.notes
    assert (root / "checkpoints/latest").read_text() == "global_step10"


def test_stable_baselines_zips_are_checkpoints_and_other_zips_are_not(root):
    def zipped(*names):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name in names:
                archive.writestr(name, "{}")
        return buffer.getvalue()

    agent = zipped("data", "policy.pth", "policy.optimizer.pth")
    for steps in (512, 1024):
        put(root, f"work/logs/rl_model_{steps}_steps.zip", agent)
        put(root, f"work/logs/rl_model_vecnormalize_{steps}_steps.pkl", b"pickle")
        new_watcher(root).look(is_at_rest=True)
    put(root, "work/logs/rl_model_1536_steps.zip", agent[:-9])
    put(root, "work/logs/source.zip", zipped("data/optim.py"))
    assert chosen(root) == "work/logs/rl_model_1024_steps.zip"


def test_a_shard_that_is_being_written_holds_a_signal_back():
    assert layouts.is_part_of_one("work/out/ckpt-3_temp/part-00000-of-00001.data-00000-of-00001")
    assert layouts.is_part_of_one("work/out/ckpt-3.data-00000-of-00001.tempstate1234")
