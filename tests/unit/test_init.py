"""`init`, and what is read from a script's source."""

import subprocess

import pytest

from clustertool.api.init.files import plan_files, write_new
from clustertool.api.init.guess import guess_script
from clustertool.config.cluster_file import find_cluster, read_cluster
from clustertool.config.providers import provider_names
from clustertool.config.script import PythonCall, find_script, imports_of, python_call, source_files
from clustertool.config.sweep_file import read_sweep
from clustertool.store.cluster_state import StateFolder
from tests.support.init import PROGRAM, SCRIPT


def written(folder, provider=None, hosts=None, script=None):
    start = plan_files(folder / "cluster.yaml", provider, hosts, script, None)
    assert all(write_new(path, text) for path, text in start.files.items())
    return start


@pytest.mark.parametrize("provider", provider_names())
def test_the_files_load_as_written_and_with_their_suggestions_taken(project, provider):
    project.write("train.py", SCRIPT)
    (project.folder / "fabfile.py").unlink()
    written(project.folder, provider)
    cluster, sweep = project.folder / "cluster.yaml", project.folder / "grid-search.yaml"
    for _ in range(2):
        assert (read_cluster(cluster).provider, read_sweep(sweep).space.size) == (provider, 3)
        for path in (cluster, sweep):
            lines = path.read_text().splitlines()
            assert len(lines) <= 14
            keys = [
                n.replace("# ", "", 1) if n.lstrip()[2:3].islower() and n.lstrip()[0] == "#" else n
                for n in lines
            ]
            path.write_text("\n".join(keys))
    assert read_sweep(sweep).plan.resuming.command
    assert read_cluster(cluster).asks_for_master == (provider in ("ssh", "slurm"))


def test_no_two_files_get_one_name_and_so_each_others_sweeps(project):
    names = set()
    for name in ("a/exp/cluster.yaml", "b/exp/cluster.yaml", "b/exp/other.yaml"):
        file = project.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        write_new(file, plan_files(file, None, None, None, None).files[file])
        names.add(read_cluster(file).name)
    assert [name[:4] for name in names] == ["exp-"] * 3


def test_what_was_in_use_before_init_stays_in_use(project):
    before = find_cluster(None)
    StateFolder.of(before.name).read_or_create(before)
    (project.folder / "fabfile.py").unlink()
    project.write("fabfile/__init__.py", "")
    project.write("configs/grid-search.yaml", {"command": "true"})
    assert subprocess.check_output([PROGRAM, "init"], text=True).count("would hide") == 2
    assert not [n for n in ("fabfile.py", "grid-search.yaml") if (project.folder / n).exists()]
    assert read_cluster(project.folder / "cluster.yaml").name == before.name


def test_the_script_is_guessed_and_what_is_unknown_is_left_to_edit(project):
    (project.folder / "fabfile.py").unlink()
    for name in ("model.py", "tests/train.py", "test_train.py"):
        project.write(name, "x = 1")
    assert guess_script(project.folder, source_files(project.folder)) is None
    project.write("main.py", "@hydra.main()\ndef go(): pass\nif __name__ == '__main__': go()")
    start = written(project.folder, "ssh")
    assert list(map(list, start.to_edit.values())) == [["hosts"], ["command", "metric"]]
    assert read_sweep("grid-search.yaml").plan.command.text == "python main.py"


def test_the_metric_is_a_validation_one_under_the_name_that_nodes_will_read(project):
    project.write(
        "train.py",
        """
        print("loss:", loss)
        print("| test loss %5.2f" % loss)
        log.info("| epoch {:3d} | valid loss {:5.2f}".format(epoch, loss))
        """,
    )
    start = plan_files(project.folder / "cluster.yaml", None, None, None, None)
    assert "\nmetric: {name: valid loss, goal: minimize}" in "".join(start.files.values())


@pytest.mark.parametrize(
    ("command", "call"),
    [
        ("A=1 python3 -u 'my t.py' --lr {{lr}} | tee x", PythonCall("python3", "my t.py")),
        (
            "cd src && /opt/bin/python -m pkg.train a.py",
            PythonCall("/opt/bin/python", "pkg.train", True),
        ),
        ("echo hi\ntorchrun --nproc-per-node 2 \\\n t.py", PythonCall("", "t.py")),
        ("python -m torch.distributed.run t.py", PythonCall("python", "t.py")),
        ("python {{model}}.py", PythonCall("python")),
        ("source v/bin/activate; python t.py", None),
        ("PYTHONPATH=/lib python t.py", None),
        ("uv run python t.py", None),
        ("bash run.sh 'open", None),
    ],
)
def test_how_a_command_starts_python(command, call):
    assert python_call(command) == call


def test_imports_are_followed_through_the_workdir_but_not_into_try_or_if(project):
    sources = {
        "src/t.py": "import os.path, util\nfrom pkg import net\ntry: import apex\nexcept: pass\n"
        "if x: import wandb\ndef f(): import late\nif __name__ == '__main__': import fire",
        "src/util.py": "import yaml",
        "pkg/net.py": "from . import blocks\nfrom torch import nn",
        "pkg/blocks.py": "import einops, pkg.net",
        "unused.py": "import jax",
    }
    for name, text in sources.items():
        project.write(name, text)
    needs = imports_of(
        find_script(PythonCall("python", "./t.py"), sources), project.folder, sources
    )
    assert sorted(needs.required) == ["einops", "fire", "os", "torch", "yaml"]
    assert (needs.required["einops"], needs.possible) == ("pkg/blocks.py", {"late": "src/t.py"})


def test_the_metric_is_never_pinned_to_the_series_of_training(project):
    script = """
        for epoch in range(3):
            print(f"Train: {epoch} Loss: {loss:.3f}")
            print(f"{prefix} Loss: {loss:.3f}")
    """
    project.write("train.py", script)
    start = plan_files(project.folder / "cluster.yaml", None, None, None, None)
    assert "\nmetric: {name: Loss, goal: minimize}" in "".join(start.files.values())
