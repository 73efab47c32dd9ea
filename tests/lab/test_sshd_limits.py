"""Servers that penalise failed logins, or allow few sessions on a connection."""

import contextlib
import subprocess

import pytest

from clustertool.errors import LoginError, NodeError, UnreachableError
from clustertool.model.ssh_target import Target
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.ssh.session import Session
from tests.support.helpers import log_of, wait_until
from tests.support.lab import PASSWORD, RECENT_SSHD, make_key
from tests.support.ssh import add_to_agent, outputs

BY_CERTIFICATE = ["TrustedUserCAKeys=/srv/authority.pub", "AuthorizedKeysFile=none"]


@pytest.fixture
def recent(lab, project):
    """Starts a host with OpenSSH 9.8 or later. Only logins that fail count against us."""
    if not RECENT_SSHD.exists():
        pytest.skip("it needs OpenSSH 9.8 or later; `make labs` installs it with micromamba")
    options = ["LogLevel=VERBOSE", "PerSourcePenalties=noauth:0"]
    return lambda *more: lab.start(sshd=[*more, *options], sshd_root=RECENT_SSHD)[0]


def log_in(lab, host="node1", ask=None):
    """As a new command would."""
    with contextlib.closing(Pool(Keyring(ask), 10, 30)) as pool:
        link = pool.link(Target(host, config=str(lab.config)))
        with Session(link, "echo in") as session:
            assert session.finish("echo") == b"in\n"


def plain_ssh(lab, *options):
    ssh = ["ssh", "-F", lab.config, "-oStrictHostKeyChecking=accept-new", "-oBatchMode=yes"]
    return subprocess.run([*ssh, *options, "node1", "true"], capture_output=True).returncode


def failed_connections(host):
    """Less the lab's own, by which it knows that the host is up."""
    return host.log().count("Connection from") - host.log().count("Accepted publickey") - 1


def certify(lab, key):
    authority = make_key(lab.shared / "authority")
    sign = ["ssh-keygen", "-qs", authority, "-I", "me", "-n", "ubuntu", f"{key}.pub"]
    subprocess.run(sign, check=True)
    return key.with_name(f"{key.name}-cert.pub")


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
@pytest.mark.parametrize("place", ["beside its key", "CertificateFile", "agent", "key in agent"])
def test_ten_quick_logins_by_certificate_earn_no_penalty(
    lab, recent, agent, monkeypatch, kind, place
):
    key = make_key(lab.folder / "certified", "-t", kind)
    certificate = certify(lab, key)
    host = recent(*BY_CERTIFICATE)
    lab.configure(f"IdentityFile {key}")
    if place in ("CertificateFile", "key in agent"):
        moved = certificate.rename(lab.folder / "elsewhere")
        lab.configure(f"IdentityFile {key}\nCertificateFile {moved}")
    if "agent" in place:
        add_to_agent(agent, key)
        monkeypatch.setenv("SSH_AUTH_SOCK", str(agent))
        if place == "agent":  # where some tools put the certificate without the bare key
            (lab.folder / "bare").write_text(key.with_suffix(".pub").read_text())
            subprocess.run(["ssh-add", "-qkd", lab.folder / "bare"], check=True)
        for file in lab.folder.glob("certified*"):
            file.unlink()
    for _ in range(10 if kind == "ed25519" else 1):
        log_in(lab)
    assert "penalty" not in host.log()
    assert failed_connections(host) == 0


def test_a_login_that_only_the_systems_ssh_can_make_is_tried_by_us_only_once(
    lab, recent, monkeypatch
):
    host = recent()
    monkeypatch.setattr(Keyring, "key", lambda *_, **__: None)  # as for a hardware key
    for _ in range(5):
        log_in(lab)
    assert failed_connections(host) == 1


def test_a_password_is_asked_for_within_the_first_connection(lab, recent):
    host = recent("PasswordAuthentication=yes", "AuthorizedKeysFile=none")
    answers = ["wrong", PASSWORD]
    log_in(lab, ask=lambda _: answers.pop(0))
    assert "penalty" not in host.log()


def test_a_wrong_key_does_not_lock_the_user_out(lab, recent, project):
    host = recent()
    lab.configure(f"IdentityFile {make_key(lab.folder / 'wrong')}")
    for _ in range(4):
        with pytest.raises(LoginError, match="was refused"):
            log_in(lab)
    assert plain_ssh(lab, "-i", lab.key) == 0
    assert "activating" not in host.log()


def test_a_wrong_key_for_a_proxycommand_is_not_tried_once_for_each_host(lab, recent, project):
    bastion = recent()
    names = [host.name for host in lab.start(5)]
    bastion.run("rm .ssh/authorized_keys")
    proxy = f"ssh -F {lab.config} -oStrictHostKeyChecking=accept-new -W %h:%p node1"
    lab.configure(f"Host * !node1\n  ProxyCommand {proxy}")
    for error in outputs(project.on(lab, names).run("true")):
        assert "needs login at its proxy" in error
    assert "activating" not in bastion.log()


@pytest.mark.parametrize("option", ["", "RevokedHostKeys /dev/null"])  # which only `ssh` heeds
def test_a_penalty_is_named(lab, recent, monkeypatch, option):
    host = recent("PerSourcePenalties=authfail:300 noauth:0")
    monkeypatch.setattr("clustertool.ssh.pool.BACK_OFF_S", (0, 0, 0))
    lab.configure(f"IdentityFile {make_key(lab.folder / 'wrong')}")
    assert plain_ssh(lab) == 255
    wait_until(lambda: "active penalty" in host.log())
    lab.configure(option)
    with pytest.raises(UnreachableError, match="PerSourcePenalties"):
        log_in(lab)


@pytest.mark.parametrize("sessions", [1, 2])
def test_work_goes_on_where_a_connection_may_have_few_sessions(lab, project, sessions):
    lab.start(sshd=[f"MaxSessions={sessions}"])
    cluster = project.on(lab, [{"host": "node1", "slots": 3}], setup="true")
    pool = Pool(Keyring(), 10, 30)
    link = pool.link(Target("node1", config=str(lab.config)))
    for session in [Session(link, "cat") for _ in range(5)]:
        assert session.finish("end") == b""
    pool.close()
    sweeps = [cluster.submit({"name": n, "command": f"echo {n}", "before": "true"}) for n in "abc"]
    assert [sweep.wait().ok and log_of(sweep).split()[-1] for sweep in sweeps] == list("abc")
    assert cluster.shutdown().ok


def test_a_server_that_allows_no_session_is_not_called_unreachable(lab, project):
    lab.start(sshd=["MaxSessions=0"])
    with pytest.raises(NodeError, match="MaxSessions") as failure:
        log_in(lab)
    assert not isinstance(failure.value, UnreachableError)


def test_a_full_controlmaster_is_named(lab, project, tmp_path_factory):
    (host,) = lab.start(sshd=["MaxSessions=1"])
    control = tmp_path_factory.mktemp("c") / "s"
    lab.configure(f"ControlPath {control}")
    ssh = ["ssh", "-F", lab.config, "-oStrictHostKeyChecking=accept-new", "-M", "node1", "cat"]
    with subprocess.Popen(ssh, stdin=subprocess.PIPE):
        wait_until(lambda: "cat" in host.processes().values())
        host.run("rm .ssh/authorized_keys")  # as if it took a second factor
        with pytest.raises(LoginError, match="MaxSessions"):
            log_in(lab)
