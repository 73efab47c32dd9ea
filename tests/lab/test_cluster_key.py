"""The key and routes with which a master reaches the user's own hosts, on real sshd."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import msgspec

from clustertool.nodes.cluster_key.key import ClusterKey
from clustertool.store.cluster_state import Deployment
from tests.support.helpers import ROOT
from tests.support.lab import make_key

ON_THE_MASTER = """
import json, sys, msgspec
from clustertool.errors import NodeError
from clustertool.nodes.cluster_key.key import ClusterKey
from clustertool.nodes.scripts import run_script
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment
deployment = msgspec.json.decode(sys.argv[1], type=Deployment)
pool = Pool(Keyring(cluster=deployment.label), 20, 60)
def run(node):
    try:
        return run_script(pool.link(node.target), sys.argv[2], "run it").strip()
    except NodeError as error:
        return str(error)
if sys.argv[2] == "revoke":
    print(json.dumps(ClusterKey(pool, deployment, deployment.nodes[0]).revoke(deployment.nodes)))
else:
    print(json.dumps([run(node) for node in deployment.nodes]))
"""


class Scene:
    def __init__(self, lab, project, **keys):
        cluster = project.on(lab, **keys)
        self.nodes, self._lab = cluster._provider.nodes(), lab
        self.deployment = Deployment(
            id="1234abcd", config=cluster._context.config, nodes=self.nodes
        )
        self.pool = cluster._context.pool
        self.key = ClusterKey(self.pool, self.deployment, self.nodes[0])
        self.folder = f".clustertool/keys/{self.deployment.label}"
        for name in ("clustertool", "remote"):
            shutil.copytree(ROOT / name, lab.shared / "code" / name, dirs_exist_ok=True)

    def from_master(self, script="uname -n"):
        """What the script says on each node, in a process with no environment, as under cron."""
        stored = msgspec.json.encode(self.deployment).decode()
        words = [sys.executable, "-c", ON_THE_MASTER, stored, script]
        as_a_service = "cd /srv/code; umask 077; ulimit -Ss 4096; trap '' HUP INT"
        return json.loads(self._lab.hosts[0].run(f"{as_a_service}; {shlex.join(words)}"))


def keys_of(host):
    return (host.home / ".ssh/authorized_keys").read_bytes()


def test_the_master_reaches_every_node_and_removes_its_key_by_itself(lab, project):
    hosts = master, worker, _ = lab.start(3)
    master.run("echo 'export FROM_RC=yes' >.bashrc; echo 'echo noise' >>.bashrc")
    worker.run(r"printf '# mine\r\n\377 no newline' >>.ssh/authorized_keys")
    before = [keys_of(host) for host in hosts]
    scene = Scene(lab, project)

    assert scene.key.check(scene.nodes, is_launched=False) == {}
    assert [keys_of(host) for host in hosts] == before
    assert master.run("find . /tmp /dev/shm -name '*clustertool*' -o -name 'tmp.*'") == ""

    assert scene.key.authorize(scene.nodes) == {}
    ours, rest = keys_of(worker).split(b"\n", 1)
    assert ours.startswith(f'restrict,from="{master.address}",command="'.encode())
    assert (keys_of(master), rest) == tuple(before[:2])
    assert master.run(f"stat -c %a {scene.folder} {scene.folder}/*").split() == [
        "700",
        *["600"] * 3,
    ]
    logins = master.logins()
    said = scene.from_master("echo $(uname -n) $PWD $USER $(umask) $FROM_RC")
    assert said == [
        "node1 /home/ubuntu ubuntu 0022 yes",
        "node2 /home/ubuntu ubuntu 0022",
        "node3 /home/ubuntu ubuntu 0022",
    ]
    own, by_sshd, _ = scene.from_master("ulimit -S -clnsu; trap -p; echo $SHLVL $PATH")
    assert own == by_sshd
    assert master.logins() == logins

    assert scene.key.authorize(scene.nodes) == {}
    assert keys_of(worker) == ours + b"\n" + rest
    assert scene.from_master("revoke") == {}
    assert [keys_of(host) for host in hosts] == before
    assert master.run("ls -A .clustertool") == ""


def test_in_a_shared_home_one_line_admits_the_master_to_the_clusters_nodes_alone(lab, project):
    (master,) = lab.start()
    _, leaving, off, outsider = lab.start(4, home=master)
    before = keys_of(master)
    scene = Scene(lab, project, hosts=["node1", "node2", "node3", "node4"])
    assert scene.key.authorize(scene.nodes) == {}
    assert keys_of(master).count(b"clustertool:") == 1

    def try_key(source, host):
        options = "-F /dev/null -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
        ssh = f"ssh {options} -i {scene.folder}/key {host.address}"
        return source.run(f"echo 'echo inside' | {ssh} 2>&1 | tail -n 1")

    assert try_key(master, leaving) == "inside\n"
    assert "not a node of the cluster" in try_key(master, outsider)
    assert "Permission denied" in try_key(outsider, leaving)

    assert scene.key.authorize([*scene.nodes[:2], scene.nodes[3]]) == {}
    assert scene.from_master() == ["node1", "node2", "node3", "node4"]  # until its trials stop
    scene.pool.drop(scene.nodes[2].target)
    lab.configure("Host node3\n Port 1")  # out of the user's reach, so the others edit its file
    scene.pool.reread_settings()
    assert scene.key.remove_nodes([scene.nodes[2]]) == {}
    assert "not a node of the cluster" in try_key(master, leaving)
    assert scene.from_master()[1::2] == ["node2", "node4"]

    del scene.nodes[2]
    master.run(f"ip route add unreachable {off.address}", "root")
    assert scene.from_master("revoke") == {}
    assert keys_of(master) == before


def test_the_master_finds_nodes_that_the_user_reaches_by_ways_that_it_lacks(lab, project):
    master, forwarded, behind, two_homed, _ = lab.start(5)
    other_port, translated = lab.start(2, sshd=["Port=22", "Port=2200"])
    # This one is behind a gateway that translates addresses, and so it never sees the master's.
    master.run(f"ip route add unreachable {translated.address}", "root")
    relay = f"-L 0.0.0.0:2022:{translated.address}:22 -o StrictHostKeyChecking=no -i .key"
    behind.run(f"umask 077; echo '{lab.key.read_text()}' >.key")
    for host in (forwarded, behind):  # as made from one image
        shutil.copy(master.host_key, host.host_key)
        host.reboot()
    behind.run(f"ssh -fN {relay} {behind.address} >/dev/null 2>&1")
    # Between these two, only a second network works, and only by IPv6.
    master.run(f"ip route add unreachable {two_homed.address}", "root")
    for host, address in ((master, "fd00::1"), (two_homed, "fd00::4")):
        host.run(f"ip address add {address}/64 dev eth0 nodad", "root")
    lab.configure(
        f"Host node2\n HostName localhost\n ProxyCommand nc {forwarded.address} 22\n"
        " HostKeyAlias second\n"
        "Host node3\n ProxyJump node1\n User tcsh\n"
        "Host node5\n UserKnownHostsFile /dev/null\n User fish\n"
        f"Host node6\n HostName laptop-only.invalid\n ProxyCommand nc {other_port.address} 2200\n"
        f"Host node7\n HostName {behind.address}\n Port 2022\n"
        "Host *\n HashKnownHosts yes\n"
    )
    scene = Scene(lab, project, hosts=[*(host.name for host in lab.hosts), "other@node1"])
    assert scene.key.authorize(scene.nodes) == {}
    assert scene.from_master("echo $USER@$(uname -n) ${SSH_CONNECTION##* }") == [
        "ubuntu@node1 22",
        "ubuntu@node2 22",
        "tcsh@node3 22",
        "ubuntu@node4 22",
        "fish@node5 22",
        "ubuntu@node6 2200",
        "ubuntu@node7 22",
        "other@node1 22",
    ]
    assert b'from="fd00::1"' in keys_of(two_homed)
    assert f'from="{behind.address}"'.encode() in keys_of(translated)
    assert scene.key.revoke(scene.nodes) == {}
    assert not [p for p in lab.folder.glob("*/home/*/.ssh/*") if "clustertool" in p.read_text()]


def test_a_host_certificate_is_checked_against_the_users_authority(lab, project):
    _, certified = lab.start(2)
    authority = make_key(lab.folder / "authority")
    sign = ["ssh-keygen", "-qhs", authority, "-I", "node2", "-n", certified.address]
    subprocess.run([*sign, f"{certified.host_key}.pub"], check=True)
    certified.sshd_options.append("HostCertificate=/run/lab/folder/host_key-cert.pub")
    certified.reboot()
    public = authority.with_suffix(".pub").read_text()
    lab.known_hosts.write_text(f"@cert-authority {certified.address} {public}")
    scene = Scene(lab, project)
    assert scene.key.authorize(scene.nodes) == {}
    assert scene.from_master() == ["node1", "node2"]
    assert lab.hosts[0].run(f"cut -d' ' -f1 {scene.folder}/known_hosts") == "@cert-authority\n"
    (certified.home / ".ssh/authorized_keys").write_text("")  # as when a clean-up is done again
    assert scene.from_master("revoke")["node2"].endswith("the master can no longer log in to check")


def test_a_new_address_or_host_key_is_refused_until_the_next_launch(lab, project):
    master, worker = lab.start(2)
    scene = Scene(lab, project)
    assert "no route to it yet" in scene.key.check(scene.nodes, is_launched=True)["node2"].detail
    assert scene.key.authorize(scene.nodes) == {}
    assert scene.key.check(scene.nodes, is_launched=True) == {}

    master.run("ip address add 10.77.200.1/16 dev eth0", "root")
    master.run(f"ip route add {worker.address} dev eth0 src 10.77.200.1", "root")
    assert re.search("address may have changed.*fab launch", scene.from_master()[1])
    problem = scene.key.check(scene.nodes, is_launched=True)["node2"]
    assert f"changed, from {master.address} to 10.77.200.1" in problem.detail
    assert scene.key.authorize(scene.nodes) == {}
    assert scene.from_master() == ["node1", "node2"]
    assert master.address.encode() not in keys_of(worker)

    worker.host_key.unlink()
    make_key(worker.host_key)
    worker.reboot()
    assert re.search("host key has changed.*fab launch", scene.from_master()[1])


def test_each_node_that_the_master_cannot_use_is_named_with_its_fix(lab, project):
    only_the_users = "AuthorizedKeysFile=/srv/site-keys"
    shutil.copy(f"{lab.key}.pub", lab.shared / "site-keys")
    master, _ = lab.start(2, sshd=[only_the_users, "StrictModes=no"])
    cut_off, full, _ = lab.start(3)
    master.run(f"ip route add unreachable {cut_off.address}", "root")
    full.run("mount -t tmpfs -o size=16k,mode=755,uid=2000 full /home/ubuntu", "root")
    full.run("mkdir .ssh; cat /srv/site-keys >.ssh/authorized_keys")
    fill = "cat /dev/zero >>filler 2>/dev/null; true"
    full.run(f"head -c 3950 /dev/zero | tr '\\0' '#' >>.ssh/authorized_keys; {fill}")
    seen = "md5sum .ssh/*; ls -A"
    before = [host.run(seen) for host in lab.hosts[1:4]]
    scene = Scene(lab, project)

    problems = scene.key.authorize(scene.nodes)
    texts = {name: f"{check.detail} => {check.fix}" for name, check in problems.items()}
    assert sorted(texts) == ["node2", "node3", "node4"]
    assert re.search("refuses the master's key.*ignore ~/.ssh/authorized_keys", texts["node2"])
    assert re.search(f"{cut_off.address} port 22: No route to host.*=> Open its", texts["node3"])
    assert re.search("No space left on device. Make room", texts["node4"])
    assert [host.run(seen) for host in lab.hosts[1:4]] == before
    said = scene.from_master()
    assert (said[0], said[4]) == ("node1", "node5")
    assert problems["node3"].fix in said[2]

    full.run("rm filler")
    assert "node4" not in scene.key.authorize(scene.nodes)
    full.run(fill)
    lab.hosts[4].run("chmod a-w .ssh .ssh/authorized_keys")
    left = scene.key.revoke(scene.nodes)
    assert list(left) == ["node5"]
    assert re.search("clustertool:test-1234abcd may be left.*Make it writable", left["node5"])
    assert master.run("ls -A .clustertool") == ""  # so that line lets nobody in
    assert full.run(seen) == before[2]
