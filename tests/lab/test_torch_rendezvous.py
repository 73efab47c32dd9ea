"""Where PyTorch's processes meet: ports that scripts name, and frameworks with no launcher."""

import sys

from tests.support.helpers import log_of

# As in PyTorch's tutorial. Both trials hold their process group at once.
FIXED_PORT = """import os, sys, time, torch, torch.distributed as dist
n, folder = sys.argv[1:]
if "RANK" not in os.environ:
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355", RANK="0", WORLD_SIZE="1")
dist.init_process_group("gloo")
total = torch.tensor(int(n))
dist.all_reduce(total)
open(f"{folder}/met-{n}", "w").close()
while not all(os.path.exists(f"{folder}/met-{n}") for n in "123"):
    time.sleep(0.05)
print(f"total={total}\\n", end="")  # in one write, beside the other ranks
"""
LIGHTNING = """import lightning, sys, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.line(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", num_nodes=2, devices=int(sys.argv[1]), max_steps=1
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
"""


def test_trials_that_name_the_same_port_run_side_by_side(project, tmp_path):
    project.write("meet.py", FIXED_PORT)
    torchrun = "-m torch.distributed.run --nproc_per_node 2 --master_port 12355"
    command = f"{sys.executable} {{{{how...}}}} meet.py {{{{n}}}} {tmp_path}"
    trials = [{"n": 1, "how": "-u"}, {"n": 2, "how": "-u"}, {"n": 3, "how": torchrun}]
    sweep = project.local(workers=3).submit({"command": command, "trials": trials, "timeout": 200})
    sweep.wait()
    assert sorted(r.metrics.get("total", 0) for r in sweep.results()) == [1, 2, 6], log_of(sweep)


def test_lightning_is_pointed_to_a_launcher_and_does_not_hang(project):
    project.write("train.py", LIGHTNING)
    keys = {"command": f"{sys.executable} train.py 2", "nodes": 2, "timeout": 200}
    sweep = project.local(workers=2).submit(keys)
    sweep.wait()
    (result,) = sweep.results()
    assert result.state == "failed"
    assert "Add `launcher: torchrun`" in result.log_tail


def test_a_rank_that_crashes_behind_a_pipe_is_named(project):
    project.write("rank.py", "import os\nassert os.environ['RANK'] != '1', 'not this one'")
    command = f"{sys.executable} rank.py 2>&1 | cat; echo done"
    keys = {"command": command, "launcher": "torchrun", "processes": 2}
    sweep = project.local().submit(keys)
    sweep.wait()
    (result,) = sweep.results()
    assert (result.state, result.log_rank) == ("failed", 1)
    assert "rank.py`" in result.reason
    assert result.log_tail.endswith("AssertionError: not this one")
