"""Slurm's words, what they mean for a trial, and the queue's place in the scheduler."""

import msgspec
import pytest

from agent.slurm import commands as slurm
from agent.slurm.commands import Job
from agent.slurm.job_end import final_end_of, is_hopeless
from clustertool.config.cluster_file import read_cluster
from clustertool.config.sweep_file import read_sweep
from clustertool.errors import InputError
from clustertool.model import sweeps
from clustertool.model.sweeps import (
    Attempt,
    AttemptEnd,
    Code,
    Place,
    Pulse,
    StopReason,
    Trial,
    TrialState,
)
from clustertool.report.live_frame import frame
from clustertool.results.status import ClusterView, SweepStatus, SweepView
from clustertool.results.trial_result import TrialResult
from clustertool.scheduler import events as e
from clustertool.scheduler.retries import next_state
from tests.support.scheduler_rig import Rig, failure

# Recorded from Slurm 22.05.8. Names, partitions, the rows after job 17 and POLICY are written.
LISTING = """\
16|CANCELLED|N/A|node3|main|None|grid.a.1@lab-1f|
1|FAILED|N/A||main|BadConstraints|grid.b.1@lab-1f|
5|PENDING|N/A||main|PartitionNodeLimit|grid.c.2@lab-1f|
14|PENDING|N/A||main|Resources|grid.d.1@lab-1f|
17|RUNNING|N/A|node2|main|None|wrap|
18|RUNNING|N/A|node2|main|None|grid.a.1@lab-2e|
19|RUNNING|N/A|node2|main|None|grid.a.1@other-lab-1f|
20|RUNNING|N/A|node2|main|None|grid.a.1@lab-1f|not|
CLUSTER: hpc
21|PENDING|N/A||main,brief|PartitionTimeLimit|grid.e.1@lab-1f|
22|PENDING|N/A||main|QOSMinGRES|grid.f.1@lab-1f|
23|PENDING|N/A||main|Nodes with a100|h100 are down|grid.g.1@lab-1f|
"""
FAILED = "sbatch: error: Batch job submission failed: "
POLICY = (
    f"{FAILED}Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
)
CANCELLED = "slurmstepd-node3: error: *** JOB 16 ON node3 CANCELLED AT 2026-12-25T18:47:55 ***\n"
TOO_LARGE = (
    "slurmstepd-node3: error: StepId=15.batch exceeded memory limit (104120320 > 20971520), "
    f"being killed\nslurmstepd-node3: error: Exceeded job memory limit\n{CANCELLED}"
)
DONE = {"exit": 0, "stopped": False, "survivors": False}
KILLED = {"exit": 137, "stopped": False, "survivors": False}
INTERRUPTED = {"lost": "something else on the node stopped it", "survivors": False}


def due_to(cause):
    return CANCELLED.replace(" ***\n", f" DUE TO {cause} ***\n")


def test_only_jobs_that_carry_the_clusters_id_are_ours():
    jobs = slurm.parse_jobs(LISTING, "lab-1f")
    assert [(job.id, job.key, job.is_live, is_hopeless(job)) for job in jobs] == [
        ("16", "grid.a.1", False, False),
        ("1", "grid.b.1", False, False),
        ("5", "grid.c.2", True, True),
        ("14", "grid.d.1", True, False),
        ("21", "grid.e.1", True, False),
        ("22", "grid.f.1", True, True),
        ("23", "grid.g.1", True, False),
    ]


@pytest.mark.parametrize(
    ("env", "kept"),
    [
        ({"SQUEUE_PARTITION": "a", "SBATCH_WAIT": "1", "SBATCH_QOS": "b"}, {"SBATCH_QOS": "b"}),
        ({"SBATCH_CLUSTERS": "gpu", "SLURM_CLUSTERS": "cpu"}, {"SLURM_CLUSTERS": "gpu"}),
        ({"SLURM_CLUSTERS": "gpu"}, {"SLURM_CLUSTERS": "gpu"}),
        ({"SLURM_CLUSTERS": "gpu,cpu"}, {}),
        ({"SLURM_CLUSTERS": "all"}, {}),
    ],
)
def test_every_command_sees_the_same_jobs_whatever_the_user_exports(env, kept):
    assert slurm.without_misleading(env) == kept


@pytest.mark.parametrize(
    ("status", "output", "complaint", "has_others", "kind"),
    [
        (0, "12\n", "", False, "accepted"),
        (0, "Billing to my-lab\n12;hpc\n", "sbatch: a site's remark", False, "accepted"),
        (0, "Submitted batch job 12 on cluster hpc\n", "", False, "accepted"),
        (0, "Hours left:\n5000\n", f"{FAILED}Invalid qos specification", False, "refused"),
        (1, f"{FAILED}Socket timed out on send/recv operation", "", False, "unanswered"),
        (1, "", "sbatch: error: Name an account and try again", False, "refused"),
        (1, "", f"{FAILED}System submissions disabled", False, "passing"),
        (1, "", f"{FAILED}Required node not available (down, drained or reserved)", 0, "passing"),
        (0, "", "", False, "unanswered"),
        (-9, "", "", False, "unanswered"),
        (1, "", f"{FAILED}Socket timed out on send/recv operation", False, "unanswered"),
        (1, "", f"{FAILED}Unable to contact slurm controller (connect failure)", False, "passing"),
        (1, "", f"{FAILED}Required partition not available (inactive or drain)", False, "passing"),
        (1, "", f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}", False, "passing"),
        (1, "", f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}", True, "refused"),
        (1, "", POLICY, True, "passing"),
        (1, "", POLICY, False, "refused"),
        (1, "", f"{FAILED}Requested node configuration is not available", True, "refused"),
        (255, "", "sbatch: unrecognized option '--bogus'", False, "refused"),
    ],
)
def test_what_sbatch_means(status, output, complaint, has_others, kind):
    answer = slurm.parse_answer(status, output, complaint, has_others)
    assert (answer.kind, answer.job) == (kind, "12" * (kind == "accepted"))
    assert complaint.rpartition("\n")[2] in answer.words


@pytest.mark.parametrize(
    ("state", "output", "end", "asked", "becomes", "words", "is_fenced"),
    [
        ("COMPLETED", "", DONE, "", "succeeded", "", False),
        ("", "", DONE, "", "succeeded", "", False),
        ("COMPLETED", "", KILLED, "", "failed", "exit 137", False),
        ("PREEMPTED", "", DONE, "", "queued", "preempted", False),
        ("", due_to("PREEMPTION"), DONE, "", "queued", "preempted", False),
        ("CANCELLED", due_to("JOB REQUEUE"), INTERRUPTED, "", "queued", "preempted", False),
        ("TIMEOUT", "", None, "", "queued", "job 7 reached its time limit", True),
        ("", due_to("TIME LIMIT"), INTERRUPTED, "", "queued", "reached its time limit", False),
        ("OUT_OF_MEMORY", "", KILLED, "", "failed", "job 7 ran out of memory", False),
        ("OUT_OF_MEMORY", "", DONE, "", "succeeded", "", False),
        ("FAILED", TOO_LARGE, None, "", "failed", "ran out of memory", True),
        ("", "Detected 1 oom_kill event in StepId=7.batch", KILLED, "", "failed", "memory", False),
        ("NODE_FAIL", "", None, "", "queued", "a node of job 7 failed", True),
        ("", CANCELLED, DONE, "", "cancelled", "someone's scancel", False),
        ("CANCELLED", CANCELLED, None, "stalled", "stalled", "it stalled", True),
        ("", "", None, "", "queued", "job 7 left Slurm's queue", True),
    ],
)
def test_what_a_jobs_end_means(state, output, end, asked, becomes, words, is_fenced):
    request = asked and {"reason": asked, "detail": "", "job_cause": ""}
    verdict = msgspec.convert(final_end_of(Job("7", state), output, end, request), AttemptEnd)
    trial = Trial("s", "t", 0)
    after, reason = next_state(trial, attempt(), verdict, read_sweep({"command": "x"}).plan)
    assert (str(after), bool(trial.fence)) == (becomes, is_fenced)
    assert words in reason


def attempt():
    place, code = Place("login", (0,), None), Code("s", "v")
    return Attempt(sweep="s", trial="t", number=1, places=(place,), folder="", code=code, started=0)


def test_preemption_counts_as_a_slice_but_needs_no_new_checkpoint():
    def ends(cause, **keys):
        trial, plan = Trial("s", "t", 0), read_sweep({"command": "x", **keys}).plan
        end = AttemptEnd(stopped=True, cause=cause)
        return [str(next_state(trial, attempt(), end, plan)[0]) for _ in range(3)]

    assert ends(StopReason.SLICED)[:2] == ["queued", "failed"]
    assert ends(StopReason.PREEMPTED) == ["queued"] * 3
    assert ends(StopReason.PREEMPTED, max_slices=3) == ["queued", "queued", "failed"]


def on_slurm(jobs):
    rig = Rig(login=jobs)
    rig.send(e.NodesConfigured(["login"], node_lost_s=100, takes_jobs=True))
    rig.connect("login")
    return rig


def test_a_job_takes_one_slot_whatever_it_asks_slurm_for():
    rig = on_slurm(2)
    rig.submit(3, gpus=4, nodes=8)
    assert [attempt.nodes for attempt in rig.alive.values()] == [["login"]] * 2


def test_time_in_the_queue_is_no_running_time_and_proves_nothing():
    rig = on_slurm(3)
    rig.submit(9)
    first = next(iter(rig.alive.values()))
    rig.wait(3600)
    rig.send(e.JobObserved(first.key, sweeps.SlurmJob("7", "gpu[3-4]")))
    rig.send(e.AttemptPulsed(first.key, Pulse(began=rig.now)))
    rig.wait(5)
    assert not rig.scheduler.sweeps["s"].proven
    rig.end(AttemptEnd(lost="a node of job 7 failed"), first.key)
    assert (first.seconds, first.hosts) == (5, ["gpu3", "gpu4"])
    while rig.alive:
        rig.end(failure())
    assert rig.scheduler.sweeps["s"].record.paused


def test_the_live_view_shows_why_a_job_waits():
    job = sweeps.SlurmJob("41", note="Priority")
    result = msgspec.structs.replace(TrialResult.blank(), trial="7f3a", job=job, is_waiting=True)
    status = SweepStatus("grid", {TrialState.RUNNING: 1}, [result])
    lines = [line.plain for line in frame(ClusterView("hpc", "slurm", [SweepView(status)]), 80, 20)]
    assert "grid: 1 waiting in Slurm" in lines
    assert lines[-1].split() == ["waiting", "job", "41", "7f3a", "Priority"]


def read(tmp_path, text):
    (tmp_path / "cluster.yaml").write_text(f"name: a\nprovider: slurm\n{text}")
    return read_cluster(tmp_path / "cluster.yaml")


def test_what_a_job_asks_for(tmp_path):
    keys = "partition: [a, b], gpus: 'a100:2', cpus: 8, memory: 32 GB, time: '1-02:03:04'"
    options = read(tmp_path, f"hosts: x\nslurm: {{{keys}, options: --comment=a b}}").slurm
    assert options.arguments(nodes=2, stop_grace_s=30) == [
        *("--partition=a,b", "--gres=gpu:a100:2", "--cpus-per-task=8", "--mem=32G", "--time=1564"),
        *("--nodes=2", "--ntasks-per-node=1", "--signal=B:USR1@70", "--comment=a b"),
    ]
    assert "--gres=gpu:a100:4" in options.arguments(gpus=4)
    assert "--gres" not in " ".join(options.arguments(gpus=0))
    assert read(tmp_path, "hosts: x\nslurm: {time: 1h30m}").slurm.minutes == 90
    short = read(tmp_path, "hosts: x\nslurm: {time: 90s}").slurm
    assert {"--time=2", "--signal=B:USR1@60"} <= set(short.arguments(stop_grace_s=600))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("hosts: [a, b]", "one login node"),
        ("hosts: a\nslots: 2", "no meaning on `slurm`"),
        ("hosts: a\nworkers: {setup: x}", "no meaning on `slurm`"),
        ("hosts: a\nslurm: {time: 90}", "with its unit"),
        ("hosts: a\nslurm: {time: '4:00'}", "with its unit"),
        ("hosts: a\nslurm: {memory: 16}", "with its unit"),
        ("hosts: a\nslurm: {gpus: many}", "a100:2"),
        ("hosts: a\nslurm: {max_jobs: 0}", "from 1"),
        ("hosts: a\nslurm: {poll: 1h}", "from 1s to 10m"),
        ("hosts: a\nslurm: {options: [-C, a100]}", "one long option"),
        ("hosts: a\nslurm: {options: [--qos high]}", "one long option"),
        ("hosts: a\nslurm: {options: [--arr=1-9]}", "cannot have --array"),
        ("hosts: a\nslurm: {options: [--help]}", "submits nothing"),
        ("hosts: a\nslurm: {options: [--time=5]}", "Use `slurm.time`"),
    ],
)
def test_a_bad_slurm_file_is_refused(tmp_path, text, advice):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, text)
    assert advice in str(refusal.value)
