"""A program of several ranks, and their logs."""

import pytest

from tests.support.helpers import wait_until

# Each rank does what its word in the arguments says, on the first attempt.
RANKS = """
import os, sys, time, zipfile
rank, attempt = int(os.environ["RANK"]), os.environ["CLUSTERTOOL_ATTEMPT"]
resumed = os.environ.get("CLUSTERTOOL_CHECKPOINT")
print(f"rank {rank} has pid {os.getpid()}")
if resumed:
    print("loaded", zipfile.ZipFile(resumed).read("text").decode())
elif rank == 0:
    with zipfile.ZipFile("step-1.pt", "w") as archive:
        archive.writestr("text", "from rank 0")
for step in range(2):
    print(f"step={step} loss={rank + 1}")
print("started", flush=True)
word = sys.argv[1 + rank] if attempt == "1" else "ends"
while word != "ends":
    if word == "fails" and os.path.exists(sys.argv[-1]):
        sys.exit("out of patience")
    if word == "works":
        step += 1
        print(f"step={step} loss={rank + 1}")
    time.sleep(0.1)
"""


@pytest.fixture
def ranks(project):
    project.write("ranks.py", RANKS)

    def sweep(*words, **keys):
        command = f"python3 ranks.py {' '.join(words)} '{project.gate}'"
        metric = {"name": "loss", "goal": "minimize"}
        return {"command": command, "nodes": len(words), "metric": metric, **keys}

    return sweep


def rank_log(sweep, rank):
    return b"".join(chunk.data for chunk in sweep.logs(rank=rank)).decode()


def wait_for_ranks(sweep, count):
    """Returns their pids."""
    wait_until(lambda: all("started" in rank_log(sweep, rank) for rank in range(count)))
    return [int(rank_log(sweep, n).split("has pid ")[1].split()[0]) for n in range(count)]
