"""A night with the laptop off and the master rebooted, on own hosts and on Slurm."""

import subprocess

import pytest

from tests.support.helpers import FAB, said, wait_until
from tests.support.lab.slurm import Slurm
from tests.support.own_master import left_on
from tests.support.webhook import TOKEN, Webhook

TRIALS, EARLY, BEST = 9, 2, 6
SECRET = "s3cret-0f-the-night"
OWN_JOB = "# mine\n0 3 1 1 * true\n"
NIGHT_S = 300  # cron may take a minute to notice a reboot

# The first trials end at once, and the others when the gate opens.
TRAIN = f"""
import os, sys, time
n = int(sys.argv[1])
def audit(text):
    with open("/srv/audit", "a") as file:
        file.write(f"{{text}} {{n}}\\n")
audit("began" if len(os.environ.get("API_KEY", "")) == {len(SECRET)} else "no-secret")
while n >= {EARLY} and not os.path.exists("/srv/gate"):
    time.sleep(0.05)
print(f"val_loss={{abs(n - {BEST}) + 0.5}}")
audit("finished")
"""
SWEEP = {
    "name": "night",
    "command": "python3 train.py {{n}}",
    "parameters": {"n": list(range(TRIALS))},
    "metric": {"name": "val_loss", "goal": "minimize"},
}


def own_hosts(lab, project, **keys):
    hosts = lab.start(3)
    project.on(lab, shared={"path": "/srv"}, **keys)
    return hosts[0]


def slurm_site(lab, project, **keys):
    login = Slurm(lab).add_login()  # the first also has Slurm's controller
    project.on(lab, [login.name], provider="slurm", slurm={"max_jobs": 3, "poll": "1s"}, **keys)
    return login


def fab_and_switch_off(*words):
    """In a process namespace of its own, so that every process that it starts dies with it."""
    laptop = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    done = subprocess.run(
        [*laptop, FAB, *words], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, said(done)
    return said(done)


def audited(lab, event):
    lines = [line.split() for line in (lab.shared / "audit").read_text().splitlines()]
    return sorted(int(n) for text, n in lines if text == event)


def files_with(lab, text):
    places = [lab.shared, *{host.homes for host in lab.hosts}]
    found = subprocess.run(["grep", "-rlF", "-D", "skip", text, *places], capture_output=True)
    return found.stdout.decode().splitlines()


def logins(lab):
    return [(host.home / ".ssh/authorized_keys").read_bytes() for host in lab.hosts]


def users_processes(host):
    return host.run("ps -u ubuntu -o stat=,args= | grep -v '^Z' || true", "root")


@pytest.mark.timeout(3 * NIGHT_S)
@pytest.mark.parametrize("make_cluster", [own_hosts, slurm_site])
def test_a_night_gives_every_result_once_and_one_message_and_leaves_nothing(
    make_cluster, lab, project, monkeypatch
):
    with Webhook("10.77.0.1") as hook:
        master = make_cluster(
            lab, project, supervisor="master", secrets=["API_KEY"], notify="$HOOK"
        )
        master.start_cron()
        master.offer_packages()
        master.run(f"printf %s '{OWN_JOB}' | crontab -")
        (lab.shared / "audit").touch()
        (lab.shared / "audit").chmod(0o666)
        project.write("train.py", TRAIN)
        project.write("grid-search.yaml", SWEEP)
        logins_before = logins(lab)

        with monkeypatch.context() as evening:
            evening.setenv("API_KEY", SECRET)
            evening.setenv("HOOK", hook.url)
            assert "Cron restarts" in fab_and_switch_off("launch")
            assert "awake" not in fab_and_switch_off("run-grid-search", "--detach")
        (kept,) = files_with(lab, SECRET)
        assert files_with(lab, TOKEN) == [kept]
        assert kept.startswith(str(master.home))

        wait_until(lambda: len(audited(lab, "began")) == EARLY + 3, NIGHT_S)
        assert audited(lab, "finished") == list(range(EARLY))
        master.reboot()
        (lab.shared / "gate").touch()
        wait_until(lambda: hook.messages("done"), NIGHT_S)

        assert audited(lab, "finished") == list(range(TRIALS))
        assert audited(lab, "no-secret") == []
        morning = project.fab("status").stdout
        results = project.json("results")
        assert results[0]["params"]["n"] == BEST
        assert sorted((one["params"]["n"], one["state"]) for one in results) == [
            (n, "succeeded") for n in range(TRIALS)
        ]
        winner = results[0]["trial"]
        assert winner in morning.partition("\n\n")[0]

        project.fab("shutdown")
        (message,) = hook.messages("done")

    assert (message["sweep"], message["counts"]["succeeded"]) == ("night", TRIALS)
    assert message["best"]["trial"] == winner
    assert winner in message["text"]
    assert logins(lab) == logins_before
    assert master.crontab() == OWN_JOB
    assert not any(map(left_on, lab.hosts))
    assert [files_with(lab, text) for text in (SECRET, TOKEN, "BEGIN OPENSSH PRIVATE")] == [[]] * 3
    wait_until(lambda: not any(map(users_processes, lab.hosts)))
    assert project.json("results") == results
