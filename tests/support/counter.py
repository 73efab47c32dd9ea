"""A program that counts and saves, and the history of its attempts."""

import pytest

# Counts to --steps, and saves a zip after each. With --hold N it waits at step N for --gate.
COUNTER = """
import argparse, os, signal, sys, time, zipfile
parser = argparse.ArgumentParser()
for name in ("save", "resume", "gate", "amid", "poison"):
    parser.add_argument("--" + name, default="")
for name, default in (("steps", 6), ("hold", 0), ("pause", 0)):
    parser.add_argument("--" + name, type=float, default=default)
args = parser.parse_args()
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
is_first = os.environ["CLUSTERTOOL_ATTEMPT"] == "1"
assert args.resume == os.environ.get("CLUSTERTOOL_CHECKPOINT", "")
start = int(zipfile.ZipFile(args.resume).read("step")) if args.resume else 0
assert str(start) != args.poison, "cannot load it"

def hold(step):
    print("started", flush=True)
    while not os.path.exists(args.gate):
        time.sleep(0.05)

for step in range(start + 1, int(args.steps) + 1):
    time.sleep(args.pause)
    print(f"step={step} loss={1 / step}")
    with zipfile.ZipFile(args.save.format(step), "w") as archive:
        archive.writestr("step", str(step))
        if args.amid and is_first and step == args.hold + 1:
            archive.fp.flush()
            args.gate = args.amid
            print("saving", flush=True)
            hold(step)
    if is_first and step == args.hold:
        hold(step)
"""


@pytest.fixture
def counting(project):
    project.write("counter.py", COUNTER)

    def sweep(flags, **keys):
        return {
            "command": f"python3 counter.py {flags}",
            "resume_args": "--resume {{checkpoint}}",
            "metric": {"name": "loss", "goal": "minimize"},
            **keys,
        }

    return sweep


def steps_of(sweep):
    return [row["step"] for row in sweep.history() if "loss" in row]


def story(result):
    return [(attempt.node, attempt.checkpoint) for attempt in result.history]


def trial_folder(project):
    (folder,) = project.state.glob("**/sweeps/sweep/[0-9a-f]*")
    return folder
