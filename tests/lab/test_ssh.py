"""Reaching hosts, against real OpenSSH servers."""

import os
import subprocess
import termios
import threading

import pytest

from clustertool.model.ssh_target import Target
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.ssh.session import DeadlineError, Session
from tests.support.helpers import Terminal, wait_until
from tests.support.lab import PASSWORD, make_key
from tests.support.ssh import add_to_agent, outputs


def behind(lab, bastion, count):
    """Hosts that accept logins only from the bastion's address."""
    return lab.start(count, sshd=[f"AllowUsers=*@{bastion.address}"])


@pytest.fixture(params=["cold", "launched"])
def on(request, project):
    """Like `project.on`. A launched cluster's commands go through its supervisor."""

    def cluster_on(lab, **keys):
        cluster = project.on(lab, **keys)
        if request.param == "launched":
            assert all(node.ready for node in cluster.launch())
        return cluster

    return cluster_on


def test_run_command_needs_no_launch_and_no_python(lab, project):
    (host,) = lab.start()
    host.run("for p in /usr/bin/python3*; do mount --bind /dev/null $(realpath $p); done", "root")
    cluster = project.on(lab)
    assert outputs(cluster.run("python3 -V 2>/dev/null || echo $PWD {{node}} {{role}}")) == [
        "/home/ubuntu node1 master"
    ]
    assert not (host.home / ".clustertool").exists()
    assert "found no Python 3.8" in cluster.nodes()[0].error


@pytest.mark.parametrize(
    ("user", "start_up_file"),
    [("ubuntu", ".bashrc"), ("tcsh", ".tcshrc"), ("fish", ".config/fish/config.fish")],
)
def test_a_noisy_login_shell_changes_nothing(lab, project, user, start_up_file):
    (host,) = lab.start()
    noise = "echo Welcome; /bin/echo -n '{\"half a line'; sh -c 'echo quota warning >&2'"
    (host.lab.shared / "rc").write_text(noise + "\n")
    host.run(f"mkdir -p .config/fish; cp /srv/rc {start_up_file}", user)
    plain = subprocess.run(
        ["ssh", "-F", lab.config, "-oStrictHostKeyChecking=no", f"{user}@node1", "true"],
        capture_output=True,
    )
    assert b"Welcome" in plain.stdout
    cluster = project.on(lab, [f"{user}@node1"])

    (result,) = cluster.run("a=(x 'y!'); echo \"${a[1]}\" $(whoami); echo oops >&2; exit 3")
    assert (result.exit, result.stdout, result.stderr) == (3, f"y! {user}\n", "oops\n")
    assert cluster.put("waiter.py")[0].value == f"/home/{user}/waiter.py"
    assert (
        cluster.get("waiter.py")[0].value[0].read_text()
        == (project.folder / "waiter.py").read_text()
    )
    assert cluster.submit({"command": "echo loss=1"}).wait()[0].metrics == {"loss": 1}


def test_a_background_job_neither_holds_the_call_nor_dies_at_logout(lab, project):
    (host,) = lab.start()
    project.on(lab)
    job = "until [ -e go ]; do echo noise; echo noise >&2; sleep 0.05; done; seq 100000; touch done"
    assert project.json("run-command", "--command", f"({job}) & echo back")[0]["exit"] == 0
    wait_until(lambda: not host.runs("sshd: ubuntu"))
    host.run("touch go")
    wait_until((host.home / "done").exists)
    wait_until(lambda: "cat" not in host.processes().values() and not host.runs("--norc"))


def test_activate_chooses_the_python_whatever_the_login_files_say(lab, project):
    (host,) = lab.start()
    host.run("python3 -m venv --without-pip env; echo 'PATH=/wrong:$PATH' > .bash_profile")
    cluster = project.on(lab, activate="source ~/env/bin/activate")
    command = "python -c 'import sys; print(sys.prefix)'"
    assert outputs(cluster.run(command)) == ["/home/ubuntu/env"]
    assert cluster.submit({"command": command}).wait()[0].log_tail == "/home/ubuntu/env"


def test_bytes_that_are_not_utf8_are_kept(lab, project, on):
    lab.start()
    (result,) = on(lab).run(r"printf 'caf\351\036\0'")
    assert result.stdout_bytes == b"caf\xe9\x1e\0"
    assert project.json("run-command", "--command", r"printf 'caf\351'")[0]["stdout"] == "caf\ufffd"


def test_output_that_passes_through_a_filter_arrives_after_the_shell_has_gone(lab, on):
    lab.start()
    late = "while kill -0 $shell 2>/dev/null; do :; done; cat"
    (result,) = on(lab).run(
        f"shell=$BASHPID; exec 2> >({late} >&2); exec > >({late}); echo out; echo err >&2; exit 3"
    )
    assert (result.exit, result.stdout, result.stderr) == (3, "out\n", "err\n")


def test_megabytes_on_both_streams_arrive_whole(lab, on):
    lab.start()
    (result,) = on(lab).run("seq 2000000 >&2; seq 1000000 & seq 1000000 >&2; wait")
    lines = "".join(f"{n}\n" for n in range(1, 1_000_001))
    assert result.stdout == lines
    assert result.stderr.endswith("2000000\n" + lines)


@pytest.mark.parametrize("fate", ["power_off", "disconnect"])
def test_a_host_that_dies_in_mid_command_does_not_hide_the_others(lab, on, fate):
    _, doomed = lab.start(2)
    cluster = on(lab, timeouts={"silence": 3})

    def on_output(node, stream, data):
        if node == doomed.name:
            getattr(doomed, fate)()

    first, second = cluster.run("echo up; [ {{rank}} = 0 ] || sleep 999", on_output=on_output)
    assert (first.exit, first.stdout) == (0, "up\n")
    assert (second.exit, second.stdout, second.error) == (None, "up\n", "the connection was lost")


def test_keepalives_tell_a_quiet_command_from_a_dead_host(lab, project):
    lab.start()
    assert outputs(project.on(lab, timeouts={"silence": 2}).run("sleep 5; echo ok")) == ["ok"]


def test_hosts_that_are_down_refusing_or_mute_are_each_reported(lab, project):
    _, down, mute = lab.start(3)
    down.disconnect()
    mute.spawn("nc -lk 2222")
    project.on(lab, ["node1", "node2", "node1:2200", "node3:2222"], timeouts={"connect": 2})
    rows = project.json("run-command", "--command", "echo ok", expect=1)
    assert [(row["exit"], row["stdout"]) for row in rows] == [(0, "ok\n"), *[(None, "")] * 3]
    assert "refused" in rows[2]["error"]
    assert "no SSH handshake" in rows[3]["error"]


def test_a_timeout_stops_the_command_and_keeps_its_output(lab, on):
    (host,) = lab.start()
    (result,) = on(lab).run("trap '' TERM; echo so far; sleep 777", timeout_s=2)
    assert (result.exit, result.stdout, result.error) == (None, "so far\n", "timed out after 2s")
    wait_until(lambda: not host.runs("sleep 777"))


def test_ctrl_c_stops_the_command_and_shows_what_has_ended(lab, on):
    _, slow = lab.start(2)
    on(lab)
    terminal = Terminal("run-command", "--command", "echo quick; [ {{rank}} = 0 ] || sleep 777")
    wait_until(lambda: "sleep 777" in slow.processes().values())
    terminal.type("\x03")
    assert terminal.exit_status() == 130
    assert "quick" in terminal.text
    wait_until(lambda: "sleep 777" not in slow.processes().values())


def test_the_terminal_and_its_input_are_left_alone(lab, on):
    lab.start(3)
    on(lab)
    terminal = Terminal("run-command", "--command", "cat; tty; true")
    modes = termios.tcgetattr(terminal.slave)
    terminal.type("typed ahead\n")
    assert terminal.exit_status() == 0
    assert "--- node[1-3]\r\nnot a tty" in terminal.text
    assert termios.tcgetattr(terminal.slave) == modes
    assert os.read(terminal.slave, 100) == b"typed ahead\n"


def test_no_more_hosts_are_worked_on_at_once_than_ssh_parallel(lab, on):
    lab.start(5)
    command = "touch /srv/{{node}}; sleep 0.5; ls /srv | wc -l; rm /srv/{{node}}"
    assert max(map(int, outputs(on(lab, ssh={"parallel": 2}).run(command)))) <= 2


class TestConfiguration:
    def test_include_match_and_proxyjump_none_are_read_as_ssh_reads_them(self, lab, project):
        (host,) = lab.start()
        included = lab.folder / "more hosts"
        included.write_text(f"Host box\n  HostName {host.address}\n  ProxyJump none\n")
        lab.configure(
            f'Include "{included}"\nMatch host {host.address}\n  User other\n'
            "Host *\n  ProxyJump nowhere.invalid"
        )
        cluster = project.on(lab, ["box"])
        assert outputs(cluster.run("whoami")) == ["other"]
        assert outputs(cluster.run("whoami", hosts=host.address)) == ["other"]

    def test_the_cluster_file_gives_user_key_and_port(self, lab, project):
        (host,) = lab.start(sshd=["Port=22", "Port=2222"])
        key = make_key(lab.folder / "another")
        host.authorize(key)
        cluster = project.on(lab, ["node1:2222"], ssh={"user": "other", "key": str(key)})
        assert outputs(cluster.run("echo $USER ${SSH_CONNECTION##* }")) == ["other 2222"]

    def test_two_hops_of_proxyjump(self, lab, project):
        (outer,) = lab.start()
        (inner,) = behind(lab, outer, 1)
        behind(lab, inner, 1)
        assert "needs login" in outputs(project.on(lab, ["node3"]).run("hostname"))[0]
        lab.configure("Host node3\n  ProxyJump node1,other@node2:22")
        assert outputs(project.on(lab, ["node3"]).run("hostname")) == ["node3"]

    def test_twenty_hosts_share_one_login_to_their_bastion(self, lab, project):
        (bastion,) = lab.start(sshd=["MaxStartups=2"])
        names = [host.name for host in behind(lab, bastion, 20)]
        lab.configure("Host * !node1\n  ProxyJump node1")
        assert outputs(project.on(lab, names).run("hostname")) == names
        assert bastion.logins() == 1

    def test_a_proxycommand_backs_off_when_the_bastion_drops_handshakes(self, lab, project):
        (bastion,) = lab.start(sshd=["MaxStartups=3"])
        names = [host.name for host in behind(lab, bastion, 20)]
        proxy = f"ssh -F {lab.config} -oStrictHostKeyChecking=accept-new -W %h:%p node1"
        lab.configure(f"Host * !node1\n  ProxyCommand {proxy}")
        assert outputs(project.on(lab, names).run("hostname")) == names
        assert "MaxStartups" in bastion.log()

    def test_a_dead_bastion_is_named(self, lab, project):
        bastion, _ = lab.start(2)
        bastion.power_off()
        lab.configure("Host node2\n  ProxyJump node1")
        (error,) = outputs(project.on(lab, ["node2"], timeouts={"connect": 1}).run("true"))
        assert error.startswith("bastion node1: ")

    def test_an_open_controlmaster_carries_a_login_that_we_cannot_repeat(
        self, lab, project, tmp_path_factory
    ):
        (bastion,) = lab.start()
        behind(lab, bastion, 2)
        control = tmp_path_factory.mktemp("c") / "s"
        lab.configure(f"Host node1\n  ControlPath {control}\nHost node2 node3\n  ProxyJump node1")
        ssh = ["ssh", "-F", lab.config, "-oStrictHostKeyChecking=accept-new", "-MN", "node1"]
        with subprocess.Popen(ssh, stdin=subprocess.DEVNULL) as master:
            try:
                wait_until(control.exists)
                bastion.run("rm .ssh/authorized_keys")
                cluster = project.on(lab)
                assert outputs(cluster.run("hostname")) == ["node1", "node2", "node3"]
                assert all(node.ready for node in cluster.launch())
                assert cluster.submit({"command": "true"}, hosts="node1").wait().ok
            finally:
                master.terminate()
        assert bastion.logins() == 1
        # A command that is sent before the supervisor hears of the end is rightly "lost".
        wait_until(lambda: "needs login" in outputs(project.on(lab).run("true"))[1])


class TestKeys:
    @pytest.mark.parametrize(
        "options", ["-t rsa -m PEM", "-t rsa -m PKCS8", "-t rsa", "-t ecdsa", "-t ecdsa -m PKCS8"]
    )
    def test_every_key_format_unlocks_with_one_prompt_for_all_hosts(self, lab, project, options):
        key = make_key(lab.folder / "locked", *options.split(), passphrase="sesame")
        for host in lab.start(3):
            host.authorize(key)
        lab.configure(f"IdentityFile {key}")
        project.on(lab)
        answers = ["wrong", "sesame"]
        cluster = project.load(ask=lambda question: answers.pop(0))
        assert outputs(cluster.run("echo in")) == ["in"] * 3
        assert not answers

    def test_a_locked_key_with_no_terminal_needs_login_and_never_prompts(self, lab, project):
        key = make_key(lab.folder / "locked", passphrase="sesame")
        lab.start()[0].authorize(key)
        lab.configure(f"IdentityFile {key}")
        project.on(lab)
        (row,) = project.json("run-command", "--command", "true", expect=1)
        assert row["error"].startswith("needs login")
        assert f"{key} is locked" in row["error"]

    def test_the_supervisor_gets_the_passphrase_that_was_typed(self, lab, project):
        key = make_key(lab.folder / "locked", passphrase="sesame")
        for host in lab.start(2):
            host.authorize(key)
        lab.configure(f"IdentityFile {key}")
        cluster = project.on(lab)
        terminal = Terminal("launch")
        terminal.expect("Passphrase for")
        terminal.type("sesame\n")
        assert terminal.exit_status() == 0
        assert "sesame" not in terminal.text
        assert cluster.submit({"command": "true"}).wait().ok
        files = [path for path in project.state.rglob("*") if path.is_file()]
        assert not [path for path in files if b"sesame" in path.read_bytes()]

    def test_ctrl_c_at_a_prompt_leaves_echo_on(self, lab, project):
        lab.start()
        lab.configure(f"IdentityFile {make_key(lab.folder / 'locked', passphrase='sesame')}")
        project.on(lab)
        terminal = Terminal("run-command", "--command", "true")
        terminal.expect("Passphrase for")
        terminal.type("\x03")
        assert terminal.exit_status() == 130
        assert termios.tcgetattr(terminal.slave)[3] & termios.ECHO

    def test_an_agent_that_appears_later_reaches_the_supervisor(
        self, lab, project, agent, monkeypatch
    ):
        lab.start()
        lab.configure("IdentityFile /nonexistent")
        sweep = project.on(lab).submit({"command": "true"})
        assert not sweep.wait().ok
        assert "needs login" in sweep.status().waiting_for[0]
        add_to_agent(agent, lab.key)
        monkeypatch.setenv("SSH_AUTH_SOCK", str(agent))
        project.fab("status")
        wait_until(lambda: sweep.results().ok)

    def test_identityagent_and_identitiesonly_pick_the_key(self, lab, project, agent):
        (host,) = lab.start(sshd=["MaxAuthTries=2"])
        for n in range(3):
            add_to_agent(agent, make_key(lab.folder / f"unrelated{n}"))
        add_to_agent(agent, lab.key)
        lab.key.unlink()
        lab.configure(f"IdentityAgent {agent}\nIdentitiesOnly yes\nIdentityFile {lab.key}.pub")
        assert outputs(project.on(lab).run("echo in")) == ["in"]
        assert host.logins() == 1  # a fall-back to the system's ssh would have made two

    def test_a_password_is_asked_once(self, lab, project):
        lab.start(3, sshd=["PasswordAuthentication=yes", "PubkeyAuthentication=no"])
        project.on(lab)
        answers = ["wrong", PASSWORD]
        assert outputs(project.load(ask=lambda _: answers.pop(0)).run("echo in")) == ["in"] * 3

    @pytest.mark.parametrize("option", ["", "RevokedHostKeys /dev/null"])  # which needs `ssh`
    def test_a_certificate_logs_in_by_either_route(self, lab, project, option):
        lab.configure(option)
        authority = make_key(lab.shared / "authority")
        lab.start(sshd=["TrustedUserCAKeys=/srv/authority.pub", "AuthorizedKeysFile=none"])
        sign = ["ssh-keygen", "-qs", authority, "-I", "me", "-n", "ubuntu", f"{lab.key}.pub"]
        subprocess.run(sign, check=True)
        cluster = project.on(lab)
        assert outputs(cluster.run("echo in")) == ["in"]
        assert cluster.submit({"command": "true"}).wait().ok


class TestHostKeys:
    @pytest.mark.parametrize("hashed", ["yes", "no"])
    def test_an_unknown_key_is_recorded_so_that_ssh_accepts_it(self, lab, project, hashed):
        (host,) = lab.start()
        lab.configure(f"HashKnownHosts {hashed}")
        lab.known_hosts.write_text("# no final newline")
        for _ in range(2):
            assert outputs(project.on(lab).run("echo in")) == ["in"]
        assert lab.known_hosts.read_text().count("ssh-ed25519") == 1
        assert (host.address in lab.known_hosts.read_text()) == (hashed == "no")
        strict = ["ssh", "-F", lab.config, "-oStrictHostKeyChecking=yes", "node1", "true"]
        assert subprocess.run(strict, stdin=subprocess.DEVNULL).returncode == 0

    def test_strict_checking_refuses_an_unknown_key(self, lab, project):
        (host,) = lab.start()
        lab.configure("StrictHostKeyChecking yes")
        assert "is unknown" in outputs(project.on(lab).run("true"))[0]
        assert (host.logins(), lab.known_hosts.exists()) == (0, False)

    @pytest.mark.parametrize("checking", ["ask", "no"])
    def test_a_changed_key_is_refused(self, lab, project, checking):
        (host,) = lab.start()
        lab.configure(f"StrictHostKeyChecking {checking}\nHashKnownHosts yes")
        project.on(lab).run("true")
        make_key(lab.folder / "new").replace(host.host_key)
        host.host_key.with_suffix(".pub").unlink()
        host.reboot()
        (error,) = outputs(project.on(lab).run("true"))
        assert "host key has changed" in error
        assert f"{lab.known_hosts}:1" in error
        assert host.logins() == 0

    def test_wildcards_and_revocation_are_honoured(self, lab, project):
        (host,) = lab.start()
        lab.configure("StrictHostKeyChecking yes")
        key = host.host_key.with_suffix(".pub").read_text()
        for lines, expected in [
            (f"10.77.*.* {key}", "in"),
            (f"10.77.*,!{host.address} {key}", "is unknown"),
            (f"10.77.*.* {key}@revoked * {key}", "revoked"),
        ]:
            lab.known_hosts.write_text(lines)
            (output,) = outputs(project.on(lab).run("echo in"))
            assert output == "in" if expected == "in" else expected in output

    def test_a_host_known_by_its_rsa_key_is_asked_for_that_key(self, lab, project):
        rsa = make_key(lab.shared / "rsa", "-t", "rsa")
        (host,) = lab.start(sshd=["HostKey=/srv/rsa"])
        lab.known_hosts.write_text(f"{host.address} {rsa.with_suffix('.pub').read_text()}")
        assert outputs(project.on(lab).run("echo in")) == ["in"]

    def test_a_key_belongs_to_its_alias_so_a_recycled_address_raises_no_alarm(self, lab, project):
        (host,) = lab.start()
        stale = make_key(lab.folder / "stale").with_suffix(".pub").read_text()
        lab.known_hosts.write_text(f"{host.address} {stale}")
        lab.configure("HostKeyAlias i-0abc")
        assert outputs(project.on(lab).run("echo in")) == ["in"]
        assert "\ni-0abc ssh-ed25519 " in lab.known_hosts.read_text()


def test_a_deadline_that_is_set_during_a_read_ends_it(lab):
    lab.start()
    pool = Pool(Keyring(), 10, 30)
    with Session(pool.link(Target("node1", config=str(lab.config))), "sleep 999") as session:
        threading.Timer(0.2, setattr, (session, "deadline", 0)).start()
        with pytest.raises(DeadlineError):
            session.receive()
    pool.close()
