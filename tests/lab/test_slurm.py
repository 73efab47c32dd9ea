"""`provider: slurm`, against Debian's Slurm on lab hosts."""

import itertools
import os
import re
import signal

import pytest

from clustertool.supervisor.offline import cancel_the_rest
from tests.support.helpers import ROOT, log_of, said, states, wait_until, wait_until_started
from tests.support.lab.slurm import SUSPENDING, Slurm
from tests.support.lab.trainee import digest_after
from tests.support.ray_runs import ACTIVATE, ASKED, DRIVER, on_ray, stray_packets, traces

GATE = "/srv/gate"

# Counts until the gate opens. It saves on TERM, and then exits with 0 as if it had finished.
COUNTER = """
import os, signal, sys, time, zipfile
count = int(zipfile.ZipFile(sys.argv[2]).read("count")) if sys.argv[2:] else 0
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
print(f"started from {count}", flush=True)
while not (stopping or os.path.exists(sys.argv[1])):
    count += 1
    print(f"step={count}", flush=True)
    time.sleep(0.1)
with zipfile.ZipFile("checkpoint.pt", "w") as file:
    file.writestr("count", str(count))
print(f"ended at {count}", flush=True)
"""


@pytest.fixture
def slurm(lab):
    return Slurm(lab)


def open_gate(slurm):
    (slurm.lab.shared / "gate").touch()


def counting(project, **keys):
    project.write("counter.py", COUNTER)
    return {"command": f"python3 counter.py {GATE}", "resume_args": "{{checkpoint}}", **keys}


def outcomes(result):
    return [re.sub(r"job \d+", "job N", attempt.outcome) for attempt in result.history]


def running_job(sweep, attempt):
    """Waits until the only trial's program has started that often."""
    wait_until_started(sweep, attempt)
    return wait_until(
        lambda: next((r.job for r in sweep.status().running if r.node and r.job.hosts), None)
    )


def test_a_sweep_runs_as_jobs_and_outlives_its_supervisor_and_the_controller(
    project, slurm, monkeypatch
):
    monkeypatch.setenv("TOKEN", "hunter2-token")
    comment = "--comment=it's $(touch /srv/run) `x`"
    options = {"gpus": 2, "max_jobs": 3, "options": [comment]}
    cluster = slurm.cluster(project, options, secrets=["TOKEN"], shared={"path": "/srv"})
    assert "Job" in said(project.fab("doctor"))
    report = 'echo "$(hostname) has ${#TOKEN} $CUDA_VISIBLE_DEVICES.$SLURM_NTASKS$SLURM_PROCID"'
    sweep = project.waiting_sweep(4, GATE, name="grid", stall_after="1h")
    sweep = cluster.submit(sweep | {"command": f"{report}; {sweep['command']}"})
    wait_until_started(sweep, 2)
    wait_until(lambda: any(r.job.note == "Resources" for r in sweep.status().running))
    wait_until(lambda: sum(bool(r.node and r.job.hosts) for r in sweep.status().running) == 2)
    jobs = slurm.jobs()
    (pending,) = slurm.jobs("PENDING")
    shown = said(project.fab("status"))
    assert all(words in shown for words in ("2 running, 1 waiting in Slurm", "1 queued"))
    assert f"job {pending} waits: Resources" in shown
    assert re.search(r"job \d+ runs trial \w+ on node2", shown)
    listed = project.json("status")["sweeps"][0]["jobs"]
    assert {job["id"]: job["waiting"] for job in listed} == {job: job == pending for job in jobs}

    public = slurm.run(f"scontrol -dd show job; scontrol write batch_script {pending} -")
    assert comment.partition("=")[2] in public
    assert "hunter2" not in public + slurm.run("grep -rs hunter2 /home /srv; true", "other")
    assert slurm.run("grep -rs hunter2 /run/slurm /srv; true", "root") == ""
    assert slurm.run("grep -rl hunter2 ~ | xargs stat -c %a") == "600"  # of the job that waits
    assert not slurm.login.runs("waiter.py")
    assert not (slurm.lab.shared / "run").exists()

    os.kill(project.daemon_pid("supervisor"), signal.SIGKILL)
    slurm.stop_controller()
    wait_until(lambda: all("Unable to contact" in r.job.note for r in sweep.status().running))
    slurm.start_controller()
    open_gate(slurm)
    results = sweep.wait()
    assert [(str(result.state), result.attempts) for result in results] == [("succeeded", 1)] * 4
    assert {row["node"] for row in project.json("results")} == {"node2", "node3"}
    ever = slurm.jobs("all")
    assert len(ever) == 4
    assert jobs.items() <= ever.items()
    assert len(re.findall(r"node[23] has 13 0,1\.\n", log_of(sweep))) == 4
    assert slurm.run("grep -rl hunter2 ~; true") == ""


def test_a_trial_goes_on_past_preemption_a_failed_node_a_requeue_and_the_time_limit(project, slurm):
    cluster = slurm.cluster(project, {"time": "10m", "cpus": 4})
    sweep = cluster.submit(counting(project, stop_grace="15s"))
    job = running_job(sweep, 1)
    slurm.run(f"sbatch -p urgent -w {job.hosts} -c 4 --wrap true")

    job = running_job(sweep, 2)
    slurm.administer(f"update job={job.id} requeue=1")
    slurm.administer(f"requeue {job.id}")

    job = running_job(sweep, 3)
    slurm.administer(f"update node={job.hosts} state=down reason=test")

    job = running_job(sweep, 4)
    slurm.run(f"scancel --batch --signal=TERM {job.id}")  # as sites that signal no children do
    sweep.wait()
    sweep.resume()

    job = running_job(sweep, 5)
    # Slurm looks at time limits every 30 s, and warns those that end within the next look.
    slurm.administer(f"update job={job.id} EndTime=now+45")

    job = running_job(sweep, 6)
    slurm.administer("update partition=main gracetime=3000")
    slurm.run(f"sbatch -p urgent -w {job.hosts} -c 4 --wrap true")
    running_job(sweep, 7)
    open_gate(slurm)
    (result,) = sweep.wait()
    assert outcomes(result) == [
        *["it was preempted: job N had to make way"] * 2,
        "a node of job N failed",
        "cancelled: job N was ended by someone's scancel",
        "its time slice ended: job N neared its time limit",
        "it was preempted: job N had to make way",
        "succeeded",
    ]
    began, ended = (re.findall(rf"{words} (\d+)", log_of(sweep)) for words in ("from", "ended at"))
    assert began[1:3] + began[4:] == ended[:2] + ended[-4:-1]
    assert int(began[3]) >= int(began[2])  # the failed node may not have finished its save
    wait_until(lambda: not slurm.jobs())


def test_a_job_outlasts_a_suspension_and_a_move_to_another_login_node(project, lab):
    slurm = Slurm(lab, SUSPENDING)
    slurm.cluster(project, {"options": ["--comment"]})
    assert "requires an argument" in said(project.fab("doctor", expect=1))
    assert slurm.jobs("all") == {}

    # The time is too long for the second partition. The banner ends with a number.
    slurm.login.install("sbatch", '#!/bin/sh\n/usr/bin/sbatch "$@"; echo Hours left:; echo 5000\n')
    slurm.administer("create partition=brief nodes=ALL maxtime=1")
    cluster = slurm.cluster(project, {"cpus": 4, "partition": ["main", "brief"], "time": "30m"})
    sweep = cluster.submit(counting(project))
    job = running_job(sweep, 1)
    wait = "until [ -e /srv/done ]; do sleep 0.1; done"
    slurm.run(f"sbatch -p urgent -w {job.hosts} --mem=8000 -c 4 --wrap '{wait}'")
    wait_until(lambda: job.id in slurm.jobs("SUSPENDED"))

    # The connection goes silent, and the same name then leads to another machine.
    (agent,) = slurm.run("cd .clustertool; grep -ho '[0-9]*,' */nodes/login/agent").split()
    sessions = " ".join(map(str, slurm.login.runs("sshd: ubuntu")))
    slurm.run(f"kill -STOP {sessions}; true", "root")  # some may have ended
    lab.configure(f"Host node1\n  HostName {slurm.computers[1].address}\n")
    os.kill(project.daemon_pid("supervisor"), signal.SIGKILL)
    wait_until(lambda: sweep.status() and int(agent[:-1]) not in slurm.login.processes())

    (lab.shared / "done").touch()
    wait_until(lambda: job.id in slurm.jobs("RUNNING"))
    open_gate(slurm)
    assert outcomes(sweep.wait()[0]) == ["succeeded"]
    assert sum("@" in name for name in slurm.jobs("all").values()) == 1


def test_slices_end_at_max_slices_and_other_ends_have_their_own_words(project, slurm):
    cluster = slurm.cluster(project, {"memory": "150M"})
    (project.folder / "trainee.py").write_bytes(
        (ROOT / "tests/support/lab/trainee.py").read_bytes()
    )
    trainee = {"resume_args": "--resume {{checkpoint}}", "time_slice": "2s", "max_slices": 50}
    sliced = cluster.submit(
        {"name": "a", "command": "python3 trainee.py 1 90 0.05 /srv", **trainee}
    )
    capped = cluster.submit(counting(project, name="b", time_slice="1s", max_slices=2))
    greedy = "python3 -c 'import time; kept = b\"x\" * (200 << 20); time.sleep(900)'"
    hungry = cluster.submit({"name": "c", "command": greedy})
    ended = cluster.submit(counting(project, name="d"))
    slurm.run(f"scancel {running_job(ended, 1).id}")

    (result,) = sliced.wait()
    assert (result.metrics["digest"], result.attempts >= 2) == (digest_after(1, 90), True)
    assert capped.wait()[0].reason == "it is unfinished after 2 slices (`max_slices`)"
    assert outcomes(hungry.wait()[0]) == [
        "job N ran out of memory. Raise `slurm.memory` (try 1 of 1)"
    ]
    assert outcomes(ended.wait()[0]) == ["cancelled: job N was ended by someone's scancel"]
    assert states(ended) == ["cancelled"]


def test_a_refusal_is_shown_and_a_passing_one_or_a_lost_answer_is_waited_out(project, slurm):
    slurm.cluster(project, {"partition": "nope"})
    project.write("grid-search.yaml", project.waiting_sweep(2, "/srv"))
    assert "invalid partition specified: nope" in said(project.fab("launch", expect=1))
    assert "Invalid partition name specified" in said(project.fab("run-grid-search", expect=1))
    slurm.cluster(project, {"time": "2h"})  # which sbatch takes, and then never starts
    assert "could never start: PartitionTimeLimit" in said(project.fab("resume", expect=1))
    assert slurm.jobs() == {}

    # The first job that is accepted loses its answer, and the second the process that asked.
    slurm.login.install(
        "sbatch",
        '#!/bin/sh\n/usr/bin/sbatch --hold "$@" >/dev/null || exit\n'
        "mkdir /srv/first 2>/dev/null || kill -9 $PPID\n"
        "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1\n",
    )
    slurm.administer("update partition=main state=drain")
    before, sweep = slurm.jobs("all"), slurm.cluster(project).sweep()
    sweep.resume()
    wait_until(lambda: sum("inactive or drain" in r.job.note for r in sweep.status().running) == 2)
    slurm.administer("update partition=main state=up")
    wait_until(lambda: [r.job.note for r in sweep.status().running] == ["JobHeldUser"] * 2)
    slurm.administer(f"release {','.join(slurm.jobs())}")
    assert sweep.wait().ok
    assert len(slurm.jobs("all").keys() - before.keys()) == 2


def test_cancel_and_shutdown_leave_the_users_other_jobs_and_processes_alone(project, slurm):
    cluster = slurm.cluster(project, {"cpus": 3})
    python = slurm.login.spawn("python3 -c 'import time; time.sleep(900)'")
    lookalike = "grid.0123456789ab.1@test-00000000"
    foreign = {slurm.run(f"sbatch --parsable -J {lookalike} --wrap 'sleep 900'"): lookalike}
    sweep = cluster.submit(project.waiting_sweep(3, GATE, name="grid"))
    wait_until_started(sweep, 2)
    project.fab("cancel", "--yes")
    assert states(sweep) == ["cancelled"] * 3
    wait_until(lambda: slurm.jobs() == foreign)

    sweep.resume()
    wait_until_started(sweep, 4)
    wait_until(lambda: len(slurm.jobs()) == 4)
    slurm.stop_controller()
    # As if the supervisor had broken: only `shutdown` itself is left to end the jobs.
    os.kill(project.daemon_pid("supervisor"), signal.SIGKILL)
    with cluster._context.store() as store:
        cancel_the_rest(store)
    assert "its jobs could not be checked" in said(project.fab("shutdown", expect=1))
    slurm.start_controller()
    project.fab("shutdown", "--delete-storage", "--yes")
    assert slurm.jobs() == foreign
    assert not any(host.runs("waiter.py") for host in slurm.computers)
    wait_until(lambda: not any(host.runs("clustertool") for host in slurm.lab.hosts))
    assert python in slurm.login.processes()
    assert slurm.run("ls ~/.clustertool").split() == [slurm.run("cd .clustertool; echo agent-*")]
    assert len(list(project.results.glob("grid/*/attempt-*.log"))) >= 4


def test_a_trial_on_two_nodes_is_one_job_that_stops_and_resumes_as_a_whole(project, slurm):
    cluster = slurm.cluster(project, {"gpus": 1})
    project.write("counter.py", COUNTER)
    command = (
        'echo "rank $RANK of $WORLD_SIZE on $(hostname) at $MASTER_ADDR, $CUDA_VISIBLE_DEVICES"; '
        f"if [ $RANK = 0 ]; then exec python3 counter.py {GATE} $CLUSTERTOOL_CHECKPOINT; fi; "
        f"until [ -e {GATE} ]; do ! rm /srv/fail 2>/dev/null || exit 7; sleep 0.1; done"
    )
    sweep = cluster.submit({"command": command, "nodes": 2, "gpus": 2, "retries": 1})
    assert running_job(sweep, 1).hosts == "node[2-3]"
    (slurm.lab.shared / "fail").touch()
    running_job(sweep, 2)
    slurm.run("sbatch -p urgent -w node3 -c 4 --wrap true")
    running_job(sweep, 3)
    open_gate(slurm)
    (result,) = sweep.wait()
    failure, *rest = outcomes(result)
    assert failure.startswith("rank 1 on node3: exit 7")
    assert rest == ["it was preempted: job N had to make way", "succeeded"]
    assert result.history[-1].nodes == ("node2", "node3")
    assert result.history[-1].checkpoint
    second = said(project.fab("logs", "--rank", "1"))
    assert f"rank 1 of 2 on node3 at {slurm.computers[0].address}, 0,1" in second

    too_many = cluster.submit({"name": "three", "command": "true", "nodes": 3})
    too_many.wait()
    assert "PartitionNodeLimit" in "".join(too_many.status().waiting_for)


def test_ray_forms_across_a_jobs_nodes_and_goes_with_it(project, slurm):
    project.write("src/driver.py", DRIVER)
    project.write("src/asked.py", ASKED)
    env = {"OMP_NUM_THREADS": 1, "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    cluster = slurm.cluster(project, {"memory": "7G"}, activate=ACTIVATE, env=env)
    sweep = cluster.submit(on_ray("ray"))
    assert sweep.wait().ok, log_of(sweep)
    assert all(f'["{host.name}", 0]' in log_of(sweep) for host in slurm.computers)
    for host in slurm.computers:
        assert not traces(host)
        assert stray_packets(host.run("cat /proc/net/snmp"))[0] == 0


def test_squeue_keeps_to_poll_while_trials_start_and_end_and_in_shutdown(project, slurm):
    slurm.login.install(
        "squeue", '#!/bin/sh\ndate +%s.%N >>/srv/squeue-calls; exec /usr/bin/squeue "$@"\n'
    )
    calls = slurm.lab.shared / "squeue-calls"
    cluster = slurm.cluster(project, {"poll": "10m", "max_jobs": 2, "cpus": 4})
    quick = cluster.submit({"name": "a", "command": "true {{n}}", "parameters": {"n": [1, 2, 3]}})
    wait_until(lambda: states(quick) == ["succeeded"] * 3)
    waiting = cluster.submit(project.waiting_sweep(1, GATE, name="held", nodes=3))
    wait_until(lambda: any(run.job and run.job.id for run in waiting.status().running))
    project.fab("cancel", "--yes")
    assert (states(waiting), slurm.run("/usr/bin/squeue -h -t PENDING")) == (["cancelled"], "")
    assert len(calls.read_text().split()) == 1

    cluster = slurm.cluster(project, {"poll": "6s", "cpus": 4})
    cluster.launch()
    wait_until_started(cluster.submit(project.waiting_sweep(3, GATE, name="b")), 2)
    so_far = calls.read_text()
    wait_until(lambda: calls.read_text() != so_far)  # so that the next one is far off
    project.fab("shutdown")
    times = [float(line) for line in calls.read_text().split()]
    # Less than `poll`, for the time that the script takes to start.
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) > 5
    assert slurm.jobs() == {}
