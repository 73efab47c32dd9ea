"""The main ways of a sweep, on `local` nodes. slow/ has many more."""

import json
import os
import re
import signal

import psutil
import pytest

from tests.support.counter import steps_of, story, trial_folder
from tests.support.helpers import (
    is_alive,
    log_of,
    said,
    states,
    wait_until_started,
)

ARGUMENTS = "import json, sys; print(json.dumps(sys.argv[1:]))"


def test_the_four_commands_work_with_no_cluster_file(project):
    project.write(
        "grid-search.yaml",
        """
        command: echo loss={{lr}}
        parameters: {lr: [0.1, 1e-5, 0.03]}
        metric: {name: loss, goal: minimize}
        """,
    )
    assert project.json("list-running-instances") == []
    project.fab("launch")
    nodes = project.json("list-running-instances")
    assert [(n["name"], n["role"], n["address"], n["state"]) for n in nodes] == [
        ("master", "master", "127.0.0.1", "idle"),
        ("worker-1", "worker", "127.0.0.1", "idle"),
        ("worker-2", "worker", "127.0.0.1", "idle"),
    ]
    output = project.fab("run-grid-search").stdout
    assert "\x1b" not in output
    ranked = [line.split() for line in output.splitlines() if line[:2] in ("1 ", "2 ", "3 ")]
    assert [row[2:5] for row in ranked] == [
        ["1e-5", "1e-05", "succeeded"],
        ["0.03", "0.03", "succeeded"],
        ["0.1", "0.1", "succeeded"],
    ]
    project.fab("kill-python", "--hosts", "worker-1,worker-2")
    project.fab("shutdown")

    assert project.json("list-running-instances") == []
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(project.state) in str(p.info)]
    best = project.json("results")[0]
    assert (best["params"], best["metrics"], best["attempts"]) == ({"lr": 1e-5}, {"loss": 1e-5}, 1)
    assert ",code,lr,loss,ranked.value," in project.fab("results", "--csv").stdout.splitlines()[0]
    saved = project.results / "grid-search"
    assert json.loads((saved / "results.json").read_text())[0] == best
    assert (saved / best["trial"] / "attempt-1.log").read_text() == "loss=1e-5\n"
    assert project.fab("logs", "--trial", best["trial"][:6]).stdout == "loss=1e-5\n"
    assert "result-1.json" in project.fab("fetch", "--best").stdout
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(project.state) in str(p.info)]


def test_values_reach_the_program_as_written_and_are_never_run(project):
    project.write("show.py", ARGUMENTS)
    file = project.write(
        "s.yaml",
        r"""
        command: python show.py {{v}} "<{{v}}>" '<{{v}}>' {{args}} {{overrides}}
        parameters:
          v: [1e-2, 007, 3.10, no, "", "a  b", "$(touch x) `id` 'q' \"d\" \\ *", "-n", [1, 2]]
        """,
    )
    sweep = project.local().submit(file)
    written = [
        "1e-2",
        "007",
        "3.10",
        "no",
        "",
        "a  b",
        "$(touch x) `id` 'q' \"d\" \\ *",
        "-n",
        "[1, 2]",
    ]
    assert [json.loads(result.log_tail) for result in sweep.wait()] == [
        [v, f"<{v}>", f"<{v}>", f"--v={v}", f"v={v}"] for v in written
    ]
    assert [r.params["v"] for r in sweep.results()][:4] == [0.01, "007", 3.1, "no"]


def test_retries_and_resume_rerun_only_the_failures(project):
    project.write("flaky.sh", 'echo "ran $1"; [ "$CLUSTERTOOL_ATTEMPT" -ge "$1" ]')
    project.write("s.yaml", "command: bash flaky.sh {{n}}\nparameters: {n: [1, 2, 3]}\nretries: 1")
    cluster = project.local()
    output = project.fab("run-grid-search", "--sweep", "s.yaml", expect=1).stdout
    assert re.search(
        r"failed: exit 1 after \d+s \(try 2 of 2\)\n  ran 3\nFull log: fab logs", output
    )

    def attempts():
        return [(r.params["n"], str(r.state), r.attempts) for r in cluster.sweep().results()]

    assert attempts() == [(1, "succeeded", 1), (2, "succeeded", 2), (3, "failed", 2)]
    project.fab("resume")
    assert attempts() == [(1, "succeeded", 1), (2, "succeeded", 2), (3, "succeeded", 3)]


def test_cancel_stops_every_descendant_before_it_returns(project):
    command = "trap '' TERM; env -i python3 -c 'import os, time; os.setsid(); os.fork() and exit()"
    command += '; print("started", os.getpid(), flush=True); time.sleep(999)\'; sleep 999 # {{n}}'
    sweep = project.local(0).submit(
        {"command": command, "parameters": {"n": [1, 2]}, "stop_grace": 1}
    )
    wait_until_started(sweep, 1)
    daemon = int(log_of(sweep).split()[1])
    assert is_alive(daemon)
    assert "Cancelled 2 trials" in project.fab("cancel").stdout
    assert not is_alive(daemon)
    assert states(sweep) == ["cancelled"] * 2


@pytest.mark.parametrize("victim", ["supervisor", "local-server", "agent"])
def test_trials_outlive_our_own_processes_and_are_adopted(project, victim):
    cluster = project.local(0)
    project.write("grid-search.yaml", project.waiting_sweep(2))
    project.fab("run-grid-search", "--detach")
    sweep = cluster.sweep()
    wait_until_started(sweep, 1)
    if victim == "agent":
        (record,) = project.state.glob(
            "clusters/test/local/nodes/master/.clustertool/*/nodes/*/agent"
        )
        pid = json.loads(record.read_text())["pid"]
    else:
        pid = project.daemon_pid(victim)
    os.kill(pid, signal.SIGKILL)
    project.gate.touch()
    project.fab("status")
    assert [(r.state, r.attempts, r.metrics) for r in sweep.wait()] == [
        ("succeeded", 1, {"score": 1})
    ] * 2
    assert len(sweep.history()) == 2


def test_each_node_is_told_its_rank_and_keeps_its_own_log(project):
    project.local(workers=2)
    command = "echo $RANK/$WORLD_SIZE {{rank}} $MASTER_ADDR:$MASTER_PORT; cat {{hostfile}}; "
    command += "echo score=$((RANK + 5))"
    words = ["run-distributed", "--command", command, "--nodes", "3"]
    (result,) = project.json(*words, "--metric", "score", "--goal", "maximize")
    assert (result["state"], result["metrics"]["score"]) == ("succeeded", 5)
    assert result["history"][0]["nodes"] == ["master", "worker-1", "worker-2"]
    for is_up in (True, False):
        logs = [
            project.fab("logs", "--trial", result["trial"], "--rank", str(rank)).stdout.split()
            for rank in range(3)
        ]
        assert [log[:2] for log in logs] == [["0/3", "0"], ["1/3", "1"], ["2/3", "2"]]
        assert {log[2] for log in logs} == {logs[0][2]}
        assert logs[2][3:] == ["127.0.0.1", "slots=3", "score=7"]
        if is_up:
            project.fab("shutdown")
    assert "Its last is 2" in said(project.fab("logs", "--rank", "3", expect=2))


def test_a_checkpoint_that_crashes_the_program_gives_way_to_the_one_before(project, counting):
    cluster = project.local(workers=2)
    flags = (
        f"--save {{{{checkpoint_dir}}}}/step-{{}}.pt --hold 4 --gate '{project.gate}' --poison 4"
    )
    sweep = cluster.submit(counting(flags, keep_checkpoints=2))
    wait_until_started(sweep, 1)
    sweep.cancel()
    sweep.resume()
    (result,) = sweep.wait()
    starts = [checkpoint for _, checkpoint in story(result)]
    assert starts == ["", "checkpoints/step-4.pt", "checkpoints/step-3.pt"]
    assert (result.state, steps_of(sweep)) == ("succeeded", [1, 2, 3, 4, 5, 6])
    folder = trial_folder(project)
    assert sorted(os.listdir(folder / "checkpoints")) == ["step-5.pt", "step-6.pt"]
    assert (folder / "set-aside/attempt-3/checkpoints/step-4.pt").exists()
