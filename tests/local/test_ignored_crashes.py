"""A Python that crashes where no exit status tells of it fails its trial, or puts it in doubt."""

from tests.support.helpers import said


def test_a_sweep_with_crashes_in_processes(project):
    project.local()
    project.write(
        "train.py",
        "import multiprocessing as mp, sys\n"
        "def train(n):\n    print(f'loss=0.{n}')\n    assert n > 2\n"
        "def tidy(): pass\n"
        "n = int(sys.argv[1])\n"
        "p = mp.get_context('fork').Process(target=train, args=[n])\n"
        "if n == 2:\n    p.start(); p.join(); tidy()\n"
        "else:\n    p.start(); p.join()\n",
    )
    sweep = "name: s\ncommand: python train.py {{n}}\nparameters: {n: [1, 2, 3]}\nmetric: "
    project.write("sweep.yaml", sweep + "{name: loss, goal: minimize}")
    ran = project.fab("run-grid-search", "--sweep", "sweep.yaml", expect=1)
    assert "no winner" in said(ran)
    assert "AssertionError at train.py, line 4" in said(ran)
    assert [row["state"] for row in project.json("results")] == ["failed", *["succeeded"] * 2]

    project.write("sweep.yaml", sweep + "{name: loss, goal: minimize, allow_crashes: true}")
    project.fab("metrics", "--sweep", "sweep.yaml", "--apply")
    assert [row["params"]["n"] for row in project.json("results")] == [2, 3, 1]
