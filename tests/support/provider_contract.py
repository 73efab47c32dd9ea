"""What every provider must do, and what each of its capabilities must mean.

One cluster goes through all of it, so a provider's test costs one launch. That test makes a
cluster with `KEYS`, a `shared` folder and at most one worker, and enters `contract`.
"""

import contextlib
import json
from pathlib import Path

import pytest

from clustertool import InputError
from tests.support.helpers import Terminal, log_of, said, states, wait_until_started

KEYS = {"data": {"inputs": "../inputs"}}
SCORE = """
import json, os, sys
print(f"score={sys.argv[1]}")
place = {"data": os.path.realpath("inputs"), "job": os.environ.get("SLURM_JOB_ID")}
open(sys.argv[2] + "/model.txt", "w").write(sys.argv[1] + open("inputs/word").read())
json.dump(place, open(sys.argv[2] + "/place.json", "w"))
"""
SCORES = {
    "command": "python3 score.py {{x}} {{checkpoint_dir}}",
    "parameters": {"x": [2, 1, 3]},
    "metric": {"name": "score", "goal": "minimize"},
}
NEED_THE_NODES = ("kill-all-python", "kill-python --hosts all", "list-idle-instances", "get-hosts")


@contextlib.contextmanager
def contract(project, cluster, names):
    """The block may try what is the provider's own, on the launched cluster."""
    project.write("../inputs/word", "st")
    project.write("score.py", SCORE)
    project.write("grid-search.yaml", {"name": "scores", **SCORES})
    a_plan_and_a_check_start_nothing(project, cluster, names)
    a_launch_gives_the_planned_nodes_and_is_safe_to_repeat(project, cluster, names)
    a_sweep_has_the_right_winner_and_runs_where_the_capabilities_say(project, cluster)
    commands_and_files_reach_every_node(project, cluster, names)
    a_batch_system_refuses_what_needs_its_nodes(project, cluster, names)
    a_sweep_is_followed_cancelled_and_resumed(project, cluster)
    only_rented_nodes_cost_anything(project, cluster, names)
    only_tags_show_it_to_another_machine(project, cluster, names)
    yield
    workers_are_added_where_it_scales(cluster, names)
    a_shutdown_stops_the_work_and_the_bill_and_keeps_the_files(project, cluster)


def a_plan_and_a_check_start_nothing(project, cluster, names):
    can, plan = cluster.capabilities, cluster.plan_launch()
    assert (plan.nodes, plan.added, plan.removed, plan.obstacle) == (names, names, [], "")
    assert (plan.usd_per_hour > 0) == can.rents_nodes
    assert not [check for check in cluster.doctor() if check.result == "failed"]
    with pytest.raises(InputError, match="nobody"):
        cluster.preview(SCORES, hosts="nobody")
    if can.rents_nodes:
        assert "fab launch" in said(project.fab("run-grid-search", expect=1))
    assert not cluster.is_launched
    assert cluster.has_nodes == can.uses_own_logins


def a_launch_gives_the_planned_nodes_and_is_safe_to_repeat(project, cluster, names):
    project.fab("clean-launch-and-run")
    assert cluster.plan_launch().added == []
    assert [(node.node, node.ready) for node in cluster.launch()] == [(n, True) for n in names]
    assert cluster.missing_nodes() == {}
    assert list(cluster._provider.planned_slots()) == names
    listed = project.json("list-running-instances")
    assert [(row["name"], row["state"]) for row in listed] == [(name, "idle") for name in names]
    has_our_key = str(project.state) in " ".join(cluster.ssh_command())
    assert has_our_key != cluster.capabilities.uses_own_logins


def a_sweep_has_the_right_winner_and_runs_where_the_capabilities_say(project, cluster):
    can = cluster.capabilities
    assert [row["params"]["x"] for row in project.json("results")] == [1, 2, 3]
    project.fab("fetch", "--best")
    (folder,) = (path.parent for path in project.results.glob("scores/*/checkpoints/place.json"))
    assert (folder / "model.txt").read_text() == "1st"
    place = json.loads((folder / "place.json").read_text())
    assert bool(place["job"]) == can.queues_jobs
    (shared,) = cluster.run(f"realpath {cluster._context.config.shared}", "master")
    assert Path(place["data"]).is_relative_to(shared.stdout.strip()) != can.caches_data
    project.write("loss-curve.yaml", {"name": "curves", **SCORES, "parameters": {}})
    drawn = project.fab("run-loss-curve", "--best-of", "scores").stdout.split()[-1]
    assert Path(drawn).read_bytes().startswith(b"\x89PNG")
    assert cluster.sweep("scores").report().exists()


def commands_and_files_reach_every_node(project, cluster, names):
    ran = project.json("run-command", "--command", "echo {{node}} {{rank}}")
    assert [row["stdout"] for row in ran] == [f"{name} {n}\n" for n, name in enumerate(names)]
    misspelt = names[-1][:-1] + "7"
    refusal = project.fab("run-command", "--command", "true", "--hosts", misspelt, expect=2)
    assert names[-1] in said(refusal)
    note = project.write("note.txt", "hello")
    sees_our_files = {result.ok for result in cluster.run(f"test -e '{note}'")}
    assert sees_our_files == {cluster.capabilities.on_this_machine}
    project.fab("sync")
    assert {one.stdout for one in cluster.run("cat .clustertool/test-*/code/note.txt")} == {"hello"}
    project.fab("put", "--local", "note.txt")
    project.fab("get", "--remote", "note.txt")
    assert {(project.results / name / "note.txt").read_text() for name in names} == {"hello"}


def a_batch_system_refuses_what_needs_its_nodes(project, cluster, names):
    if cluster.capabilities.queues_jobs:
        for words in (*NEED_THE_NODES, "setup-nfs"):
            refusal = project.fab(*words.split(), expect=2)
            assert f"has no meaning on `{cluster.provider}`" in said(refusal)
        return
    assert [row["name"] for row in project.json("list-idle-instances")] == names
    assert [one.error for one in cluster.kill_python("all", dry_run=True)] == [None] * len(names)
    project.fab("get-hosts")
    assert (project.results / "hosts_alias").read_text().split() == names


def a_sweep_is_followed_cancelled_and_resumed(project, cluster):
    sweep = cluster.submit(project.waiting_sweep(3, "/never", name="waits"))
    logs = Terminal("logs", "--follow")
    logs.expect(r"(?s)started.*started")
    assert "Cancelled 3 trials" in said(project.fab("cancel"))
    assert logs.exit_status() == 0
    assert states(sweep) == ["cancelled"] * 3
    waiter = (project.folder / "waiter.py").read_text()
    project.write("waiter.py", "print('score=2')")
    project.fab("resume", "--new-code")
    assert [row["metrics"] for row in project.json("results")] == [{"score": 2}] * 3
    project.write("waiter.py", waiter)


def only_rented_nodes_cost_anything(project, cluster, names):
    is_rented, cost = cluster.capabilities.rents_nodes, cluster.cost()
    assert (cost.usd_per_hour > 0) == is_rented
    assert [one.node for one in cost.instances] == names * is_rented
    assert ("nothing is rented" in said(project.fab("cost"))) != is_rented
    assert bool((project.json("status")["cost"] or {}).get("usd_per_hour")) == is_rented


def only_tags_show_it_to_another_machine(project, cluster, names):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):  # so that only the file names a region
            patch.delenv(name, raising=False)
        (listed,) = cluster.list_clusters().clusters
        patch.setenv("CLUSTERTOOL_HOME", str(project.state.with_name("elsewhere")))
        seen = [row["id"] for row in project.json("list-clusters")]
    assert (listed.provider, listed.state, listed.nodes) == (
        cluster.provider,
        "running",
        len(names),
    )
    assert seen == [listed.id] * cluster.capabilities.tags_resources
    attached = cluster.attach()
    assert (attached.id, attached.state, attached.nodes) == (listed.id, "running", len(names))


def workers_are_added_where_it_scales(cluster, names):
    if not cluster.capabilities.scales:
        with pytest.raises(InputError, match="--workers has no meaning"):
            cluster.launch(2)
        return
    assert cluster.plan_launch(2).added == ["worker-2"]
    assert all(node.ready for node in cluster.launch(2, wait_for_checks=False))
    assert cluster.node_names() == [*names, "worker-2"]


def a_shutdown_stops_the_work_and_the_bill_and_keeps_the_files(project, cluster):
    sweep = cluster.submit(project.waiting_sweep(1, "/never", name="last"))
    wait_until_started(sweep, 1)
    assert cluster.plan_shutdown() == 1
    report = cluster.shutdown()
    assert (report.ok, report.was_running, report.cancelled, report.warnings) == (True, True, 1, [])
    assert project.results / "last" in [folder.absolute() for folder in report.saved]
    assert (states(sweep), log_of(sweep)) == (["cancelled"], "started\n")
    assert (cluster.is_launched, cluster.stale(), cluster.cost().usd_per_hour) == (False, None, 0)
    assert cluster.has_nodes == cluster.capabilities.uses_own_logins
    with cluster.collecting() as unsaved:
        (best,) = cluster.sweep("scores").fetch(best=True, output="collected")
    assert (unsaved, (best.folder / "checkpoints/model.txt").read_text()) == ([], "1st")
    again = cluster.shutdown(delete_storage=True)
    assert (again.ok, again.was_running, again.storage) == (True, False, None)
    assert cluster.sweep("scores").results().best.params == {"x": 1}
