"""`init`, and what is read from a script's source."""

import subprocess

from clustertool.config.cluster_file import read_cluster
from tests.support.init import PROGRAM, SCRIPT


def test_from_a_bare_script_to_its_ranking_with_no_edit(project):
    (project.folder / "fabfile.py").unlink()
    project.write("src/my train: #1.py", SCRIPT)
    assert "Next: clustertool doctor" in subprocess.check_output([PROGRAM, "init"], text=True)
    assert project.fab("doctor").stdout.endswith("Next: fab run-grid-search\n")
    assert not project.state.exists()
    ranking = project.json("run-grid-search")
    assert (len(ranking), ranking[0]["params"]) == (3, {"lr": 0.3, "batch_size": 1})


def test_nothing_is_overwritten_and_bad_flags_write_nothing(project):
    project.write("fabfile.py", "from clustertool.tasks import *  # mine\n")
    for flags in (
        ["--provider", "gcp"],
        ["--hosts", "a,a"],
        ["--script", "no.py"],
        ["--hosts", ""],
    ):
        assert flags[0] in project.fab("init", *flags, expect=2).stderr or flags[1] == "a,a"
    assert sorted(path.name for path in project.folder.iterdir()) == ["fabfile.py", "waiter.py"]
    (project.folder / "grid-search.yaml").symlink_to("elsewhere")
    printed = project.fab("init", "--hosts", "gpu[1-2,4],me@box:22").stdout
    assert printed.count("Kept") == 2
    assert "uncomment `supervisor: master`" in printed
    assert len(read_cluster(project.folder / "cluster.yaml").hosts) == 4
    assert "# mine" in (project.folder / "fabfile.py").read_text()
    assert not (project.folder / "elsewhere").exists()
