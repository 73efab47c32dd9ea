"""Requests that reach the supervisor through files in a shared home."""

import os

from clustertool.supervisor.hosting import mailbox


def test_what_a_killed_relay_left_is_deleted_once_it_has_stopped_changing(tmp_path, monkeypatch):
    now = 0.0
    monkeypatch.setattr(mailbox.time, "monotonic", lambda: now)
    box, folder = mailbox.Mailbox(tmp_path), tmp_path / "mail"
    for name in ("left.draft", "left.reply", "awaited.reply"):
        (folder / name).write_text("s3cret")
    box.deliver()
    assert len(os.listdir(folder)) == 4

    now += mailbox.ABANDONED_S
    (folder / "awaited.reply").write_text("s3cret, and more")
    box.deliver()
    assert sorted(os.listdir(folder)) == ["awaited.reply", "boot"]
