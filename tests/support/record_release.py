"""`python -m tests.support.record_release COMMIT FOLDER` keeps what that release stores."""

import contextlib
import json
import os
import re
import shutil
import socket
import sqlite3
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cloud import why_unavailable
from tests.support import lab
from tests.support.helpers import Project, host_of, instance_of, storage_of, wait_until
from tests.support.releases import Release

LOSS = {"name": "loss", "goal": "minimize"}
# The trial with the lower rate saves and fails. It succeeds only if it is given that checkpoint.
GRID = {
    "name": "grid",
    "command": 'echo step=1 loss=9; if [ {{lr}} = 0.01 -a -z "$CLUSTERTOOL_CHECKPOINT" ]; then '
    "echo {} >{{checkpoint_dir}}/checkpoint-1.json; echo broken; exit 3; fi; "
    "echo step=2 loss={{lr}}",
    "metric": LOSS,
    "parameters": {"lr": [0.1, 0.01]},
}
GANG = {"name": "gang", "command": "echo world=$WORLD_SIZE", "nodes": 2}
SEARCH = {
    "name": "search",
    "command": "echo loss={{x}}",
    "method": "random",
    "run_cap": 2,
    "metric": LOSS,
    "parameters": {"x": {"min": 0.0, "max": 1.0}},
}


class Recorder:
    def __init__(self, commit, scratch, output):
        self._release = Release(scratch / "release", commit)
        self._scratch, self._output = scratch, output

    def on_local(self):
        project, state = self._project("local", provider="local", workers={"count": 1})
        self._run(project, GRID, expect=1)
        self._run(project, GANG)
        self._run(project, SEARCH)
        self._release.fab("shutdown", "--yes")
        self._keep("local/cluster.json", (state / "cluster.json").read_text())
        self._keep("local/store.sql", dump(state / "store.sqlite"))
        for grid in state.glob("local/nodes/*/.clustertool/test-*/sweeps/grid"):
            for path in grid.rglob("*"):
                if path.is_file() and not path.is_symlink() and "work" not in path.parts:
                    name = f"local/nodes/{grid.parents[3].name}/{path.relative_to(grid)}"
                    self._keep(name, path.read_text())

    def on_aws(self, cloud):
        """With a master that has followed a reclaimed one, since that stores the most."""
        project, state = self._project(
            "aws",
            provider="aws",
            aws={"region": "us-west-2", "image": "ubuntu"},
            master={"market": "spot"},
            workers={"count": 1},
            limits={"budget_usd": 5},
        )
        self._release.fab("launch", "--yes")
        self._run(project, GRID, expect=1)
        first = instance_of(cloud, "master")
        cloud.give_notice(first)
        wait_until(lambda: len(cloud.instances()) == 3)
        cloud.reclaim(first)
        master = host_of(cloud, "master")
        wait_until(lambda: master.run("ls ~/.clustertool/supervisor/orders.json; true"), 600)
        self._run(project, SEARCH)
        self._release.fab("status")

        for name in ("cluster.json", "aws.json", "aws/instances.json"):
            self._keep(f"aws/here/{name}", (state / name).read_text())
        for name in ("cluster.json", "orders.json", "instances.json", "summons.json"):
            self._keep(f"aws/master/{name}", master.run(f"cat ~/.clustertool/supervisor/{name}"))
        copy = shutil.copy(storage_of(cloud) / "supervisor/store.sqlite", self._scratch)
        self._keep("aws/backup.sql", dump(copy))
        (ledger,) = (name for name in cloud.leftovers()["parameters"] if name.endswith("/ledger"))
        stored = cloud.client("ssm").get_parameter(Name=ledger)["Parameter"]["Value"]
        self._keep("aws/ledger.json", stored)
        ec2 = cloud.client("ec2")
        groups = ec2.describe_security_groups()["SecurityGroups"]
        file_systems = cloud.client("efs").describe_file_systems()["FileSystems"]
        tags = {
            "instances": {one["InstanceId"]: one["Tags"] for one in cloud.instances()},
            "security_groups": {g["GroupName"]: g["Tags"] for g in groups if g.get("Tags")},
            "file_systems": {one["CreationToken"]: one["Tags"] for one in file_systems},
        }
        self._keep("aws/tags.json", json.dumps(tags))

    def _project(self, name, **keys):
        folder, home = self._scratch / name / "project", self._scratch / name / "state"
        folder.mkdir(parents=True)
        os.chdir(folder)
        os.environ["CLUSTERTOOL_HOME"] = str(home)
        project = Project(folder, home)
        (folder / "waiter.py").unlink()
        project.write("cluster.yaml", {"name": "test", **keys})
        return project, home / "clusters/test"

    def _run(self, project, sweep, expect=0):
        project.write("grid-search.yaml", sweep)
        self._release.fab("run-grid-search", expect=expect)

    def _keep(self, name, text):
        """Without the paths and the name of this machine."""
        text = re.sub(rf"{re.escape(str(self._scratch))}/(local|aws)", "/home/me", text)
        text = text.replace(sys.prefix, "/home/me/venv").replace(socket.gethostname(), "laptop")
        (self._output / name).parent.mkdir(parents=True, exist_ok=True)
        (self._output / name).write_text(text)


def dump(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        text = "\n".join([*db.iterdump(), f"PRAGMA user_version = {version};\n"])

    def readable(blob):
        return "CAST('{}' AS BLOB)".format(bytes.fromhex(blob[1]).decode().replace("'", "''"))

    return re.sub(r"\bX'([0-9A-F]+)'", readable, text)


def main(commit, output):
    if not os.environ.get(lab.INSIDE) and not lab.why_not_isolated():
        lab.run_isolated([sys.executable, "-m", __spec__.name, commit, output])
    if reason := why_unavailable():
        return reason

    from tests.cloud.account import Cloud
    from tests.cloud.server import Server

    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        recorder = Recorder(commit, Path(scratch), Path(output).absolute())
        with contextlib.closing(Cloud(Server(), Path(scratch, "cloud"), patch)) as cloud:
            recorder.on_local()
            recorder.on_aws(cloud)
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
