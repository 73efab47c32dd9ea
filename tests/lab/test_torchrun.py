"""`launcher: torchrun`, with real PyTorch and gloo."""

import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT, log_of, said, wait_until

EPOCHS = 4

# The example, which on its first attempt goes no further than its second checkpoint.
HELD = """
import os, runpy, time, torch
save = torch.save
def save_and_wait(state, path):
    save(state, path)
    if state["epoch"] == 2 and os.environ["CLUSTERTOOL_ATTEMPT"] == "1":
        print("held", flush=True)
        time.sleep(1000)
torch.save = save_and_wait
runpy.run_path("remote/examples/train_ddp.py", run_name="__main__")
"""

# Needs no torch. Rank 0 is slower to save than the others are to leave.
RANKS = """
import os, signal, sys, time
rank = int(os.environ["RANK"])
def save(*_):
    signal.signal(signal.SIGUSR1, lambda *_: print("signalled twice"))
    time.sleep(0 if rank else 2)
    sys.exit(print("saved"))
signal.signal(signal.SIGUSR1, save)
print(f"loss={rank + 1} of {os.environ['WORLD_SIZE']} on {os.environ['GLOO_SOCKET_IFNAME']}")
while not (rank == 3 and os.path.exists(sys.argv[1])):
    time.sleep(0.1)
print("rank 3 gives up")
sys.exit(7)
"""


def test_ddp_survives_a_power_off_and_matches_a_single_process(lab, project, tmp_path):
    import torch

    shutil.copytree(ROOT / "remote/examples", project.folder / "remote/examples")
    project.write("held.py", HELD)
    hosts = {host.name: host for host in lab.start(3)}
    for host in hosts.values():  # as on Debian and Ubuntu, where gloo alone would choose that
        host.run(f"echo '127.0.1.1 {host.name}' >> /etc/hosts", user="root")
    keys = {"shared": {"path": "/srv"}, "env": {"OMP_NUM_THREADS": 1}}
    cluster = project.on(lab, timeouts={"node_lost": "10s"}, **keys)
    sweep = cluster.submit(
        {
            "command": f"{sys.executable} held.py --epochs {EPOCHS}",
            "nodes": 2,
            "launcher": "torchrun",
            "resume_args": "--resume {{checkpoint}}",
            "metric": {"name": "val_loss", "goal": "minimize"},
        }
    )
    wait_until(lambda: "held" in log_of(sweep) or not sweep.status().goes_on, 240)
    lead, other = sweep.results()[0].history[0].nodes
    hosts[lead].power_off()
    (result,) = sweep.wait()
    assert result.state == "succeeded", log_of(sweep)
    lost, resumed = result.history
    assert lost.outcome == f"{lead} stopped answering"
    assert (lead in resumed.nodes, resumed.checkpoint) == (False, "work/checkpoints/epoch-2.pt")
    assert not hosts[other].runs("held.py")

    script = ROOT / "remote/examples/train_ddp.py"
    alone = [sys.executable, script, "--epochs", str(EPOCHS), "--output-dir", tmp_path / "alone"]
    printed = subprocess.run(alone, check=True, capture_output=True, text=True).stdout
    losses = [float(line.split("val_loss=")[1].split()[0]) for line in printed.splitlines()]
    assert [row["val_loss"] for row in sweep.history() if "epoch" in row] == pytest.approx(
        losses, abs=1e-3
    )
    (fetched,) = sweep.fetch()
    ours = torch.load(fetched.folder / f"work/checkpoints/epoch-{EPOCHS}.pt")["model"]
    theirs = torch.load(tmp_path / f"alone/epoch-{EPOCHS}.pt")["model"]
    print("largest difference:", max((ours[k] - theirs[k]).abs().max() for k in ours))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


def test_each_rank_has_its_log_may_finish_its_save_and_is_named_when_it_fails(project):
    project.write("ranks.py", RANKS)
    keys = {"nodes": 2, "launcher": "torchrun", "processes": 2, "stop_signal": "USR1"}
    keys |= {"metric": {"name": "loss", "goal": "minimize"}}
    project.write("ranks.yaml", {"command": f"python ranks.py '{project.gate}'", **keys})
    sweep = project.local().submit("ranks.yaml")

    def logs():
        return [b"".join(chunk.data for chunk in sweep.logs(rank=n)).decode() for n in range(4)]

    wait_until(lambda: all("loss" in log for log in logs()), 240)
    sweep.cancel()
    assert logs() == [f"loss={rank + 1} of 4 on lo\nsaved\n" for rank in range(4)]
    assert sweep.results()[0].metrics == {"loss": 1}

    project.gate.touch()
    told = said(project.fab("resume", expect=1))
    assert "rank 3 on worker-1: exit 7" in told
    assert "rank 3 gives up Full log: fab logs" in told
    assert "--rank 3" in told
    assert set(sweep.results()[0].metrics) <= {"loss"}
