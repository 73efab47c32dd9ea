"""A hard NFS mount that hangs: first for every node, then for one. Real kernels, a real server."""

import collections
from pathlib import Path

import pytest

from tests.support import guests
from tests.support.helpers import PATIENCE_S, said, wait_until
from tests.support.lab import trainee

TIMEOUTS = {"silence": 6, "node_lost": 12}
STALL_AFTER_S = 15  # over before the supervisor calls a hang lasting
HUNG = "its shared storage (/mnt/shared) does not answer"

TRAIN = """
import os, sys, time, trainee
step, digest = trainee.load(sys.argv[2]) if sys.argv[2:] else (0, int(sys.argv[1]))
while True:
    step += 1
    digest = trainee.advance(digest, step)
    print(f"step={step} digest={digest}")
    trainee.save(f"step-{step}.pt" if int(sys.argv[1]) % 2 else "ckpt.pt", (step, digest), 0.05)
    if os.path.exists("/tmp/gate"):
        break
    time.sleep(1)
"""


@pytest.fixture
def nodes(tmp_path):
    guests.require_guests()
    nodes = guests.Nodes(tmp_path / "guests", 2)
    try:
        nodes.wait_for_sshd()
        yield nodes
    finally:
        nodes.close()


@pytest.fixture
def server(nodes, tmp_path):
    server = guests.NfsServer(tmp_path / "server")
    yield server
    server.stop()


def wait_for_more_steps(sweep):
    def steps():
        return {result.trial: result.metrics.get("step", 0) for result in sweep.results()}

    before = steps()
    wait_until(
        lambda: all(step >= before[trial] + 5 for trial, step in steps().items()), 3 * PATIENCE_S
    )


@pytest.mark.timeout(900)
def test_trials_outlast_a_hung_server_and_leave_a_node_that_alone_is_cut_off(
    nodes, server, project
):
    project.write("trainee.py", Path(trainee.__file__).read_text())
    project.write("train.py", TRAIN)
    shared = {"path": "/mnt/shared", "nfs": server.source}
    cluster = project.on(nodes, slots=2, shared=shared, timeouts=TIMEOUTS)
    sweep = cluster.submit(
        {
            "name": "long",
            "command": "python3 train.py {{seed}}",
            "resume_args": "{{checkpoint}}",
            "parameters": {"seed": [1, 2, 3]},
            "keep_checkpoints": 3,
            "stall_after": STALL_AFTER_S,
            "stall_startup": PATIENCE_S,
        }
    )
    wait_for_more_steps(sweep)

    server.hang()
    wait_until(lambda: sweep.status().waiting_for == [f"node[1-2]: {HUNG}"])
    late = cluster.submit({"name": "late", "command": "true"})
    wait_until(lambda: sweep.status().stuck)
    assert "its server does not answer" in said(project.fab("launch", expect=1))
    assert HUNG in said(project.fab("status"))
    assert [(result.state, result.attempts) for result in late.results()] == [("queued", 0)]

    server.go_on()
    wait_until(lambda: late.results().ok)
    wait_for_more_steps(sweep)
    before = {result.trial: result.attempts for result in sweep.results()}
    # After a long hang the server may fail a save that waited. That costs no retry.
    outcomes = {attempt.outcome for result in sweep.results() for attempt in result.history}
    assert outcomes <= {"running", "it failed just after its shared storage had hung"}

    load = collections.Counter(result.node for result in sweep.results())
    healthy, cut_off = sorted(nodes.hosts, key=lambda host: load[host.name])
    cut_off.lose_server()
    wait_until(lambda: sweep.status().waiting_for == [f"{cut_off.name}: {HUNG}"])
    healthy.run("touch /tmp/gate")
    results = sweep.wait(2 * PATIENCE_S)
    assert results.ok, [result.history for result in results]
    assert sorted(result.attempts - before[result.trial] for result in results) == [0, 1, 1]
    for result in (result for result in results if result.attempts > before[result.trial]):
        first, second = result.history[-2:]
        assert first.outcome == f"{cut_off.name}'s shared storage stopped answering"
        assert (second.node, bool(second.checkpoint)) == (healthy.name, True), second
        assert list(server.export.glob(f"test-*/sweeps/long/{result.trial}.1/result-*.json"))

    cut_off.find_server()
    wait_until(lambda: not cut_off.run("ls ~/.clustertool/*/nodes/*/attempts"), 2 * PATIENCE_S)
    assert "train.py" not in cut_off.run("cat /proc/[0-9]*/cmdline; true")
    for curve in sweep.curves():
        steps, digests = curve.series("digest", "step")
        assert steps == list(range(1, len(steps) + 1))
        seed = curve.result.params["seed"]
        assert digests == [trainee.digest_after(seed, int(step)) for step in steps]
        assert (curve.result.state, curve.result.metrics["digest"]) == ("succeeded", digests[-1])
    project.fab("shutdown")
