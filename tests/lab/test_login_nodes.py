"""`supervisor: master` on Slurm, where each command may land on another login node."""

from tests.support.helpers import said, wait_until
from tests.support.lab.slurm import Slurm
from tests.support.user_service import SUPERVISOR


def test_a_sweep_outlasts_its_login_node_and_is_shut_down_from_another(lab, project, monkeypatch):
    slurm = Slurm(lab)
    first, second = slurm.add_login(), slurm.login  # the second has the controller too
    for host in (first, second):
        host.start_cron()
        host.offer_packages()

    def fab(host, *words):
        lab.point("login", host)
        return said(project.fab(*words))

    def secrets_on(host):
        return host.run("find /var/tmp -type f")

    monkeypatch.setenv("API_KEY", "kept outside the shared home")
    keys = {"supervisor": "master", "shared": {"path": "~"}, "secrets": ["API_KEY"]}
    project.on(lab, ["login"], provider="slurm", slurm={"poll": "1s"}, **keys)
    project.write("grid-search.yaml", project.waiting_sweep(2, gate="/srv/gate"))
    assert f"restarts the supervisor on {first.name}" in fab(first, "launch")
    fab(second, "run-grid-search", "--detach")
    assert f"restarts the supervisor on {first.name}" in fab(second, "doctor")
    assert second.name in fab(second, "run-command", "--command", "hostname")
    jobs = wait_until(lambda: len(running := slurm.jobs("RUNNING")) == 2 and running)
    assert second.runs(SUPERVISOR) == []
    assert secrets_on(first)

    first.power_off()
    second.run("touch -d '-1 hour' .clustertool/services/*/claims/*")
    fab(second, "status")
    assert (len(second.runs(SUPERVISOR)), slurm.jobs()) == (1, jobs)
    fab(second, "resume", "--detach")  # which gives this login node the secrets
    (lab.shared / "gate").touch()
    first.reboot()
    wait_until(lambda: first.crontab() is None)
    assert (secrets_on(first), bool(secrets_on(second))) == ("", True)
    lab.point("login", first)
    wait_until(lambda: [row["state"] for row in project.json("results")] == ["succeeded"] * 2)
    assert first.runs(SUPERVISOR) == []

    fab(first, "shutdown")
    for host in (first, second):
        assert (host.crontab(), host.runs(SUPERVISOR), secrets_on(host)) == (None, [], "")
    wait_until(lambda: not first.runs("/.clustertool/") + second.runs("/.clustertool/"))
