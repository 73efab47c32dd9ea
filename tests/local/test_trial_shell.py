"""What a trial's command finds around it, and how its end is read, on a real cluster."""

import sys

import pytest

from tests.support.helpers import log_of, wait_until

METRIC = {"name": "loss", "goal": "minimize"}
TRAIN = """import sys
print(f"loss={sys.argv[1]}", file=sys.stderr)  # or a pipe could bring it amid the last line
if sys.argv[1] == "0.1":
    raise MemoryError("no room")
"""
BIND = """import os, socket, sys, time
port = int(os.environ.get("MASTER_PORT", 29500))
with socket.create_server(("127.0.0.1", port)):
    folder = sys.argv[2]
    open(f"{folder}/bound-{sys.argv[1]}", "w").close()
    while not all(os.path.exists(f"{folder}/bound-{n}") for n in "12"):
        time.sleep(0.05)
"""
SAVER = """import signal, sys, time
def save(*_):
    time.sleep(0.5)
    print("saved")
    sys.exit()
signal.signal(signal.SIGTERM, save)
print("started")
time.sleep(120)
"""


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("python3 train.py {{loss}} | tee log; seq 100", "`python3 train.py …` (try"),
        ("sh train.sh {{loss}}", '`python3 train.py "$1"` (train.sh, line 2)'),
        ("make LOSS={{loss}}", "`python3 train.py 0.1` (a recipe of Makefile)"),
        ("python3 launch.py {{loss}}", "`python3 train.py 0.1` (launch.py, line 2)"),
    ],
)
def test_a_crash_after_a_good_value_does_not_win(project, command, named):
    project.write("train.py", TRAIN)
    project.write("train.sh", 'mkdir checkpoints checkpoints\npython3 train.py "$1"\nseq 100\n')
    project.write("Makefile", "train:\n\t@python3 train.py $(LOSS) | tee log\n")
    project.write("launch.py", "import os, sys\nos.system(f'python3 train.py {sys.argv[1]}')\n")
    keys = {"command": command, "parameters": {"loss": [0.1, 0.2]}, "metric": METRIC}
    sweep = project.local().submit(keys)
    sweep.wait()
    winner, crashed = sweep.results()
    assert (winner.params["loss"], winner.state, crashed.state) == (0.2, "succeeded", "failed")
    assert crashed.reason.startswith("exit 1 after")
    assert named in crashed.reason
    assert crashed.log_tail.endswith("MemoryError: no room")


def test_two_trials_on_a_node_get_a_master_port_each(project, tmp_path):
    project.write("bind.py", BIND)
    cluster = project.local(workers=2)
    sweep = cluster.submit(
        {
            "command": f"{sys.executable} bind.py {{{{n}}}} {tmp_path}",
            "parameters": {"n": [1, 2]},
            "timeout": 60,
        }
    )
    sweep.wait()
    assert [result.state for result in sweep.results()] == ["succeeded"] * 2
    chosen = cluster.submit(
        {"name": "own", "command": "echo $MASTER_PORT", "env": {"MASTER_PORT": "1234"}}
    )
    chosen.wait()
    assert log_of(chosen) == "1234\n"


def test_tty_gives_a_terminal_that_nobody_types_in(project):
    command = "stty size; stty size </dev/tty; [ -t 1 ] && cat && echo loss=0.5"
    sweep = project.local().submit({"command": command, "tty": True, "metric": METRIC})
    sweep.wait()
    assert log_of(sweep) == "50 200\n50 200\nloss=0.5\n"
    assert sweep.results()[0].metrics["loss"] == 0.5


def test_a_terminal_does_not_hang_up_on_a_program_that_is_saving(project):
    project.write("saver.py", SAVER)
    sweep = project.local().submit({"command": "python3 saver.py; true", "tty": True})
    wait_until(lambda: "started" in log_of(sweep))
    sweep.cancel()
    sweep.wait()
    assert "saved" in log_of(sweep)
