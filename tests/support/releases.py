"""The released clustertool, taken from the repository's history."""

import contextlib
import os
import re
import sqlite3
import subprocess

from tests.support.helpers import FAB, ROOT, said, wait_until_started

RELEASED = "3d6d1d923fadef0870100356d4fc2612a4846836"
RECORDED = sorted(path for path in (ROOT / "tests/data/releases").iterdir() if path.is_dir())


class Release:
    def __init__(self, folder, commit=RELEASED):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        parts = ("clustertool", "remote", "configs", "pyproject.toml")
        archive = subprocess.run(
            ["git", "-C", ROOT, "archive", commit, *parts], capture_output=True
        )
        assert archive.stdout, f"{archive.stderr.decode()}In a shallow clone: git fetch --unshallow"
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        self._write_metadata()

    def fab(self, *words, expect=0):
        """Returns all that it printed."""
        done = subprocess.run(
            [FAB, *words],
            env=os.environ | {"PYTHONPATH": str(self.folder)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == expect, done.stdout + done.stderr
        return said(done)

    def _write_metadata(self):
        """So that it gives a master its own dependencies, and not today's."""
        project = (self.folder / "pyproject.toml").read_text()

        def listed(key):
            return re.findall(r'"(.*?)"', re.search(rf"(?ms)^{key} = \[(.*?)\]$", project)[1])

        needed = [*listed("dependencies"), *(f"{n}; extra == 'search'" for n in listed("search"))]
        lines = ["Name: clustertool", "Version: 0", *(f"Requires-Dist: {n}" for n in needed)]
        (self.folder / "clustertool-0.dist-info").mkdir()
        (self.folder / "clustertool-0.dist-info/METADATA").write_text("\n".join(lines))


def load_sql(dump, path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(dump.read_text())
    return path


def start_sweep(release, project, sweep):
    """Of four trials, on a cluster with two slots."""
    project.write("grid-search.yaml", sweep)
    release.fab("launch", "--yes")
    release.fab("run-grid-search", "--detach")
    wait_until_started(project.load().sweep(), 2)


def look_and_cancel_one(project):
    """What today's code can do with the released supervisor, after `start_sweep`."""
    assert "2 running" in said(project.fab("status"))
    rows = project.json("results")
    assert sorted(row["state"] for row in rows) == ["queued", "queued", "running", "running"]
    project.fab("cancel", "--trial", next(row for row in rows if row["state"] == "queued")["trial"])
    printed = said(project.fab("run-command", "--command", "echo answer=$((6 * 7))"))
    assert "answer=42" in printed


def outcomes(results):
    return sorted((str(one.state), one.attempts, one.metrics.get("score")) for one in results)
