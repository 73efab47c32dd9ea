"""What `init` writes for each kind of project, and what it says is lacking."""

import subprocess
import sys

import pytest

from clustertool.config.cluster_file import read_cluster
from clustertool.config.hydra.defaults import composed
from tests.support.init import ARGPARSE

MAIN = "\nif __name__ == '__main__': main()"
FIELDS = "class Optim:\n  lr: float = 0.1\nclass Args:\n  optim: Optim\n  batch_size: int = 8\n"


def test_a_hydra_project_is_swept_by_its_own_keys(init):
    sweep, lacks = init(
        {
            "src/train.py": "import hydra\n@hydra.main('../conf', config_name='t.yaml')\n"
            "def main(cfg): ..." + MAIN,
            "conf/t.yaml": "defaults: [_self_, {model: a}, {log: null}]\nlr: ${model.opt.lr}\n"
            "stop: {monitor: val/f1, mode: max}\ntest: {batch_size: 1}\ndata: {batch_size: 8}",
            "conf/model/a.yaml": "sched: {lr: 5}\nopt: {lr: 1e-2}",
        }
    )
    command = "python src/train.py model.opt.lr={{lr}} data.batch_size={{batch_size}}"
    assert (sweep.plan.command.text, lacks) == (command, {})
    assert (sweep.plan.metric.name, sweep.plan.metric.goal) == ("val/f1", "maximize")
    assert {one["lr"].text for one in sweep.space.combinations()} == {"0.003", "0.01", "0.03"}


def test_config_groups_land_in_their_packages(project):
    files = {
        "c": "defaults: [base, {a: x}, {b@here.too: x}, {g: x}, {must: '???'}, _self_]\nown: 2",
        "base": "own: 1\nloop: &a {x: 1}",
        "a/x": "defaults: [shared, {inner: y}, {/b: x}]\nk: 1",
        "a/shared": "s: 1",
        "a/inner/y": "i: 1",
        "b/x": "v: 1",
        "g/x": "# a comment\n# @package _global_\ntop: 1\nhydra: {run: 1}",
    }
    for name, text in files.items():
        project.write(f"{name}.yaml", text)
    ones = dict.fromkeys(["loop.x", "a.s", "a.inner.i", "a.b.v", "a.k", "here.too.v", "top"], 1)
    assert composed(project.folder, "c") == ones | {"own": 2, "must": "???"}


@pytest.mark.parametrize("text", ["defaults: [c]", "a: &a {b: *a}", "[", "defaults: [{}, [1], 3]"])
def test_a_config_that_hydra_would_refuse_ends_in_no_error(project, text):
    project.write("c.yaml", text)
    assert "lr" not in composed(project.folder, "c")


@pytest.mark.parametrize(
    ("files", "command", "lack"),
    [
        ({"train.py": ARGPARSE}, "python train.py --lr {{lr}}", "also needs: --data."),
        (
            {"train.py": "import opts\nprint(opts.a)", "opts.py": ARGPARSE},
            "python train.py --lr {{lr}}",
            "--data",
        ),
        (
            {"train.py": FIELDS + "tyro.cli(Args)"},
            "python train.py --optim.lr {{lr}} --batch-size {{batch_size}}",
            "",
        ),
        (
            {"train.py": "from fire import Fire\ndef go(data, base_lr=1): ...\nFire(go)"},
            "python train.py --base_lr {{lr}}",
            "--data",
        ),
        (
            {
                "train.py": FIELDS
                + "cs.store(name='c', node=Args)\n@hydra.main(None, 'c')\ndef f(): 1"
            },
            "python train.py optim.lr={{lr}} batch_size={{batch_size}}",
            "",
        ),
        (
            {
                "run.py": "class A:\n  model: str = field(metadata={})\n  train_file: str = None\n"
                "HfArgumentParser((A, TrainingArguments))\nif args.do_train: 1"
            },
            "python run.py --learning_rate {{lr}} --per_device_train_batch_size {{batch_size}} "
            "--output_dir {{checkpoint_dir}} --do_train",
            "needs: --model. Name its data with --train_file.",
        ),
        (
            {
                "main.py": "import train\nflags.DEFINE_string('workdir', None, '')\n"
                "DEFINE_config_file('config')\nflags.mark_flags_as_required(['workdir'])" + MAIN,
                "train.py": "def step(): jax.value_and_grad(f)",
                "configs/default.py": "def get_config():\n  config.learning_rate = 0.1",
            },
            "python main.py --config=configs/default.py --config.learning_rate={{lr}} "
            "--workdir={{checkpoint_dir}}",
            "",
        ),
        (
            {"train.py": "lr = 1e-3\nexec(open('configurator.py').read())"},
            "python train.py --lr={{lr}}",
            "",
        ),
        (
            {
                "src/pkg/train.py": "from pkg import net\n" + ARGPARSE,
                "uv.lock": "",
                "pyproject.toml": "[build-system]",
            },
            "uv run python -m pkg.train --lr {{lr}}",
            "--data",
        ),
        ({"train.py": "p.add_argument('--seed')"}, "python train.py --seed {{seed}}", ""),
        (
            {"train.py": "p.add_argument('--lr'); p.add_argument('--data-dir', default='/nosuch')"},
            "python train.py --lr {{lr}}",
            "--data-dir: its default, /nosuch, is not here",
        ),
        (
            {"train.py": ARGPARSE, "run.sh": 'name=$1; shift; python train.py --data $name "$@"'},
            "bash run.sh ARGUMENT_1 --lr {{lr}}",
            "a value for ARGUMENT_1 (name)",
        ),
        (
            {"train.py": ARGPARSE, "run.sh": "for lr in 1 2; do python train.py --lr $lr; done"},
            "python train.py --lr {{lr}}",
            "--data",
        ),
        (
            {"train.py": ARGPARSE + "parser.add_argument('--save_dir', default='./data/models')"},
            "python train.py --lr {{lr}} --save_dir {{checkpoint_dir}}",
            "--data",
        ),
        ({"train.py": "print(1)"}, "python train.py", "No learning rate was found"),
    ],
)
def test_the_command_for_each_kind_of_script(init, files, command, lack):
    sweep, lacks = init(files)
    assert sweep.plan.command.text == command
    assert lack in lacks.get("command", "")
    assert ("command" in lacks) == bool(lack)


@pytest.mark.parametrize(
    "files",
    [
        {"train.sh": 'python train.py \\\n  --data d --lr 1 "$@" | cat'},
        {"train.sh": 'LR=${LR:-1}\npython "$(dirname "$0")/train.py" --data=d --lr "$LR"'},
        {"train.sh": 'NUM_PROC=$1\nshift\npython train.py --data d --lr 1 "$@"'},
        {"train.sh": "rate=${2:-1}\npython -m train --data ${1:-d} --lr=$rate"},
        {
            "train.py": "",
            "src/pkg/__init__.py": "",
            "src/pkg/train.py": "from . import *\n"
            + ARGPARSE.replace("0.1", "1").replace("True", "False"),
        },
    ],
)
def test_the_learning_rate_reaches_the_script(init, files):
    sweep, lacks = init({"train.py": ARGPARSE} | files)
    lines = [sweep.plan.command_line(setting, {}) for setting in sweep.space.combinations()]
    env = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
    printed = [subprocess.check_output(["bash", "-c", line], env=env) for line in lines]
    assert (list(map(float, printed)), "command" in lacks) == ([0.3, 1, 3], False)


@pytest.mark.parametrize("provider", ["local", "aws"])
def test_data_that_the_script_names_and_that_would_stay_home_is_listed(init, project, provider):
    source = "open('../data/a'); open('./datasets/a'); open('small_data/a'); open('no_data/a')"
    names = dict.fromkeys(["../data/a", "datasets/a", "small_data/a"], "")
    init({"train.py": source, ".gitignore": "datasets"} | names, provider)
    data = read_cluster(project.folder / "cluster.yaml").data
    assert {one.path: one.source for one in data} == {
        "../data": str(project.folder.parent / "data"),
        "datasets": str(project.folder / "datasets"),
    }


@pytest.mark.parametrize("provider", ["local", "ssh", "aws"])
def test_a_uv_project_is_installed_once_a_node(init, project, provider):
    init({"train.py": ARGPARSE, "uv.lock": ""}, provider)
    assert read_cluster(project.folder / "cluster.yaml").setup[-1].text == "uv sync"


@pytest.mark.parametrize(
    "newer",
    [
        'print(f"{names.get(1, "none")}" ?)',
        "def show(a):\n    b = {\n        a ? 1: 2\n        for a in b\n    }\n    return b",
        "@cache\ndef first<T>(\n    a: T,\n) -> T:\n\n    return a",
        "if a ? b:\n    c()\nelse:\n    d()\nkind Pair = int",
        "try:\n    import absent\nexcept? A:\n    pass",
    ],
)
def test_syntax_of_a_newer_python_hides_only_its_own_statement(init, newer):
    sweep, _ = init({"train.py": f"{newer}\n{ARGPARSE}\n{newer}\nprint(f'val_loss={{a}}')"})
    assert sweep.plan.command.text == "python train.py --lr {{lr}}"
    assert sweep.plan.metric.name == "val_loss"


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("wandb.log({'train_loss': a, 'val_loss': b}, step=1)", "val_loss"),
        ("def f(): return {'val/loss': a}\nrun.log({'train/loss': b} | f())", "val/loss"),
        ("self.log_dict({'val_acc': a})\nsave({'best_val_loss': b})", "val_acc"),
        ("if args.track:\n  wandb.log({'val/loss': a})\nprint(f'loss={a}')", "loss"),
    ],
)
def test_the_metric_may_be_a_key_of_a_logged_dict(init, source, name):
    sweep, _ = init({"train.py": ARGPARSE + source})
    assert sweep.plan.metric.name == name


def test_a_script_that_reads_from_its_own_folder_is_run_there(init):
    source = "from pkg import load\n" + ARGPARSE.replace("True", "False")
    files = {"pkg/train.py": source, "pkg/load.py": "open('../data/a')", "pkg/__init__.py": ""}
    sweep, _ = init(files | {"data/a": ""})
    line = sweep.plan.command_line(next(iter(sweep.space.combinations())), {})
    env = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
    assert subprocess.check_output(["bash", "-c", line], env=env) == b"0.03\n"


def test_the_script_that_most_shell_scripts_run_is_preferred(init):
    files = {f"scripts/{name}.sh": "python -u run_long.py --lr 1" for name in "abc"}
    files |= {"run_long.py": ARGPARSE, "baseline/fit.py": ARGPARSE + "loss.backward()" + MAIN}
    sweep, _ = init(files)
    assert sweep.plan.command.text == "python run_long.py --lr {{lr}}"
