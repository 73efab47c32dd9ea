"""Idle detection and GPU slots, with real processes on real hosts.

The lab has no GPU: `nvidia-smi` there is a script that prints a file of tests/data/nvidia-smi.
The h200 files were recorded with driver 580.178.04, and their UUID zeroed. The others are written
in the same format.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.helpers import log_of, states, wait_until, wait_until_started
from tests.support.host_gpus import ANSWERS, give_gpus, use_gpus

SLEEP = "import time; time.sleep(999)"
SPIN = "while True: pass"


def start(host, path, source=SLEEP, user="ubuntu", arguments=""):
    host.run(f"mkdir -p $(dirname {path}); echo '{source}' > {path}", user)
    return host.spawn(f"python3 {path} {arguments}", user)


def test_a_node_of_daemons_editors_notebooks_and_zombies_is_idle(lab, project):
    (host,) = lab.start()
    start(host, "/usr/local/bin/networkd-dispatcher", user="root")
    start(host, "~/.vscode-server/extensions/ms-python/server.py", SPIN)
    start(host, "~/env/bin/jupyter-lab")
    host.run(f"echo '{SLEEP}' > ipykernel_launcher.py")
    host.spawn("python3 -m ipykernel_launcher -f kernel.json")
    host.spawn("bash -c 'python3 -c pass & exec sleep 999'")
    wait_until(lambda: "Z" in host.run("ps -eo stat="))
    project.on(lab, file="other.yaml", name="other").launch()
    cluster = project.on(lab)
    cluster.launch()
    (node,) = cluster.nodes()
    assert (node.state, node.occupants) == ("idle", ())


def test_an_agent_that_is_starting_is_neither_work_nor_killed(lab, project):
    (host,) = lab.start()
    cluster = project.on(lab)
    # Holds each of the starter's Pythons, with its arguments, until the gate opens.
    host.install(
        "slow-python",
        "#!/bin/sh\n"
        '[ "$2" = -c ] || exec python3 "$@"\n'
        "hold=\"while not __import__('os').path.exists('/srv/go'): __import__('time').sleep(.1)\"\n"
        'code="${3%%import*}$hold\nimport${3#*import}"; shift 3\n'
        'exec python3 -IS -c "$code" "$@"\n',
    )
    other = project.on(lab, file="other.yaml", name="other", python="slow-python")
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(other.nodes)
        try:
            wait_until(lambda: host.runs("-IS -c"))
            assert cluster.nodes()[0].occupants == ()
            assert cluster.kill_python("all")[0].value == []
        finally:
            (lab.shared / "go").touch()
        assert starting.result()[0].state == "idle"


def test_status_shows_who_and_what_makes_each_node_busy(lab, project):
    sleeper, spinner, notebook, container, idle, down = lab.start(6)
    start(sleeper, "train.py", user="other", arguments="--logger tensorboard")
    spinner.spawn("sha256sum /dev/zero", "other")
    start(notebook, "ipykernel_launcher", SPIN)
    start(container, "/tmp/main.py", user="root")
    down.disconnect()
    project.on(lab, timeouts={"connect": 2})
    nodes = project.json("list-running-instances")
    assert [node["state"] for node in nodes] == ["busy"] * 4 + ["idle", "unreachable"]
    assert [[(o["user"], o["kind"]) for o in node["occupants"]] for node in nodes[:4]] == [
        [("other", "python")],
        [("other", "cpu")],
        [("ubuntu", "cpu")],
        [("root", "python")],
    ]
    assert [node["name"] for node in project.json("list-idle-instances")] == [idle.name]
    lines = [" ".join(line.split()) for line in project.fab("status").stdout.splitlines()]
    (pid,) = sleeper.runs("train.py")
    assert f"node1 other {pid} Python python3 train.py --logger tensorboard" in lines


def test_the_patterns_are_configurable_and_select_hosts(lab, project):
    first, second = lab.start(2)
    start(first, "dashboard.py")
    second.spawn("sleep 4242")
    assert project.on(lab).node_names("busy") == ["node1"]
    cluster = project.on(lab, idle={"ignore": [r"dashboard\.py"], "busy": "^sleep 4242"})
    assert (cluster.node_names("idle"), cluster.node_names("busy")) == (["node1"], ["node2"])


def test_a_cpu_slot_waits_for_someone_elses_training_and_names_it(lab, project):
    (host,) = lab.start()
    pid = start(host, "train.py", user="other")
    sweep = project.on(lab).submit({"command": "true"})
    blocker = f"node1: in use by other: python3 train.py (pid {pid})"
    wait_until(lambda: sweep.status().waiting_for == [blocker])
    assert states(sweep) == ["queued"]
    host.run(f"kill {pid}", "other")
    assert sweep.wait().ok


def test_a_sweep_leaves_a_used_gpu_alone_and_takes_it_once_it_is_free(lab, project):
    (host,) = lab.start()
    give_gpus(host)
    theirs = start(host, "ipykernel_launcher", user="other")
    start(host, "cpu_only.py", user="other")
    use_gpus(host, {1: theirs, 3: 4_000_000})  # the second is in a container
    cluster = project.on(lab)
    command = "echo gpu=$CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER; python3 waiter.py /srv/go {{n}}"
    sweep = cluster.submit({"command": command, "parameters": {"n": list(range(6))}})

    def gpus_taken(count):
        wait_until_started(sweep, count)
        return sorted(
            line.split()[0] for line in log_of(sweep).splitlines() if "PCI_BUS_ID" in line
        )

    assert gpus_taken(2) == ["gpu=0", "gpu=2"]
    assert "GPU 1 is in use by other: python3 ipykernel_launcher" in sweep.status().waiting_for[0]
    assert cluster.nodes()[0].slots == 4
    use_gpus(host, {3: 4_000_000})
    assert gpus_taken(3) == ["gpu=0", "gpu=1", "gpu=2"]
    (lab.shared / "go").touch()
    assert 3 not in {result.metrics["gpu"] for result in sweep.wait()}


def test_slots_share_the_listed_gpus_and_a_master_without_gpus_stands_back(lab, project):
    _, worker = lab.start(2)
    give_gpus(worker)
    cluster = project.on(
        lab,
        ["node1", {"host": "node2", "gpus": [2, 3], "slots": 4}],
        activate="export CUDA_VISIBLE_DEVICES=0",
    )
    assert [node.slots for node in cluster.nodes()] == [0, 4]
    command = "echo gpu=$CUDA_VISIBLE_DEVICES; python3 waiter.py /srv/go {{n}}"
    sweep = cluster.submit({"command": command, "parameters": {"n": list(range(6))}})
    wait_until(lambda: sum(bool(result.metrics) for result in sweep.results()) == 4)
    running = [(result.node, result.metrics["gpu"]) for result in sweep.status().running]
    assert sorted(running) == [("node2", 2), ("node2", 2), ("node2", 3), ("node2", 3)]


def test_another_clusters_trial_holds_its_gpu_before_it_touches_it(lab, project):
    (host,) = lab.start()
    give_gpus(host)
    other = project.on(lab, [{"host": "node1", "gpus": 0}], file="other.yaml", name="other")
    wait_until_started(other.submit(project.waiting_sweep(1, "/srv/go")), 1)
    results = project.on(lab).submit({"command": "echo gpu=$CUDA_VISIBLE_DEVICES"}).wait()
    assert results[0].metrics == {"gpu": 1}


@pytest.mark.parametrize(
    ("answer", "runs"), [("no-driver.txt", True), ("version-mismatch.txt", False)]
)
def test_a_broken_nvidia_smi_blocks_the_node_but_an_absent_gpu_does_not(lab, project, answer, runs):
    (host,) = lab.start()
    (host.bin / "answer").write_text((ANSWERS / answer).read_text())
    host.install("nvidia-smi", "#!/bin/sh\ncat /usr/local/bin/answer; exit 9\n")
    sweep = project.on(lab).submit({"command": "true"})
    if runs:
        assert sweep.wait().ok
    else:
        wait_until(lambda: "version mismatch" in "".join(sweep.status().waiting_for))
        assert states(sweep) == ["queued"]
