"""What a node says would be lost with it: logins, and files written since set-up."""

import json
import os
import time

import pytest

from agent.attempt.records import AttemptRecord
from agent.node import user_files
from agent.node.caches import Caches
from agent.processes.logins import sessions, started_by_hand
from agent.processes.table import Process
from agent.scope import COMMAND, OWNER, VISITED, Scope
from agent.workspace import set_up_times
from tests.support.helpers import wait_until

SCOPE = Scope("test-1", "worker-1")


def status(mode=0o100644, size=1000):
    return os.stat_result((mode, 0, 0, 0, 0, 0, size, 0, 0, 0))


@pytest.mark.parametrize(
    "path",
    [
        *("~/.cache", "~/.nv", "~/.triton", "~/.config/wandb", "~/.local/share/wandb", "~/.netrc"),
        *("~/.keras/keras.json", "~/.bash_history", "~/nltk_data", "/opt/env/lib/__pycache__"),
        *("/tmp/torchinductor_ubuntu", "/tmp/pip-unpack-x1", "/tmp/pymp-a1b2", "/tmp/tmpk3_x9abq"),
        *("/tmp/tmpa1b2c3d4wandb-media", "/tmp/torchelastic_1x", "/dev/shm/torch_12_345_0"),
        *("/nvme/hf/hub", "/nvme/triton-cache", "/nvme/any/models--org--name"),
        *("/tmp/ray/session_2026-12-31_14-31-49_856219_9", "/tmp/ray/session_latest", "~/.ray"),
        *("/tmp/tmp6pf9104iwandb-artifacts", "/tmp/tmpitgy6gn6wandb-media", "/var/crash"),
    ],
)
def test_what_libraries_leave_is_a_cache(path):
    env = {"HF_HOME": "/nvme/hf", "TRITON_CACHE_DIR": "/nvme/triton-cache"}
    assert Caches("/home/me", env).has(path.replace("~", "/home/me"), status(0o40700))


@pytest.mark.parametrize(
    "path",
    [
        *("~/model.pt", "~/.bashrc", "~/ray_results", "~/wandb", "~/.local/lib", "~/cache"),
        *("/tmp/out", "/tmp/tmp_results", "/tmp/torch_model.pt", "/tmp/wandb", "/dev/shm/best.pt"),
        *("/nvme", "/nvme/runs", "~/uv.lock", "/tmp/tmp_run_001.pt", "/tmp/tmpresults1"),
        *("/tmp/nccl-tests", "/tmp/pip-freeze.txt", "/tmp/matplotlib-loss.png", "/tmp/torch_1"),
        *("/tmp/ray", "/tmp/ray/checkpoints", "/tmp/clustertool-notes.txt", "/tmp/wandb-2026"),
    ],
)
def test_what_could_be_a_result_is_no_cache(path):
    env = {"HF_HOME": "/nvme", "PIP_CACHE_DIR": "/nvme"}
    assert not Caches("/home/me", env).has(path.replace("~", "/home/me"), status())


def test_a_lock_or_a_pid_file_holds_nothing_but_a_folder_of_that_name_may():
    caches = Caches("/home/me", {})
    assert caches.has("/data/train.lock", status(size=0))
    assert caches.has("/data/server.pid", status(size=6))
    assert not caches.has("/data/controller.pid", status(0o40755, size=6))


class Disk:
    def __init__(self, root):
        self.root = root

    def write(self, *names, text=""):
        """Each later than all before, though the clock of files ticks only every few ms."""
        for path in (self.root / name for name in names):
            self.tick()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        self.tick()

    def tick(self):
        clock = self.root / "clock"
        clock.touch()
        then = clock.stat().st_ctime_ns
        wait_until(lambda: clock.touch() or clock.stat().st_ctime_ns > then + 10**7)

    def found(self):
        request = {"shared": "~/shared", "code": "~/.clustertool/test-1/code", "env": {}}
        paths = user_files.written_since_set_up(SCOPE, request)
        return sorted(os.path.relpath(path, self.root) for path in paths)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    disk = Disk(tmp_path.resolve())
    monkeypatch.setenv("HOME", str(disk.root / "me"))
    monkeypatch.setattr(user_files, "ROOTS", (str(disk.root / "nvme"),))
    monkeypatch.setattr(set_up_times, "read_table", dict)
    disk.write("me/from-the-image", "me/.clustertool/agent-0a/__main__.py")
    SCOPE.folder.mkdir(parents=True)
    return disk


def test_only_the_users_files_count_on_whichever_disk_and_however_they_are_dated(disk):
    with set_up_times.setting_up(SCOPE):
        disk.write("me/data/train.csv")
    code = "me/.clustertool/test-1/code"
    disk.write(f"{code}/train.py", "nvme/test-1/data-cache/x", "me/.cache/x")
    sent_ns = (disk.root / code / "train.py").stat().st_mtime_ns
    disk.write(f"{code}.journal", text=json.dumps(["train.py", "file", "v", False, 0, sent_ns]))
    assert disk.found() == []
    theirs = [f"{code}/out.csv", f"{code}/train.py", "me/data/train.csv", "nvme/runs/best.pt"]
    disk.write(*theirs)
    os.utime(disk.root / theirs[-1], (0, 0))
    with set_up_times.setting_up(SCOPE):  # a second set-up excuses nothing from before it
        disk.write("me/more")
    assert disk.found() == theirs


def test_a_set_up_beside_a_trial_excuses_only_what_was_installed(disk):
    with set_up_times.setting_up(SCOPE):
        disk.write("me/.clustertool/test-1/nodes/worker-1/attempts/s.t.1/claim")
        disk.write("me/env/site-packages/timm.py", "me/best.pt")
    assert disk.found() == ["me/best.pt"]


def test_a_set_up_does_not_excuse_the_file_of_a_command_that_came_and_went(disk):
    with set_up_times.setting_up(SCOPE):
        disk.tick()
        os.utime(SCOPE.folder / VISITED)
        disk.write("me/notes.txt")
    assert disk.found() == ["me/notes.txt"]


@pytest.mark.parametrize(
    ("parent", "command", "found"),
    [
        (-2, "scp -p -t /home/me", ["me/notes.txt"]),
        (-2, "/usr/lib/openssh/sftp-server", ["me/notes.txt"]),
        (0, "bash export.sh", ["me/notes.txt"]),
        (-2, "bash -c read-the-meter", []),
    ],
)
def test_a_set_up_does_not_excuse_the_file_of_a_visitor_who_came_and_went(
    disk, monkeypatch, parent, command, found
):
    agent = "python3 -I /home/me/.clustertool/agent-0a serve c n"
    rows = {os.getpid(): (0, agent), -1: (parent, command), -2: (0, "sshd: me@notty")}
    table = {
        pid: Process(pid, parent, os.getuid(), "", "", tuple(command.split()), {})
        for pid, (parent, command) in rows.items()
    }
    visit = []
    monkeypatch.setattr(set_up_times, "read_table", lambda: visit.pop() if visit else {})
    with set_up_times.setting_up(SCOPE):
        disk.write("me/notes.txt")
        visit.append(table)
        wait_until(lambda: not visit)
    assert disk.found() == found


def test_a_package_that_a_trial_installs_comes_again_but_not_one_installed_by_hand(disk):
    record = AttemptRecord(SCOPE, "s.t.1")
    record.claim()
    record.write_pulse({"began": time.time()})
    disk.write("me/env/pyvenv.cfg", "me/env/bin/tqdm", "me/env/lib/site-packages/tqdm.py")
    disk.write("nvme/lib/best.pt")
    record.write_end({"exit": 0, "seconds": 60})
    disk.write("me/env/lib/site-packages/timm.py")
    assert disk.found() == ["me/env/lib/site-packages/timm.py", "nvme/lib/best.pt"]


def test_on_a_worker_of_an_earlier_release_the_users_files_outlast_the_upgrade(disk):
    disk.write("me/env/site-packages/timm.py", "me/.clustertool/test-1/nodes/worker-1/setup.done")
    disk.write("me/best.pt", "me/.clustertool/agent-0b/__main__.py")
    with set_up_times.setting_up(SCOPE):
        disk.write("me/prepared")
    assert disk.found() == ["me/best.pt"]


def test_logins_are_told_from_our_own_connections_and_from_what_set_up_started():
    agent = "python3 -I /home/me/.clustertool/agent-0a {} c n"
    rows = {
        10: (1, "sshd: me@notty"),
        11: (10, agent.format("use")),
        12: (10, "bash -c read-the-meter"),
        20: (1, "sshd: me@notty"),
        21: (20, agent.format("serve")),
        22: (21, "sleep 100", {COMMAND: "x"}),
        30: (1, "sshd: me@pts/0"),
        31: (30, "-bash"),
        40: (1, "tmux new"),
        41: (1, "/home/me/.vscode-server/node server-main.js"),
        50: (1, "redis-server", {OWNER: "c/n"}),
        60: (1, "/lib/systemd/systemd --user"),
        61: (60, "/usr/bin/pipewire"),
    }
    table = {
        pid: Process(pid, parent, 1000, "", "", tuple(command.split()), dict(*marks))
        for pid, (parent, command, *marks) in rows.items()
    }
    assert [process.pid for process in sessions(table, 11)] == [31]
    assert [process.pid for process in started_by_hand(table, 11)] == [22, 31, 40, 41]
