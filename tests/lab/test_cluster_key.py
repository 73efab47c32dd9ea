"""The key and routes with which a master reaches the user's own hosts, on real sshd."""

import json
import shlex
import shutil
import sys

import msgspec

from clustertool.nodes.cluster_key.key import ClusterKey
from clustertool.store.cluster_state import Deployment
from tests.support.helpers import ROOT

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
        self.key = ClusterKey(cluster._context.pool, self.deployment, self.nodes[0])
        self.folder = f".clustertool/keys/{self.deployment.label}"
        for name in ("clustertool", "remote"):
            shutil.copytree(ROOT / name, lab.shared / "code" / name, dirs_exist_ok=True)

    def from_master(self, script="uname -n"):
        """What the script says on each node, in a process with no environment, as under cron."""
        stored = msgspec.json.encode(self.deployment).decode()
        words = [sys.executable, "-c", ON_THE_MASTER, stored, script]
        return json.loads(self._lab.hosts[0].run(f"cd /srv/code; umask 077; {shlex.join(words)}"))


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
    assert master.logins() == logins

    assert scene.key.authorize(scene.nodes) == {}
    assert keys_of(worker) == ours + b"\n" + rest
    assert scene.from_master("revoke") == {}
    assert [keys_of(host) for host in hosts] == before
    assert master.run("ls -A .clustertool") == ""
