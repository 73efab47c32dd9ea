"""Bytes on a real NFS 4.1 mount, as the nodes' meter reads them from a real kernel's counters."""

import shlex

import pytest

from clustertool.nodes.scripts import script
from clustertool.providers.cloud.master.budget.meters import parse_reading
from tests.support import guests
from tests.support.helpers import PATIENCE_S

POINT = "/mnt/shared"
MIB = 1 << 20
SAVES, SIZE = 6, 4 * MIB

TRAIN = f"""
import glob, os, sys, time, zipfile

if len(sys.argv) > 1:
    print("resumed from", int(zipfile.ZipFile(sys.argv[1]).read("model/data.pkl")))
    sys.exit()
for step in range(1, {SAVES} + 1):
    with zipfile.ZipFile("ckpt.pt", "w") as saved:
        saved.writestr("model/data.pkl", str(step))
        saved.writestr("model/data/0", bytes({SIZE}))
    while True:
        try:
            if os.path.getmtime("ckpt.pt") in map(os.path.getmtime, glob.glob("../kept/*/*/*.pt")):
                break
        except OSError:
            pass
        time.sleep(0.2)
with open("ckpt.pt", "wb") as torn:
    torn.write(b"PK\\3\\4")
os._exit(1)
"""


@pytest.fixture(scope="module")
def lab_with_nfs(tmp_path_factory):
    guests.require_guests()
    nodes = guests.Nodes(tmp_path_factory.mktemp("guests"), 2)
    server = guests.NfsServer(tmp_path_factory.mktemp("server"))
    try:
        nodes.wait_for_sshd()
        yield nodes, server
    finally:
        nodes.close()
        server.stop()


def read(host, server, *orders):
    meter = ["bash", "-c", script("meter.sh"), "meter", f"source={server.source}", *orders]
    return parse_reading(host.run(shlex.join(meter), "root")).total


def test_a_save_in_place_is_written_once_and_a_torn_one_is_restored_on_another_node(
    lab_with_nfs, project
):
    nodes, server = lab_with_nfs
    project.write("train.py", TRAIN)
    shared = {"path": POINT, "nfs": server.source}
    cluster = project.on(nodes, ["node1"], shared=shared)
    cluster.launch()
    before = read(nodes.hosts[0], server)
    sweep = {"command": "python3 train.py", "resume_args": "{{checkpoint}}", "retries": 0}
    assert not cluster.submit(sweep).wait(2 * PATIENCE_S).ok
    used = read(nodes.hosts[0], server).since(before)
    assert SAVES + 1 < used.efs_written / SIZE < SAVES + 2  # the first save is copied

    cluster = project.on(nodes, ["node2"], shared=shared)
    cluster.launch()
    project.fab("resume", "--detach")
    (result,) = cluster.sweep().wait(PATIENCE_S)
    assert (result.state, result.node) == ("succeeded", "node2")
    assert f"resumed from {SAVES}" in project.fab("logs").stdout


def test_the_meter_counts_efs_smallest_requests_and_goes_on_through_a_remount(lab_with_nfs):
    (host, _), server = lab_with_nfs[0].hosts, lab_with_nfs[1]
    mount = f"mount -t nfs4 -o nfsvers=4.1,rsize={MIB},wsize={MIB} {server.source} {POINT}"
    host.run(f"umount -a -l -t nfs4; mkdir -p {POINT} /mnt/again; {mount}", "root")

    def used_by(command):
        before = read(host, server)
        host.run(f"cd /; {command}", "root")
        return read(host, server).since(before)

    large = used_by(f"mount --bind {POINT} /mnt/again; head -c 16M /dev/zero >{POINT}/large")
    assert 16 * MIB <= large.efs_written < 17 * MIB
    small = used_by(f"for n in {{1..32}}; do echo >{POINT}/small-$n; done")
    assert 32 * (32 + 4) << 10 <= small.efs_written < 32 * 48 << 10
    again = used_by(f"umount /mnt/again {POINT}; {mount}; cat {POINT}/large >/dev/null")
    assert 16 * MIB <= again.efs_read < 21 * MIB
    assert again.efs_written < MIB

    # As if the server were a node in another zone: its connection has just brought that file.
    assert again.between_zones == 0
    assert 16 * MIB < read(host, server, f"far={guests.SERVER}").between_zones < 40 * MIB
