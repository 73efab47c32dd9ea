"""Lists, flags and Hydra's quoting, checked by what a program gets from real bash."""

import argparse
import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clustertool import InputError
from clustertool.config.hydra.programs import hydra_programs
from clustertool.config.sweep_file import for_workdir, read_sweep

HYDRA = "import hydra\n@hydra.main(config_path=None)\ndef main(cfg): ...\n"
CHECKPOINT = "/my rúns/a,b/epoch=3-step=100.ckpt"
# Stands for the interpreter: prints the arguments after the script's name.
PRINTER = r"""python() { shift; printf '%s\0' "$@"; }; """


def arguments(config, folder, checkpoint=None):
    """Of each trial. The line that --dry-run shows must give the same."""
    plan, found = for_workdir(config, folder).plan, []
    paths = {"CLUSTERTOOL_CHECKPOINT": checkpoint or "", "CLUSTERTOOL_TRIAL_DIR": "/a b"}
    for setting in config.space.combinations():
        fresh, resumed, variables = plan.scripts(setting)
        runs = [(resumed, variables)] if checkpoint else [(fresh, variables)]
        runs += [] if checkpoint else [(plan.command_line(setting, {}), {})]
        outputs = {
            subprocess.check_output(
                ["bash", "-c", PRINTER + script], env=os.environ | env | paths, cwd=folder
            )
            for script, env in runs
        }
        assert len(outputs) == 1
        found.append(outputs.pop().decode().split("\0")[:-1])
    return found


@pytest.fixture
def passed(tmp_path):
    def run(words, parameters="{}", source="", checkpoint=None, overrides="", **keys):
        (tmp_path / "t.py").write_text(source)
        keys |= {"command": f"python t.py {words}"}
        lines = [f"{key}: {json.dumps(value)}" for key, value in keys.items()]
        (tmp_path / "s.yaml").write_text("\n".join([*lines, f"parameters: {parameters}"]))
        return arguments(read_sweep(tmp_path / "s.yaml", overrides), tmp_path, checkpoint)

    return run


@pytest.mark.parametrize(
    "words",
    [
        "--lr {{lr}} --sizes {{sizes...}} {{amp?--amp}} {{cuda?--cuda:--no-cuda}}",
        "{{flags}} {{cuda ? --cuda : --no-cuda}}",
        "{{args}} --sizes {{sizes...}} {{amp?--amp}} {{cuda?:--no-cuda}}",
    ],
)
def test_argparse_gets_lists_and_flags(passed, words):
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr")
    parser.add_argument("--sizes", nargs="+", type=int)
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--cuda", action=argparse.BooleanOptionalAction, default=True)
    parameters = "{lr: 1e-2, sizes: [[64, 32], [8]], amp: [true, false], cuda: [true, false]}"
    assert [vars(parser.parse_args(one)) for one in passed(words, parameters)] == [
        {"lr": "1e-2", "sizes": sizes, "amp": amp, "cuda": cuda}
        for sizes in ([64, 32], [8])
        for amp in (True, False)
        for cuda in (True, False)
    ]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (
            "[1e-2, 0.10, 007, 'a, b', c d, '', true]",
            ["1e-2", "0.10", "007", "a, b", "c d", "", "true"],
        ),
        ("[[1, 2], 3]", ["[1, 2]", "3"]),
        ("[]", []),
        ("null", []),
        ("5", ["5"]),
        ("\"64 'a b' $HOME *\"", ["64", "a b", "$HOME", "*"]),
        ("\"[64, 'a, b']\"", ["64", "a, b"]),
    ],
)
def test_the_words_of_a_value(passed, value, words):
    assert passed("go {{v...}}", f"{{v: [{value}]}}") == [["go", *words]]


def test_the_forms_take_values_from_the_command_line_and_from_tables(passed, tmp_path):
    assert passed("{{flags}}", overrides="v=[1e-2,b] on=true off=false none=null") == [
        ["--v", "1e-2", "b", "--on"]
    ]
    (tmp_path / "rows.csv").write_text('v,on\n1 2,TRUE\n"[3,4]",0\n')
    rows = passed("{{v...}} {{on?-x}}", trials="rows.csv")
    assert rows == [["1", "2", "-x"], ["3", "4"]]


@given(st.lists(st.text(st.sampled_from("a é*?'\"`$(){}[]\\;&|<>#!~\n,"), max_size=6), max_size=3))
def test_a_member_never_becomes_shell_text(tmp_path_factory, members):
    folder = tmp_path_factory.mktemp("bash")
    sweep = {"command": "python t.py go {{v...}}", "parameters": {"v": [members]}}
    assert arguments(read_sweep(sweep), folder) == [["go", *members]]
    assert not os.listdir(folder)


def test_the_older_forms_keep_their_meaning(passed):
    words = passed("{{v}} {{on}} {{args}} {{flags}}", "{v: [[1, 2]], on: false, flags: x}")
    assert words == [["[1, 2]", "false", "--v=[1, 2]", "--on=false", "--flags=x", "x"]]


@pytest.mark.parametrize(
    ("words", "value", "reason"),
    [
        ("{{v?--on}}", "[true, maybe]", "cannot be `maybe`"),
        ("{{v?--on}}", "{min: 0, max: 1}", "List [true, false]"),
        ("--v={{v...}}", "1", "Put spaces around it"),
        ("'{{v...}}'", "1", "out of the quotes"),
        ("{{trial...}}", "1", "is no parameter"),
        ("{{w?--on}}", "1", "is unknown"),
        ("{{flags}}", f"[{[1] * 1001}]", "more than 1,000 members"),
    ],
)
def test_a_form_that_cannot_work_is_refused(passed, words, value, reason):
    with pytest.raises(InputError) as refusal:
        passed(words, f"{{v: {value}}}")
    assert reason in str(refusal.value)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("ckpt_path={{checkpoint}}", 'ckpt_path="@"'),
        ('"++a.b={{checkpoint}}"', '++a.b="@"'),
        ("'a={{checkpoint}}/x'", 'a="@/x"'),
        ('a="$CLUSTERTOOL_CHECKPOINT"', 'a="@"'),
        ("a=[{{checkpoint}},b]", 'a=["@",b]'),
        ("'a={p: {{checkpoint}} }'", 'a={p: "@" }'),
        ("a=\"'{{checkpoint}}'\"", "a='@'"),
        ("--resume={{checkpoint}}", "--resume=@"),
    ],
)
def test_a_checkpoint_is_quoted_for_hydra_once(passed, written, expected):
    words = passed("", source=HYDRA, checkpoint=CHECKPOINT, resume_args=written)
    assert words == [[expected.replace("@", CHECKPOINT)]]


def test_a_quote_in_a_path_is_escaped(passed):
    words = passed("", source=HYDRA, checkpoint='/a"b', resume_args="k={{checkpoint}}")
    assert words == [[r'k="/a\"b"']]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((v, v) for v in ("1e-2", "a b", "true", "null", "/a/b:c")),
        *((json.dumps(v), v) for v in ("[1, 2]", "'a,b'", r"a\,b", "${x}/y", "int(3.5)", "")),
        ("[a, {b: 1}]", "[a, {b: 1}]"),
        *((json.dumps(v), f'"{v}"') for v in ("a,b", "k=v", "café", "f(x)", " a", "it's", "{x}")),
        (json.dumps('say "a"\\'), r'"say \"a\"\\"'),
        ("[é, ~, 1]", '["é",null,1]'),
        ('{"a b": "c"}', r'{a\ b:"c"}'),
        ("~", "null"),
    ],
)
def test_a_value_is_quoted_only_if_hydra_would_not_take_it(passed, value, expected):
    words = passed("k={{v}} {{overrides}}", f"{{v: [{value}]}}", HYDRA)
    assert words == [[f"k={expected}", f"v={expected}"]]


def test_a_value_of_several_parts_is_quoted_as_a_whole(passed):
    words = passed("n=lr={{a}}_{{b}} out={{trial_dir}}/x m=x{{a}}", "{a: 1, b: 'q\"'}", HYDRA)
    assert words == [[r'n="lr=1_q\""', 'out="/a b/x"', "m=x1"]]


def test_a_multirun_keeps_its_commas(passed):
    assert passed("-m k={{v}} j={{w}}", "{v: 'a,b', w: 'a=b'}", HYDRA) == [
        ["-m", "k=a,b", 'j="a=b"']
    ]


@pytest.mark.parametrize(
    "source",
    [
        "import sys\nprint(dict(word.split('=', 1) for word in sys.argv[1:]))  # no hydra.main()",
        "import hydra, omegaconf\nhydra.utils.instantiate(omegaconf.OmegaConf.from_cli())",
        "from sacred import Experiment",
    ],
)
def test_other_programs_get_values_as_they_are(passed, source):
    words = passed(
        "{{overrides}}", "{v: 'a,b'}", source, CHECKPOINT, resume_args="k={{checkpoint}}"
    )
    assert words == [["v=a,b", f"k={CHECKPOINT}"]]


def test_only_the_arguments_of_the_hydra_program_are_quoted(passed):
    words = "2>&1 \\\n k={{v}} >&1; export A={{v}}; B={{v}} python t.py $A; python other.py k={{v}}"
    assert passed(words, "{v: 'a,b'}", HYDRA) == [['k="a,b"', "a,b", "k=a,b"]]


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("PYTHONPATH=. env A={{v}} python -u src/pkg/train.py", "src/pkg/train.py"),
        ("cd src/pkg && uv run train.py", "train.py"),
        ("torchrun --nproc-per-node 2 -m pkg.train", "pkg.train"),
        ("python src/pkg/thin.py", "src/pkg/thin.py"),
        ("python src/pkg/{{task}}in.py", "src/pkg/{{task}}in.py"),
        ("python aliased.py", "aliased.py"),
        ("uv run fit", "fit"),
        ("bash run.sh", "run.sh"),
        ("./run.sh", "./run.sh"),
        ("bash line.sh", "line.sh"),
        ("python -m installed.main +trainer.x=1", "python"),
        ("fairseq-hydra-train", "fairseq-hydra-train"),
        ("installed --config-name a", "installed"),
        ("python -m installed.main", None),
        ("python own.py --config-path a", None),
        ("bash closed.sh", None),
        ("make train", None),
        ("python own.py src/pkg/train.py", None),
    ],
)
def test_which_programs_are_hydras(tmp_path, command, program):
    files = {
        "src/pkg/train.py": HYDRA,
        "src/pkg/thin.py": "from train import main\nmain()",
        "aliased.py": "from hydra import main as entry\nentry()(print)()",
        "own.py": "import sys\nfrom src.pkg import train\nprint(sys.argv)",
        "pyproject.toml": '[project.scripts]\nfit = "pkg.train:main"',
        "run.sh": '# it\'s a wrapper\ncd "$(dirname "$0")"\npython "$PWD/src/pkg/train.py" "$@"',
        "line.sh": 'python src/pkg/train.py "$@"',
        "closed.sh": "python src/pkg/train.py",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hydra_programs([command + " k={{v}}"], tmp_path) == ((program,) if program else ())
