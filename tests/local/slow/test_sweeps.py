"""Sweeps from end to end, on `local` nodes."""

import json
import os
import shutil
import signal
import sys

import pytest

from clustertool import InputError
from tests.support.helpers import Terminal, is_alive, log_of, states, wait_until, wait_until_started

LOSS = {"name": "loss", "goal": "minimize"}


def test_an_attempt_gets_its_environment_and_secrets_stay_off_the_disk(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    project.write(
        "env.py",
        """
        import json, os, sys
        assert os.environ.pop("TOKEN")[::-1] == "2retnuh"
        json.dump({"cwd": os.getcwd(), "argv": sys.argv[1:], "python": sys.prefix, **os.environ},
                  open("env.json", "w"))
        """,
    )
    cluster = project.local(0, env={"A": "cluster", "B": "$HOME"}, secrets=["TOKEN"])
    command = "python env.py {{trial}} {{trial_dir}} {{checkpoint_dir}} {{sweep_dir}} {{node}}"
    sweep = cluster.submit({"command": command, "env": {"A": "sweep"}, "parameters": {"lr": 0.5}})
    (result,) = sweep.wait()
    env = json.loads((sweep.fetch()[0].folder / "work/env.json").read_text())
    folder = env["CLUSTERTOOL_TRIAL_DIR"]
    assert env["argv"] == [
        result.trial,
        folder,
        f"{folder}/checkpoints",
        os.path.dirname(folder),
        "master",
    ]
    assert (env["cwd"], env["CLUSTERTOOL_CHECKPOINT_DIR"]) == (f"{folder}/work", env["argv"][2])
    assert (env["CLUSTERTOOL_TRIAL"], env["CLUSTERTOOL_ATTEMPT"]) == (result.trial, "1")
    assert json.loads(env["CLUSTERTOOL_PARAMS"]) == {"lr": 0.5}
    assert (env["A"], env["B"], env["PYTHONUNBUFFERED"]) == ("sweep", "$HOME", "1")
    assert (env["OMP_NUM_THREADS"], env["python"]) == (
        os.environ.get("OMP_NUM_THREADS", "1"),
        sys.prefix,
    )
    assert "CLUSTERTOOL_CHECKPOINT" not in env
    assert not [p for p in project.state.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


def test_queued_trials_run_the_code_as_it_was_at_submission(project):
    project.write("value.py", "print('version=1')")
    cluster = project.local(0)
    first = project.waiting_sweep(2)
    first["command"] += " && python value.py"
    old = cluster.submit(first)
    wait_until_started(old, 1)
    project.write("value.py", "print('version=2')")
    cluster.sync()
    cluster.launch()
    new = cluster.submit(first)
    project.gate.touch()
    assert [result.metrics["version"] for result in old.wait()] == [1, 1]
    assert [result.metrics["version"] for result in new.wait()] == [2, 2]
    assert new.name == "sweep-2"
    assert "value.py was changed" in new.notices[0]


def test_running_a_sweep_again_adds_only_what_it_lacks(project):
    project.local(0)
    ran = project.gate.with_name("ran")
    text = f"command: echo {{{{n}}}} >> '{ran}'\nparameters: {{n: [1, 2]}}\n"
    project.write("grid-search.yaml", text)
    project.fab("run-grid-search")
    project.write("grid-search.yaml", text.replace("1, 2", "3, 2, 1") + "retries: 1")
    project.write("notes.ipynb", "{}")
    project.write("other-sweep.yaml", "command: ls\nparameters: {}")
    project.local(0, timeouts={"connect": 9})
    project.fab("fetch")
    project.fab("fetch", "--output", "fetched")
    project.fab("get-hosts", "--output", ".")
    for form in ("csv", "json"):
        project.write(f"out.{form}", project.fab("results", f"--{form}").stdout)
    assert "has 2 of these 3 trials already" in project.fab("run-grid-search").stdout
    project.fab("run-grid-search", "--set", "n=4")
    assert ran.read_text().split() == ["1", "2", "3", "4"]
    assert [sweep.name for sweep in project.load().sweeps()] == ["grid-search"]


def test_replace_cancels_the_sweep_that_it_succeeds(project):
    cluster = project.local(0)
    old = cluster.submit(project.waiting_sweep(2))
    wait_until_started(old, 1)
    new = cluster.submit({"command": "true"}, replace=True)
    assert new.wait().ok
    assert states(old) == ["cancelled"] * 2
    assert "`command` was changed" in new.notices[0]


def test_first_trials_that_fail_alike_pause_the_sweep_until_it_is_fixed(project):
    project.write("train.py", "import timmm")
    project.write(
        "grid-search.yaml",
        {"command": "python train.py {{n}}", "parameters": {"n": list(range(20))}},
    )
    cluster = project.local(1)
    output = project.fab("run-grid-search", expect=1).stdout
    assert "The sweep is paused" in output
    assert "No module named 'timmm'" in output
    assert states(cluster.sweep()).count("queued") >= 16
    assert project.json("status")["sweeps"][0]["paused"]

    project.write("train.py", "print('mended')")
    assert "--new-code" in project.fab("resume", expect=1).stdout.splitlines()[0]
    project.fab("resume", "--new-code")
    assert states(cluster.sweep()) == ["succeeded"] * 20


def test_results_show_which_code_each_came_from(project):
    project.write("run.sh", "[ $1 = 1 ]")
    sweep = project.local(0).submit({"command": "sh run.sh {{n}}", "parameters": {"n": [1, 2]}})
    sweep.wait()
    project.write("run.sh", "true")
    sweep.resume(new_code=True)
    assert len({result.code for result in sweep.wait()}) == 2
    assert project.fab("results").stdout.split("\n")[0].split()[-1] == "code"


def test_one_trial_is_cancelled_with_the_sweeps_own_signal(project):
    command = "trap 'echo saved; exit 0' USR1; echo started {{n}}; while :; do sleep 0.1; done"
    sweep = project.local().submit(
        {"command": command, "parameters": {"n": [1, 2]}, "stop_signal": "SIGUSR1"}
    )
    wait_until_started(sweep, 2)
    trial = sweep.results()[0].trial
    assert sweep.cancel(trial) == 1
    assert states(sweep) == ["cancelled", "running"]
    assert "saved" in log_of(sweep, trial)


def test_what_a_finished_trial_leaves_running_is_stopped(project):
    (result,) = project.local(0).submit({"command": "sleep 999 & echo pid=$!"}).wait()
    assert result.state == "succeeded"
    assert not is_alive(int(result.metrics["pid"]))
    assert "left running by the command, terminated: sleep 999" in result.log_tail


def test_before_runs_once_a_node_and_trials_see_what_it_made(project):
    ran = project.gate.with_name("ran")
    before = [f"echo {{{{node}}}} >> '{ran}'", "mkdir built; echo {{node}} > built/on"]
    sweep = project.waiting_sweep(5, before=before)
    sweep["command"] += ' && [ "$(cat built/on)" = {{node}} ]'
    cluster = project.local(1, shared={"path": "shared"})
    running = cluster.submit(sweep)
    wait_until_started(running, 2)
    cluster.submit(sweep)
    project.gate.touch()
    assert running.wait().ok
    assert sorted(ran.read_text().split()) == ["master", "worker-1"]


def test_a_failing_before_is_shown_and_burns_no_trial(project):
    project.local(1)
    project.write("grid-search.yaml", {"command": "true", "before": "echo no network; exit 3"})
    output = project.fab("run-grid-search", expect=1).stdout
    assert "`before` failed, exit 3" in output
    assert "no network" in output
    assert states(project.load().sweep()) == ["queued"]


def test_large_data_sets_are_linked_and_a_write_through_a_link_is_caught(project):
    project.write("data/table.bin", "x" * 34_000_000)
    project.write("a.sh", "echo version=1")
    project.write("links.py", "import os, sys\nprint('links:', os.stat(sys.argv[1]).st_nlink)")
    command = "sh a.sh; python links.py data/table.bin; python links.py links.py; "
    command += (
        "[ {{n}}$CLUSTERTOOL_ATTEMPT != 11 ] || { chmod u+w data/*; echo >> data/table.bin; }"
    )
    sweep = project.local(0).submit({"command": command, "parameters": {"n": [1, 2]}})
    first, second = sweep.wait()
    assert first.log_tail.count("links: 2") == first.log_tail.count("links: 1") == 1
    assert (first.state, second.state) == ("failed", "queued")
    assert "data/table.bin, which all trials share, was written over" in first.reason
    assert "a trial wrote over" in sweep.status().waiting_for[0]
    project.write("a.sh", "echo version=2")
    sweep.resume(new_code=True)
    assert [(r.state, r.metrics["version"]) for r in sweep.wait()] == [("succeeded", 2)] * 2


@pytest.mark.parametrize("name", ["checkpoint.pth.tar", "out/pytorch_model.bin"])
def test_a_large_file_from_an_earlier_run_may_be_written_over_by_each_trial(project, name):
    project.write(name, "x" * 2_000_000)
    sweep = project.waiting_sweep(2)
    sweep["command"] = f"echo {{{{n}}}} > {name}; {sweep['command']}"
    running = project.local(0, slots=2).submit(sweep)
    wait_until_started(running, 2)
    project.gate.touch()
    assert running.wait().ok
    assert sorted((f.folder / "work" / name).read_text() for f in running.fetch()) == ["0\n", "1\n"]


@pytest.mark.parametrize("path", ["data", "a/b", "../../data", "../checkpoints"])
def test_data_appears_at_its_path_and_is_not_fetched(project, path):
    project.write("../sets/x", "7")
    cluster = project.local(0, data={path: "../sets", "one.txt": "../sets/x"})
    sweep = cluster.submit({"command": f"echo a=$(cat {path}/x) b=$(cat one.txt)"})
    assert sweep.wait()[0].metrics == {"a": 7, "b": 7}
    names = {file.name for file in sweep.fetch()[0].files}
    assert names == {"attempt-1.log", "metrics-1.jsonl", "params.json", "result-1.json"}


def test_a_killed_runner_costs_no_retry_and_leaves_no_second_writer(project):
    command = "echo started $PPID $$; [ $CLUSTERTOOL_ATTEMPT = 2 ] || exec sleep 999"
    sweep = project.local(0).submit({"command": command})
    wait_until_started(sweep, 1)
    runner, program = map(int, log_of(sweep).split()[1:])
    os.kill(runner, signal.SIGKILL)
    assert [(result.state, result.attempts) for result in sweep.wait()] == [("succeeded", 2)]
    assert not is_alive(program)


def test_a_terminal_gets_a_live_view_and_closing_it_stops_nothing(project):
    cluster = project.local(0)
    project.write("grid-search.yaml", project.waiting_sweep(3))
    terminal = Terminal("run-grid-search")
    terminal.expect(r"(?s)\x1b\[.*2 queued, 1 running.*master  [0-9a-f]{12}  n=0")
    terminal.type("\x03")
    assert terminal.exit_status() == 130
    assert "fab cancel --name grid-search" in terminal.text
    terminal = Terminal("run-grid-search")
    terminal.expect("Ctrl-C stops following")
    terminal.hang_up()
    project.gate.touch()
    # Without asking the supervisor, which would start it again.
    wait_until(lambda: cluster.sweep().results().ok)


def test_logs_follow_prints_as_the_trial_goes(project):
    sweep = project.local(0).submit(project.waiting_sweep(1))
    terminal = Terminal("logs", "--follow", "--trial", sweep.results()[0].trial)
    terminal.expect("started")
    assert states(sweep) == ["running"]
    project.gate.touch()
    assert terminal.exit_status() == 0
    assert terminal.text.split() == ["started", "score=1"]


def test_json_output_is_one_value_with_null_for_nan(project):
    project.local(0)
    sweep = {"command": r"printf '\033[31mloss=%s\033[0m\n' {{v}}", "metric": LOSS}
    project.write("grid-search.yaml", sweep | {"parameters": {"v": ["nan", 2, "none", 1]}})
    for words in (["run-grid-search"], ["results"]):
        rows = json.loads(project.fab(*words, "--json").stdout, parse_constant=pytest.fail)
        assert [row["metrics"] for row in rows] == [{"loss": 1}, {"loss": 2}, {"loss": None}, {}]


def test_loss_curves_take_each_batch_sizes_best_setting(project):
    project.write(
        "train.py",
        """
        import sys
        lr, size, epochs = map(float, sys.argv[1:])
        for epoch in range(1, int(epochs) + 1):
            print(f"Epoch {epoch}/{epochs:.0f}\\nloss: {abs(lr - size / 100) + 1 / epoch}")
        """,
    )
    shared = {"command": "python train.py {{lr}} {{batch_size}} {{epochs}}", "metric": LOSS}
    grid = {"lr": [0.1, 0.2, 0.3], "batch_size": [10, 30], "epochs": 2}
    project.write("grid-search.yaml", shared | {"parameters": grid})
    own = {"trials": [{"lr": 9, "batch_size": 9}], "parameters": {"epochs": 5}}
    project.write("configs/loss-curve.yaml", shared | own)
    cluster = project.local()
    project.fab("run-grid-search")
    assert (
        "Did you mean `batch_size`"
        in project.fab(
            "run-loss-curve", "--best-of", "grid-search", "--per", "batch", expect=2
        ).stderr
    )
    output = project.fab("run-loss-curve", "--best-of", "grid-search", "--per", "batch_size").stdout
    assert sorted(tuple(r.params.values()) for r in cluster.sweep().results()) == [
        (0.1, 10, 5),
        (0.3, 30, 5),
    ]
    assert (project.folder / output.split()[-1]).read_bytes().startswith(b"\x89PNG")
    curve = cluster.sweep().curves()[0]
    assert curve.series("loss", "epoch") == ([1, 2, 3, 4, 5], [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5])
    assert [row["params"] for row in project.json("run-loss-curve", "--dry-run")] == [
        {"lr": 9, "batch_size": 9, "epochs": 5}
    ]


def test_hosts_limit_a_sweep_and_slots_set_how_many_run_at_once(project):
    cluster = project.local(2, slots=2, master={"slots": 0})
    sweep = cluster.submit(project.waiting_sweep(5), hosts="master,worker-2")
    wait_until_started(sweep, 2)
    assert [result.node for result in sweep.status().running] == ["worker-2"] * 2
    project.gate.touch()
    assert {result.node for result in sweep.wait()} == {"worker-2"}


def test_removing_a_worker_moves_its_trial_and_keeps_its_files(project):
    cluster = project.local(1)
    sweep = cluster.submit(project.waiting_sweep(2))
    wait_until_started(sweep, 2)
    stray = int(cluster.run("sleep 999 & echo $!", hosts="worker-1")[0].stdout)
    assert "Would remove worker-1" in project.fab("launch", "--workers", "0", "--dry-run").stdout
    project.fab("launch", "--workers", "0")
    assert (cluster.node_names(), is_alive(stray)) == (["master"], False)
    project.gate.touch()
    assert sorted((r.node, r.attempts) for r in sweep.wait()) == [("master", 1), ("master", 2)]
    assert log_of(sweep).count("started") == 3
    project.fab("launch", "--workers", "3")
    assert len(cluster.node_names("workers")) == 3


def test_clean_launch_and_run_picks_up_what_shutdown_stopped(project):
    cluster = project.local(0)
    sweep = project.waiting_sweep(3)
    sweep["command"] = "[ {{n}} = 0 ] || " + sweep["command"]
    project.write("grid-search.yaml", sweep)
    project.fab("run-grid-search", "--detach")
    wait_until_started(cluster.sweep(), 1)
    before = project.daemon_pid("supervisor")
    project.fab("clean-launch-and-run", "--sweep", "missing.yaml", expect=2)
    assert is_alive(before)
    project.fab("clean-launch-and-run", "--detach")
    assert not is_alive(before)
    project.gate.touch()
    assert [result.attempts for result in cluster.sweep().wait()] == [1, 2, 1]


def test_deleting_storage_needs_yes_and_keeps_the_results(project):
    cluster = project.local(0, shared={"path": "../shared"})
    project.write("../shared/theirs", "not ours")
    cluster.submit({"command": "echo loss=1"}).wait()
    project.fab("shutdown", "--delete-storage", expect=2)
    assert cluster.is_launched
    project.fab("shutdown", "--delete-storage", "--yes")
    assert os.listdir(project.folder.parent / "shared") == ["theirs"]
    assert project.json("results")[0]["metrics"] == {"loss": 1}
    assert "loss=1" in project.fab("logs").stdout
    assert cluster.submit({"command": "echo loss=1"}).name == "sweep-2"


def test_a_long_state_path_does_not_overflow_the_socket(project, monkeypatch):
    monkeypatch.setenv("CLUSTERTOOL_HOME", str(project.state / ("deep" * 40)))
    cluster = project.local(0, name="n" * 100)
    try:
        assert cluster.submit({"command": "true"}).wait().ok
    finally:
        assert cluster.shutdown().ok


def test_deleting_the_state_folder_ends_the_background_processes(project):
    project.local(0).launch()
    pids = [project.daemon_pid(name) for name in ("supervisor", "local-server")]
    shutil.rmtree(project.state)
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_local_node_has_a_terminal_and_takes_only_its_own_key(project):
    if not shutil.which("ssh"):
        pytest.skip("needs OpenSSH's client")
    cluster = project.local(1)
    cluster.launch()
    terminal = Terminal("ssh", "--hosts", "worker-1", "--command", "tty; basename $HOME; exit 5")
    assert terminal.exit_status() == 5
    assert terminal.text.split()[0].startswith("/dev/")
    assert terminal.text.split()[1] == "worker-1"
    folder = project.state / "clusters/test"
    assert folder.stat().st_mode & 0o077 == 0
    (folder / "local/host_key").rename(folder / "local/client_key")
    assert "needs login" in project.load().put("waiter.py")[0].error
    os.kill(project.daemon_pid("local-server"), signal.SIGKILL)  # it starts again with new keys


def test_the_library_refuses_bad_input_before_anything_starts(project):
    cluster = project.local()
    with pytest.raises(InputError, match="Did you mean `worker-1`"):
        cluster.submit({"command": "true"}, hosts="worker1")
    with pytest.raises(InputError, match="no sweep yet"):
        cluster.sweep()
    assert not project.state.exists()


def test_exit_zero_on_the_signal_of_a_node_that_shuts_down_is_not_success(project):
    command = "trap 'exit 0' TERM; echo started $PPID $$"
    command += "; while [ $CLUSTERTOOL_ATTEMPT = 1 ]; do sleep 999 & wait; done"
    sweep = project.local(0).submit({"command": command})
    wait_until_started(sweep, 1)
    for pid in log_of(sweep).split()[1:]:
        os.kill(int(pid), signal.SIGTERM)
    assert [(result.state, result.attempts) for result in sweep.wait()] == [("succeeded", 2)]


def test_a_torn_row_of_metrics_is_passed_over(project):
    points = '"$HOME"/.clustertool/*/nodes/*/attempts/*'
    command = f"""printf '{{"seconds": 0, "va\\n' >> "$(echo {points})/points"; echo loss=1"""
    assert project.local(0).submit({"command": command}).wait()[0].metrics == {"loss": 1}


def test_a_data_path_behind_a_link_never_touches_what_the_link_leads_to(project):
    labels = project.write("../sets/labels.csv", "precious")
    (project.folder / "data").symlink_to(labels.parent)
    cluster = project.local(0, data={"data/labels.csv": f"node:{labels}"})
    with pytest.raises(InputError, match="behind the link `data`"):
        cluster.submit({"command": "true"})
    sweep = project.local(0).submit({"command": "false"})
    sweep.wait()
    project.write(".gitignore", "data")  # the sweep's snapshot still has the link
    project.local(0, data={"data/labels.csv": f"node:{labels}"}).sweep().resume()
    sweep.wait()
    assert "behind a link" in sweep.status().waiting_for[0]
    assert (labels.read_text(), labels.is_symlink()) == ("precious", False)


def test_an_environment_that_setup_makes_in_the_workdir_serves_trials_and_commands(project):
    keys = {"setup": "python3 -m venv --without-pip .venv", "activate": ". .venv/bin/activate"}
    cluster = project.local(0, **keys)
    command = "python -c 'import sys; print(sys.prefix[-10:])'"
    assert (
        cluster.submit({"command": command, "before": command}).wait()[0].log_tail == "code/.venv"
    )
    assert cluster.run(command)[0].stdout == "code/.venv\n"


def test_data_does_not_change_under_unfinished_trials(project):
    project.write("../sets/x", "1")
    cluster = project.local(0, data={"d": "../sets"})
    sweep = project.waiting_sweep(2)
    sweep["command"] += "; echo x=$(cat d/x)"
    first = cluster.submit(sweep)
    wait_until_started(first, 1)
    project.write("../sets/x", "22")
    again = cluster.submit(sweep)
    project.gate.touch()
    assert [result.metrics["x"] for result in first.wait()] == [1, 1]
    assert [result.metrics["x"] for result in again.wait()] == [22, 22]
    assert cluster.submit({"command": "echo x=$(cat d/x)"}).wait()[0].metrics == {"x": 22}


def test_shutdown_works_though_the_cluster_file_has_become_invalid(project):
    cluster = project.local(0)
    cluster.launch()
    project.write("cluster.yaml", "name: [")
    assert "not valid YAML" in project.fab("shutdown").stderr
    assert not cluster.is_launched
    project.fab("shutdown", expect=2)


def test_what_a_submission_cannot_do_is_said(project):
    cluster = project.local(0)
    search = {"command": "echo loss=1; [ {{size}} = 1 ]", "parameters": {"size": [1, 512]}}
    cluster.submit(search | {"metric": LOSS}).wait()
    (notice,) = cluster.preview(search, best_of="sweep", per="size").notices
    assert notice.startswith("size=512 is left out")
    (notice,) = cluster.preview({"command": "echo {{ lr }}", "parameters": {"lr": 1}}).notices
    assert "does not use {{lr}}" in notice
