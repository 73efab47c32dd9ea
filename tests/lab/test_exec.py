"""Commands and listings on a launched cluster, which use the supervisor's connections."""

import os
import signal
import subprocess

import psutil

from tests.support.helpers import FAB, wait_until, wait_until_started

NOISY = "until [ -e go ]; do echo noise; echo noise >&2; sleep 0.05; done; seq 100000; touch done"


def in_background(command):
    words = [FAB, "run-command", "--stream", "--command", command]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert process.stdout.readline()
    return process


def test_they_log_in_to_no_host_and_follow_the_file_as_it_is_now(lab, project):
    a, b, added = lab.start(3)
    project.on(lab, ["node1", "node2"]).launch()
    project.on(lab, env={"COLOUR": "it's $red"})
    rows = project.json(
        "run-command", "--command", "echo $COLOUR {{node}} $PWD; exit {{rank}}", expect=1
    )
    assert [(row["exit"], row["stdout"]) for row in rows] == [
        (n, f"it's $red node{n + 1} /home/ubuntu\n") for n in range(3)
    ]
    b.spawn("python3 -c 'import time; time.sleep(999)'")
    assert [row["name"] for row in project.json("list-idle-instances")] == ["node1", "node3"]
    assert [host.logins() for host in (a, b, added)] == [1, 1, 2]


def test_they_work_with_a_dead_or_a_stuck_supervisor_and_start_none(lab, project):
    lab.start()
    cluster = project.on(lab)
    cluster.launch()
    supervisor = project.daemon_pid("supervisor")
    for number in (signal.SIGSTOP, signal.SIGKILL):
        os.kill(supervisor, number)
        assert cluster.run("echo ran | tee -a /srv/runs")[0].stdout == "ran\n"
        assert cluster.nodes()[0].state == "idle"
    assert (lab.shared / "runs").read_text() == "ran\n" * 2
    assert project.daemon_pid("supervisor") == supervisor


def test_a_background_job_is_the_users_own_and_outlives_the_call_and_the_cluster(lab, project):
    (host,) = lab.start()
    cluster = project.on(lab)
    cluster.launch()
    assert cluster.run(f"({NOISY}) & echo back")[0].ok
    running = in_background("python3 -uc 'import time; print(1); time.sleep(999)'")
    assert [occupant.kind for occupant in cluster.nodes()[0].occupants] == ["python"]
    assert cluster.kill_python("all", trials_only=True)[0].value == []
    assert cluster.shutdown().ok
    assert (running.wait(), len(host.runs("time.sleep(999)"))) == (1, 1)
    host.run("touch go")
    wait_until((host.home / "done").exists)
    assert cluster.kill_python("all")[0].value
    wait_until(lambda: "cat" not in host.processes().values())


def test_a_command_outlives_a_killed_fab(lab, project):
    (host,) = lab.start()
    project.on(lab).launch()
    with in_background(NOISY) as running:
        running.kill()
    host.run("touch go")
    wait_until((host.home / "done").exists)


def test_a_reader_that_is_slow_holds_up_only_its_own_command(lab, project):
    (host,) = lab.start()
    cluster = project.on(lab)
    cluster.launch()
    with in_background("yes $(seq 200) | head -n 200000") as running:
        sweep = cluster.submit(project.waiting_sweep(1, "/srv/go"))
        wait_until_started(sweep, 1)
        (lab.shared / "go").touch()
        assert sweep.wait().ok
        assert host.runs("head -n 200000")
        assert psutil.Process(project.daemon_pid("supervisor")).memory_info().rss < 120 << 20
        assert sum(1 for _ in running.stdout) == 200_000 - 1
    assert running.returncode == 0


def test_a_reader_that_is_slow_holds_up_no_time_out(lab, project):
    loud, quiet = lab.start(2)
    project.on(lab).launch()
    command = (
        "if [ {{rank}} = 0 ]; then yes; fi; "
        "trap 'touch stopped' TERM; touch began; sleep 777 & wait"
    )
    words = [FAB, "run-command", "--stream", "--timeout", "5", "--command", command]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as running:
        wait_until((quiet.home / "stopped").exists)
        wait_until(lambda: "yes" not in loud.processes().values())
        running.communicate()
    assert running.returncode == 1
