"""When a program that saves folders may be signalled."""

import pytest

from agent.checkpoints import watcher
from agent.checkpoints.directory import CheckpointDirectory
from agent.checkpoints.watcher import CheckpointWatcher


@pytest.fixture
def watching(tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "FOLDER_REST_S", 999)  # so that nothing here rests
    return CheckpointWatcher(CheckpointDirectory(tmp_path, "ckpt*"), 0, lambda: (), pytest.fail)


def save(root, folder, *names):
    (root / folder).mkdir(exist_ok=True)
    for name in names:
        (root / folder / name).write_text("data")


def test_a_series_that_never_rests_is_awaited_for_one_more_whole_save(tmp_path, watching):
    save(tmp_path, "ckpt_10", "a", "b")
    save(tmp_path, "ckpt_11", "a")
    assert watching.is_amid_a_save()
    assert watching.is_amid_a_save()  # ckpt_10 is from before, and may be hours old
    save(tmp_path, "ckpt_12", "a")
    assert watching.is_amid_a_save()  # ckpt_11 lacks a file
    save(tmp_path, "ckpt_12", "b")
    assert (watching.is_amid_a_save(), watching.may_cut_a_save) == (True, False)
    save(tmp_path, "ckpt_13", "a")
    assert (watching.is_amid_a_save(), watching.may_cut_a_save) == (False, True)
    save(tmp_path, "ckpt", "a")  # saved over, so there is none to fall back on
    assert watching.is_amid_a_save()


def test_a_look_that_is_under_way_does_not_hide_a_growing_folder(tmp_path, watching, monkeypatch):
    save(tmp_path, "ckpt_10", "a")
    assert watching.is_amid_a_save()
    answers = []

    def ask_meanwhile(*_):
        monkeypatch.setattr(watching, "look", lambda *_: None)  # as if its own had just ended
        answers.append(watching.is_amid_a_save())

    monkeypatch.setattr(CheckpointDirectory, "is_complete", ask_meanwhile)
    watching.look()
    assert answers == [True]
