"""What kill-python spares, with real signals on a lab host."""

from tests.support.helpers import ROOT, said, states, wait_until, wait_until_started

FORKS = "import os, time; os.fork(); time.sleep(999)"
ON_A_TERMINAL = """
import os, pty
for command in ("exec python3 -q", "exec python3 - </srv/train.py"):
    pid, terminal = pty.fork()
    if not pid:
        os.execlp("sh", "sh", "-c", command)
    os.set_inheritable(terminal, True)
os.execlp("sleep", "sleep", "999")
"""


def test_notebooks_are_spared_and_listed_unless_all(lab, project):
    (host,) = lab.start()
    (lab.shared / "train.py").write_text("import time; time.sleep(999)")
    (lab.shared / "terminal.py").write_text(ON_A_TERMINAL)
    (host.home / "ipykernel_launcher.py").write_text(FORKS)
    project.write(
        "ipykernel_launcher.py", "import time; print('started', flush=1); time.sleep(999)"
    )
    cluster = project.on(lab)
    sweep = cluster.submit({"command": "exec python3 -m ipykernel_launcher trial"})
    wait_until_started(sweep, 1)
    kernel = host.spawn("python3 -m ipykernel_launcher mine")
    host.spawn("python3 /srv/terminal.py")
    wait_until(lambda: len(host.runs("launcher mine")) == 2 and host.runs("python3 -q"))
    wait_until(lambda: "python3 -" in host.processes().values())
    kept = {*host.runs("launcher mine"), *host.runs("python3 -q")}
    gpus = (ROOT / "tests/data/nvidia-smi/h200-busy.csv").read_text()
    users = f"{gpus.split(', ')[1]}, {kernel}, python3, 500"
    answer = f"case $1 in --query-gpu*) echo '{gpus}';; *) echo '{users}';; esac"
    host.install("nvidia-smi", f"#!/bin/sh\n{answer}")

    (row,) = project.json("kill-all-python", "--dry-run")
    listed = {p["pid"]: (p["kind"], p["gpus"]) for p in row["processes"] if p["fate"] == "spared"}
    assert listed.keys() == kept
    assert sorted(listed.values()) == [("helper", []), ("notebook kernel", [0]), ("prompt", [])]
    words = said(project.fab("kill-python", "--hosts", "node1"))
    assert f"the spared notebook kernel (pid {kernel}) holds GPU 0" in words
    assert "add --all" in words
    assert kept <= host.processes().keys()
    assert "python3 -" not in host.processes().values()
    assert states(sweep) == ["killed"]

    full = "0, GPU-ab0, NVIDIA A100, 39000, 40960, 0"  # as in a container, with no process listed
    host.install("nvidia-smi", f"#!/bin/sh\ncase $1 in --query-gpu*) echo '{full}';; esac")
    assert "a spared process may hold GPU 0" in said(project.fab("kill-all-python"))

    project.fab("kill-all-python", "--all", "--trials-only", expect=2)
    assert "spared" not in said(project.fab("kill-all-python", "--all"))
    assert not kept & host.processes().keys()
