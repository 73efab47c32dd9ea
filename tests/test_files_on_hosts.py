"""put, get, sync, forward and ssh, against real OpenSSH servers."""

import os
import urllib.request

from tests.helpers import Terminal, wait_until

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
