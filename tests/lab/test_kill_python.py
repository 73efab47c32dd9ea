"""kill-python on lab hosts, which have their own PID namespaces."""

import shlex
import shutil
import sys

from tests.support.helpers import (
    ROOT,
    Terminal,
    states,
    wait_until,
    wait_until_started,
)

SLEEPER = "python3 -c 'import time; time.sleep(999)'"
STUBBORN = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["env", "-i", "setsid", "sleep", "888"])
time.sleep(999)
"""
POLITE = """
import signal, subprocess, sys, time
def save(*_):
    subprocess.run("sleep 0.5; echo saved >> /srv/saves", shell=True)
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("started", flush=True)
time.sleep(999)
"""


def test_only_the_login_users_python_on_the_named_nodes_dies(lab, project):
    named, other = lab.start(2)
    doomed = named.spawn(SLEEPER)
    spared = [named.spawn(SLEEPER, "other"), named.spawn("sleep 999"), named.spawn("tail -F x.py")]
    named.run("echo 'import time; time.sleep(999)' > fab")
    spared.append(named.spawn("python3 /home/ubuntu/fab run-grid-search"))
    elsewhere = other.spawn(SLEEPER)
    project.on(lab).launch()
    agents = named.runs(" serve ")

    done = project.fab("kill-python", "--hosts", "node1")
    assert [line.split()[:4] for line in done.stdout.splitlines()[2:-1]] == [
        ["node1", str(doomed), "ubuntu", "terminated"]
    ]
    assert doomed not in named.processes()
    assert agents
    assert {*spared, *agents} <= named.processes().keys()
    assert elsewhere in other.processes()


def test_a_root_login_spares_other_users_and_the_systems_daemons(lab, project):
    (host,) = lab.start()
    host.install("fail2ban-server", "import time; time.sleep(999)")
    spared = [host.spawn(SLEEPER), host.spawn("python3 /usr/local/bin/fail2ban-server", "root")]
    doomed = host.spawn(SLEEPER, "root")
    (result,) = project.on(lab, ["root@node1"]).kill_python("all")
    assert [process.pid for process in result.value] == [doomed]
    assert set(spared) <= host.processes().keys()


def test_term_then_grace_then_kill_reaches_every_descendant(lab, project):
    (host,) = lab.start()
    (lab.shared / "stubborn.py").write_text(STUBBORN)
    (lab.shared / "polite.py").write_text(POLITE)
    stubborn = host.spawn("python3 /srv/stubborn.py")
    polite = host.spawn("sh -c 'exec python3 /srv/polite.py > /srv/out'")
    wait_until(lambda: "sleep 888" in host.processes().values() and host.run("cat /srv/out"))
    host.run(f"kill -STOP {polite}")
    project.on(lab)
    (row,) = project.json("kill-all-python", "--grace", "3s")
    fates = {process["pid"]: process["fate"] for process in row["processes"]}
    assert (fates[stubborn], fates[polite]) == ("killed", "terminated")
    assert (lab.shared / "saves").read_text() == "saved\n"
    assert not host.runs("python")
    assert not host.runs("sleep 888")


def test_another_clusters_trials_live_on(lab, project):
    (host,) = lab.start()
    other = project.on(lab, file="other.yaml", name="other")
    sweep = other.submit({"command": f"(env -i setsid {SLEEPER} &); python3 waiter.py /srv/go"})
    wait_until_started(sweep, 1)
    before = set(host.runs("python3 -c import time") + host.runs("python3 waiter.py"))
    assert project.on(lab).kill_python("all")[0].value == []
    assert before <= host.processes().keys()
    (lab.shared / "go").touch()
    assert sweep.wait().ok


def test_trials_become_killed_and_their_nodes_rest_until_resume(lab, project):
    _, host = lab.start(2)
    cluster = project.on(lab)
    sweep = cluster.submit(project.waiting_sweep(5, "/srv/go", retries=3))
    wait_until_started(sweep, 2)
    project.fab("kill-python", "--hosts", "node2")
    assert states(sweep) == ["killed", "queued", "queued", "queued", "running"]
    (lab.shared / "go").touch()
    results = sweep.wait()
    assert sorted((r.node, str(r.state)) for r in results) == [
        *[("node1", "succeeded")] * 4,
        ("node2", "killed"),
    ]
    assert cluster.submit({"name": "later", "command": "true"}, hosts="node2").wait().ok
    assert not host.runs("waiter.py")
    project.fab("resume", "--name", "sweep")
    assert sorted(result.attempts for result in sweep.results()) == [1, 1, 1, 1, 2]


def test_a_trial_that_exits_with_zero_on_our_signal_is_killed_and_is_signalled_once(lab, project):
    (host,) = lab.start()
    project.write("polite.py", POLITE)
    cluster = project.on(lab, idle={"ignore": "time.sleep"})
    bystander = host.spawn(SLEEPER)
    sweep = cluster.submit({"command": "exec python3 polite.py"})
    wait_until_started(sweep, 1)
    cluster.kill_python("all", trials_only=True)
    assert states(sweep) == ["killed"]
    assert (lab.shared / "saves").read_text() == "saved\n"
    assert bystander in host.processes()


def test_fabrics_own_hosts_flag_means_those_hosts_once(lab, project):
    hosts = lab.start(3)
    pids = [host.spawn(SLEEPER) for host in hosts]
    project.on(lab)

    def alive():
        return [pid in host.processes() for host, pid in zip(hosts, pids, strict=True)]

    for words in (
        ["--dry", "kill-all-python"],
        ["-H", "node1", "kill-python", "--dry"],
        ["kill-python", "--hosts", "all", "--dry-run"],
    ):
        assert "would be stopped" in project.fab(*words).stdout
    for words in (
        ["kill-python"],
        ["kill-python", "--hosts", ""],
        ["-H", "node1", "kill-all-python"],
    ):
        project.fab(*words, expect=2)
    project.fab("kill-python", "--hosts", "node1,nod2", expect=2)
    assert alive() == [True, True, True]
    assert project.fab("-H", "node1,node3", "kill-python").stdout.count("result") == 1
    assert alive() == [False, True, False]


def test_on_a_terminal_it_shows_the_victims_and_asks(lab, project):
    (host,) = lab.start()
    pid = host.spawn(SLEEPER)
    project.on(lab)
    for answer, status in (("n", 1), ("y", 0)):
        assert pid in host.processes()
        terminal = Terminal("kill-python", "--hosts", "node1")
        terminal.expect(rf"(?s){pid} .*Stop 1 process\? \[y/N\]")
        terminal.type(answer + "\n")
        assert terminal.exit_status() == status
    assert pid not in host.processes()


def test_an_unreachable_node_is_reported_and_its_trial_dies_when_it_returns(lab, project):
    _, host = lab.start(2)
    cluster = project.on(lab, timeouts={"connect": 2, "silence": 2})
    sweep = cluster.submit(project.waiting_sweep(2, "/srv/go"))
    wait_until_started(sweep, 2)
    host.disconnect()
    assert "node2: " in project.fab("kill-all-python", expect=1).stderr
    wait_until(lambda: states(sweep) == ["killed"] * 2)
    host.reconnect()
    wait_until(lambda: not host.runs("waiter.py"))


def test_a_program_that_drives_clustertool_from_a_node_does_not_kill_itself(lab, project):
    (host,) = lab.start()
    victim = host.spawn(SLEEPER)
    for name in ("clustertool", "remote"):
        shutil.copytree(ROOT / name, lab.shared / name)
    (lab.shared / "key").write_bytes(lab.key.read_bytes())
    (lab.shared / "cluster.yaml").write_text(
        "name: me\nprovider: ssh\nhosts: 127.0.0.1\nworkdir: remote\nidle: {ignore: time.sleep}\n"
        "ssh: {key: key, config: /dev/null}"
    )
    program = (
        "import clustertool; cluster = clustertool.Cluster.load(); "
        "cluster.submit({'command': 'true'}).wait(timeout_s=60); "
        "print([p.pid for p in cluster.kill_python('all')[0].value], cluster.nodes()[0].state)"
    )
    output = host.run(f"cd /srv; {shlex.quote(sys.executable)} -B -c {shlex.quote(program)}")
    assert output == f"[{victim}] idle\n"
    assert host.runs("clustertool.daemons.supervisor")
