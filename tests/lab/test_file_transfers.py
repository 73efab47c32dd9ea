"""put, get, sync, forward and ssh, against real OpenSSH servers."""

import os
import shutil
import subprocess
import urllib.request

from clustertool.nodes.ship import blobs
from tests.support.helpers import Terminal, wait_until

AWKWARD = "it's a $(file) é.txt"


def test_put_names_a_file_or_fills_a_folder_as_scp_does(lab, project):
    first, second = lab.start(2)
    project.on(lab)
    project.write(f"tree/deep/{AWKWARD}", "one").chmod(0o755)
    project.fab("put", "--local", f"tree/deep/{AWKWARD}", "--remote", "new/renamed")
    project.fab("put", "--local", "tree", "--hosts", "node2")
    project.write("tree/more", "two")
    project.fab("put", "--local", "tree", "--hosts", "node2")
    assert (first.home / "new/renamed").read_text() == "one"
    assert os.access(second.home / "tree/deep" / AWKWARD, os.X_OK)
    assert sorted(os.listdir(second.home / "tree")) == ["deep", "more"]
    assert sorted(os.listdir(first.home)) == [".ssh", "new"]


def test_put_reports_a_place_that_cannot_be_written(lab, project):
    lab.start()
    project.on(lab)
    done = project.fab("put", "--local", "waiter.py", "--remote", "/usr/", expect=1)
    assert "node1: " in done.stderr
    assert "Permission denied" in done.stderr


def test_get_fills_a_folder_a_node_and_reports_where_the_file_is_missing(lab, project):
    hosts = lab.start(3)
    project.on(lab)
    for host in hosts[:2]:
        host.run("mkdir logs; hostname > logs/a; ln logs/a logs/same; ln -s ../logs/a logs/link")
    done = project.fab("get", "--remote", "~/logs/", "--local", "out", expect=1)
    for name in ("a", "same", "link"):
        assert (project.folder / "out/node2/logs" / name).read_text() == "node2\n"
    assert "node3: " in done.stderr
    assert "No such file" in done.stderr


def test_sync_sends_only_changes_and_deletes_only_what_it_sent(lab, project):
    (host,) = lab.start()
    cluster = project.on(lab)
    project.write(".gitignore", "*.bin\n")
    project.write("weights.bin", "big")
    project.write("pkg/old.py", "old")
    project.write("pkg/edited.py", "mine")

    def sync():
        (result,) = cluster.sync()
        return result.value.files, result.value.removed

    assert sync() == (6, 0)
    assert sync() == (0, 0)
    cluster.run("cd {{workdir}}; echo made > pkg/made-here; echo theirs > pkg/edited.py")
    (project.folder / "pkg/old.py").unlink()
    project.write("waiter.py", "changed")
    os.utime(project.folder / "fabfile.py")
    assert sync() == (2, 1)
    (result,) = cluster.run("cd {{workdir}}; ls . pkg; cat pkg/edited.py waiter.py")
    assert result.stdout.split() == [
        *(".:", "cluster.yaml", "fabfile.py", "pkg", "waiter.py"),
        *("pkg:", "edited.py", "made-here", "minechanged"),
    ]
    assert (host.home / ".clustertool").stat().st_mode & 0o077 == 0


def test_sync_refuses_gigabytes_and_names_them(lab, project):
    (host,) = lab.start()
    project.on(lab)
    os.truncate(project.write("runs/old/model.pt", ""), 3_000_000_000)
    assert "3.0 GB  runs/old/model.pt" in project.fab("sync", expect=2).stderr
    assert host.logins() == 0


def test_forward_reaches_a_port_on_the_nodes_loopback(lab, project):
    _, host = lab.start(2)
    host.run("echo served > page")
    host.spawn("python3 -m http.server --bind 127.0.0.1 6006")
    wait_until(lambda: host.run("nc -z 127.0.0.1 6006 && echo open; true"))
    project.on(lab)
    terminal = Terminal("forward", "--port", "6006", "--hosts", "node2")
    terminal.expect("http://127.0.0.1:6006 leads")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(3):
        assert direct.open("http://127.0.0.1:6006/page", timeout=30).read() == b"served\n"
    terminal.type("\x03")
    assert terminal.exit_status() == 130


def test_ssh_opens_a_shell_and_passes_on_its_exit_status(lab, project):
    lab.start(2)
    project.on(lab).run("true")
    terminal = Terminal("ssh", "--hosts", "node2")
    terminal.expect(r"\$ ")
    terminal.type("echo on-$(hostname); exit 7\n")
    assert terminal.exit_status() == 7
    assert "on-node2" in terminal.text


def test_a_small_change_reaches_a_launched_cluster_with_no_login(lab, project, monkeypatch):
    monkeypatch.setattr(blobs, "SETTLED_NS", 0)  # so that even new files are not read twice
    first, second = lab.start(2)
    (twin,) = lab.start(home=first)
    for name in ("was_file", "was_folder/a", "kept/old", "same_size"):
        project.write(name, "one")
    project.on(lab).launch()
    logins = [host.logins() for host in lab.hosts]

    def sync(hosts="all"):
        with project.load() as cluster:
            return [(r.value.files, r.value.removed) for r in cluster.sync(hosts)]

    def differences(host):
        (code,) = host.home.glob(".clustertool/*/code")
        compare = ["diff", "-rq", "--no-dereference", project.folder, code]
        return subprocess.run(compare, capture_output=True, text=True).stdout.splitlines()

    second.run("cd .clustertool/*/code; echo made > kept/made-here")
    (project.folder / "was_file").unlink()
    shutil.rmtree(project.folder / "was_folder")
    (project.folder / "kept/old").unlink()
    project.write("was_file/b", "two")
    project.write("was_folder", "").chmod(0o755)
    (project.folder / "link").symlink_to("waiter.py")
    times = os.stat("same_size")
    os.utime(project.write("same_size", "two"), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert sorted(sync()) == [(0, 0), (3, 3), (3, 3)]
    assert differences(twin) == []
    assert [line.rpartition(" ")[2] for line in differences(second)] == ["made-here"]
    assert second.run("stat -c %a .clustertool/*/code/was_folder") == "755\n"
    project.write("waiter.py", "changed")
    assert sync("node1") == [(1, 0)]
    assert [host.logins() for host in lab.hosts] == logins

    # One node has missed a change, and the other's copy has been tampered with.
    project.write("fabfile.py", "changed too")
    first.run("cd .clustertool/*/code; rm was_file/b; echo theirs > same_size")
    assert sync("node1,node2") == [(3, 0), (2, 0)]
    assert (differences(first), len(differences(second))) == ([], 1)
    second.run("cd .clustertool/*/code; rm link")
    assert sync() == [(0, 0)] * 3
    assert len(differences(second)) == 1
