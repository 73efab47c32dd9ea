"""Ways to damage a store, and a sweep that counts its runs."""

import contextlib
import sqlite3

PAGE = 4096


def spoil_a_record(path):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE trials SET record = '{\"swe'")


def spoil_a_page(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'trials'").fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * PAGE)
        file.write(b"\xff" * PAGE)


DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: 3 * PAGE + 100]),
    "garbage": lambda path: path.write_bytes(b"garbage" * 5000),
    "zero bytes": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
    "a bad page": spoil_a_page,
    "a bad record": spoil_a_record,
}


def counting_sweep(project, starts, gates):
    """Trials 0 and 1 finish at once, and the others wait."""
    wait = f"[ {{{{n}}}} -lt 2 ] || python3 waiter.py {gates}"
    command = f"echo {{{{n}}}} >> {starts}; echo step=1 loss=9; {wait}; echo step=2 loss={{{{n}}}}"
    metric = {"name": "loss", "goal": "minimize"}
    keys = {"command": command, "parameters": {"n": [0, 1, 2, 3]}, "metric": metric}
    return project.write("grid-search.yaml", keys)


def check_ran_once(cluster, starts):
    results = cluster.sweep().wait()
    assert [(r.state, r.metrics["loss"]) for r in results] == [("succeeded", n) for n in range(4)]
    assert [len(curve.points) >= 2 for curve in cluster.sweep().curves()] == [True] * 4
    assert sorted(starts.read_text().split()) == list("0123")
