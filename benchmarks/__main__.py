"""`python -m benchmarks [ROW...]`, which `make bench ARGS=...` runs once the peers are there."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import commands, launching, load, scale, syncing, trials
from benchmarks.measure import WrongAnswerError
from benchmarks.report import Report, describe_machine, say
from benchmarks.stage import Stage
from tests.cloud.environment import NOWHERE
from tests.support import lab
from tests.support.helpers import ROOT

# Those that need few hosts come first, so that the others' processes are not there yet.
ROWS = {
    "scale": scale.scale,
    "launch": launching.launch,
    "start-up": commands.start_up,
    "output": commands.long_output,
    "flood": load.flood,
    "no-op": trials.no_op,
    "gap": trials.gap,
    "one-second": trials.one_second,
    "queue": load.long_queue,
    "sync": syncing.sync,
    "idle": load.idle,
    "run-command": commands.run_command,
    "list-idle": commands.list_idle,
}
BY_DEFAULT = [name for name in ROWS if name != "scale"]  # which takes minutes by itself
ON_THE_WHOLE_CLUSTER = {"idle", "run-command", "list-idle"}
SIZES = {
    "hosts": (200, "the most hosts; rows that want 8 or 32 take no more than this"),
    "repeats": (3, "samples of each contender"),
    "slow-repeats": (1, "the same for Ray Tune, gap, one-second, and most rows with delay"),
    "trials": (2000, "for no-op; GNU parallel runs a fifth of them, and Ray Tune a twentieth"),
    "seconds": (30, "idle's watch, one-second's trials a slot, 1/3 of launch's slowest boot"),
    "queued": (100_000, "for queue"),
    "megabytes": (100, "for output; flood prints ten times as much"),
    "files": (5000, "for sync"),
    "nodes": (64, "for launch"),
    "scale-nodes": (2000, "for scale"),
    "scale-trials": (1_000_000, "for scale"),
}


def read_options():
    parser = argparse.ArgumentParser(prog="make bench ARGS=...")
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)} (all but scale)"
    )
    for name, (default, text) in SIZES.items():
        parser.add_argument(
            f"--{name}", type=_positive, default=default, help=f"{text} ({default})"
        )
    parser.add_argument(
        "--rtt-ms", type=_round_trips, default=[0, 50], help="round trips, with commas (0,50)"
    )
    parser.add_argument("--skip", metavar="REGEX", help="contenders to leave out, as in 'ray|cold'")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row {', '.join(unknown)}. There are: {', '.join(ROWS)}")
    return options


def _positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def _round_trips(text):
    return [abs(float(part)) for part in text.split(",")]


def main():
    options = read_options()
    if not os.environ.get(lab.INSIDE) and not lab.why_not_isolated():
        lab.run_isolated([sys.executable, "-m", "benchmarks", *sys.argv[1:]])
    if reason := lab.why_unavailable():
        return reason
    began, report = time.monotonic(), Report()
    describe_machine()
    compileall.compile_dir(ROOT / "clustertool", quiet=1)  # as pip does
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        _set_environment(folder)
        stage = Stage(Path(folder), options)
        try:
            for name in [name for name in ROWS if name in (options.rows or BY_DEFAULT)]:
                _run_row(name, stage, report)
        finally:
            stage.lab.close()
        # Before the folder is removed, which takes a while after `sync`.
        report.summary()
        say(f"The run took {(time.monotonic() - began) / 60:.1f} minutes.")
    return int(report.has_failed)


def _set_environment(folder):
    for name in ("CLUSTERTOOL_CLUSTER", "SSH_AUTH_SOCK", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    os.environ.update(
        CLUSTERTOOL_HOME=f"{folder}/state",
        PYTHONPATH=str(ROOT),
        AWS_ENDPOINT_URL=NOWHERE,
        AWS_EC2_METADATA_DISABLED="true",
    )


def _run_row(name, stage, report):
    began = time.monotonic()
    try:
        if name not in ON_THE_WHOLE_CLUSTER:
            stage.release_whole_cluster()
        ROWS[name](stage, report)
    except (WrongAnswerError, subprocess.SubprocessError) as error:
        report.failure(name, error)
    except Exception:  # the other rows are still worth having
        report.failure(name, traceback.format_exc())
    print(f"[{name} took {time.monotonic() - began:.0f} s]", file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
