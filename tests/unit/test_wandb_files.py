"""Weights & Biases sweep files. What is expected here is what W&B's own code gives."""

import json
import math
import os
import subprocess
import sys

import msgspec
import pytest
from msgspec import structs

from clustertool import InputError
from clustertool.config.sweep_file import Flags, read_sweep
from clustertool.model.plan import SweepPlan
from clustertool.model.search_method import Beta, Choice, EarlyStopping, Normal, Uniform
from clustertool.model.space import Value, texts, typed

METRIC = "metric: {name: loss, goal: minimize}\n"
SHOW = """
import json, sys
print(json.dumps([open(a).read() if a.endswith("args.json") else a for a in sys.argv[1:]]))
"""


@pytest.fixture
def read(project):
    def read(text, overrides="", **flags):
        project.write("sweep.yaml", f"program: train.py\n{text}")
        return read_sweep("sweep.yaml", overrides, flags=Flags(**flags))

    return read


def rows(config, form=typed):
    return [form(setting) for setting in config.space.combinations()]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("min: 1, max: 9", Uniform(1, 9, is_integer=True)),
        ("min: 0, max: 1.0", Uniform(0, 1)),
        ("min: '1e-5', max: 1", Uniform(1e-5, 1)),
        ("distribution: uniform, min: 1, max: 9", Uniform(1, 9)),
        ("distribution: int_uniform, min: 1, max: 1e3", Uniform(1, 1000, is_integer=True)),
        ("distribution: q_uniform, min: 1, max: 9", Uniform(1, 9, q=1)),
        ("distribution: log_uniform, min: -2, max: 0", Uniform(math.exp(-2), 1, True)),
        ("distribution: inv_log_uniform, min: 0, max: 2", Uniform(math.exp(-2), 1, True)),
        ("distribution: q_log_uniform, min: 0, max: 5, q: 8", Uniform(1, math.exp(5), True, q=8)),
        ("distribution: log_uniform_values, min: 1e-5, max: 1", Uniform(1e-5, 1, True)),
        ("distribution: inv_log_uniform_values, min: 2, max: 8", Uniform(2, 8, True)),
        ("distribution: q_log_uniform_values, min: 8, max: 64, q: 8", Uniform(8, 64, True, q=8)),
        ("distribution: normal", Normal(0, 1)),
        ("distribution: q_normal, mu: 5, sigma: 2, q: 0.5", Normal(5, 2, q=0.5)),
        ("distribution: log_normal, mu: -3", Normal(-3, 1, True)),
        ("distribution: q_log_normal, sigma: 2", Normal(0, 2, True, 1)),
        ("distribution: beta, a: 2", Beta(2, 1)),
        ("distribution: q_beta, b: 5, q: 0.1", Beta(1, 5, 0.1)),
        ("distribution: categorical, values: [a, 1]", Choice((Value("a", "a"), Value("1", 1)))),
        (
            "values: [a, b, c], probabilities: [0.75, 0, 0.25]",
            Choice((Value("a", "a"), Value("c", "c")), (0.75, 0.25)),
        ),
        ("values: [a, b, a, a]", Choice((Value("a", "a"), Value("b", "b")), (0.75, 0.25))),
    ],
)
def test_every_distribution(read, written, expected):
    plan = read(
        f"method: random\nparameters:\n  x: {{{written}}}\n  c: {{value: 1}}", trials=3
    ).plan
    assert plan.method.distributions == {"x": expected}
    assert [typed(base) for base in plan.method.bases] == [{"c": 1}]
    assert msgspec.json.decode(msgspec.json.encode(plan), type=SweepPlan) == plan


def test_a_grid_takes_whole_and_stepped_ranges(read):
    config = read(
        "method: grid\nparameters:\n  n: {min: 1, max: 2}\n  l: {value: [1, 2]}\n"
        "  q: {distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1}"
    )
    assert rows(config) == [{"n": n, "l": [1, 2], "q": q} for n in (1, 2) for q in (0.1, 0.2, 0.3)]


def test_values_are_spelled_as_wandbs_agent_spells_them(read):
    config = read(
        "parameters:\n  v:\n    values: [true, off, 'no', ~, 1e-5, 1e3, 1_0, [a, on], '']"
    )
    assert [row["v"] for row in rows(config, texts)] == [
        *("True", "False", "no", "None", "1e-5", "1000", "10", "['a', True]", ""),
    ]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("max_iter: 27, s: 2", EarlyStopping((3, 9))),
        ("max_iter: 5, s: 4, eta: 2, strict: false", EarlyStopping((1, 2), 2, strict=False)),
        ("max_iter: 100, s: 3, min_iter: 50", EarlyStopping((3, 11, 33))),
        ("min_iter: 1, max_iter: 8, eta: 1.5", EarlyStopping((1, 2, 3, 5, 7), 1.5)),
        ("min_iter: 3", EarlyStopping(tuple(3**n for n in range(1, 19)))),
    ],
)
def test_hyperbands_brackets(read, written, expected):
    config = read(f"{METRIC}early_terminate: {{type: hyperband, {written}}}")
    assert config.plan.method.halving == structs.replace(expected, is_wandb=True)


TREE = {"on": True, "off": False, "opt": {"lr": 1e-5}, "a.b": "x $(y) 'z'"}


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (["${args}"], ["--on=True", "--off=False", "--opt.lr=1e-5", "--a.b=x $(y) 'z'"]),
        (["${args_no_boolean_flags}"], ["--on", "--opt.lr=1e-5", "--a.b=x $(y) 'z'"]),
        (["${args_no_hyphens}"], ["on=True", "off=False", "opt.lr=1e-5", "a.b=x $(y) 'z'"]),
        (["${args_append_hydra}"], ["+on=True", "+off=False", "+opt.lr=1e-5", "+a.b=x $(y) 'z'"]),
        (
            ["${args_override_hydra}"],
            ["++on=True", "++off=False", "++opt.lr=1e-5", "++a.b=x $(y) 'z'"],
        ),
        (
            ["${args_no_equals}"],
            ["--on", "True", "--off", "False", "--opt.lr", "1e-5", "--a.b", "x $(y) 'z'"],
        ),
        (["${args_json}", "${args_json_file}"], [json.dumps(TREE)] * 2),
        (["-d=${envvar:DATA}/x", "lr={{opt.lr}}"], ["-d=my *data/x", "lr=1e-5"]),
        (
            ["a b", "*", "$HOME;", "d=${now:%H}", "", 3],
            ["a b", "*", "$HOME;", "d=${now:%H}", "", "3"],
        ),
    ],
)
def test_macros_reach_the_program(project, read, items, expected):
    project.write("train.py", SHOW)
    config = read(
        f"command: {json.dumps(['${env}', '${interpreter}', '${program}', *items])}\nparameters:\n"
        "  on: {value: true}\n  off: {value: false}\n  opt: {parameters: {lr: {value: 1e-5}}}\n"
        """  a.b: {value: "x $(y) 'z'"}"""
    )
    (setting,) = config.space.combinations()
    script, _, variables = config.plan.scripts(setting)
    env = {**os.environ, **variables, "CLUSTERTOOL_TRIAL_DIR": str(project.folder)}
    env |= {"DATA": "my *data", "CLUSTERTOOL_ARGS_JSON_FILE": "args.json"}
    for line in (script, config.plan.command_line(setting, {})):
        line = f'PATH={os.path.dirname(sys.executable)!r}:"$PATH"; {line}'
        assert json.loads(subprocess.check_output(["bash", "-c", line], env=env)) == expected


def test_a_node_may_have_only_python3(project, read):
    project.write("train.py", SHOW)
    (project.folder / "python3").symlink_to(os.path.realpath(sys.executable))
    script, _, env = read("").plan.scripts({"n": Value("1", 1)})
    env |= {"PATH": str(project.folder), "CLUSTERTOOL_TRIAL_DIR": "."}
    assert json.loads(subprocess.check_output(["/bin/bash", "-c", script], env=env)) == ["--n=1"]


def test_wandbs_keys_and_ours_stand_together(read):
    config = read(
        "name: My sweep (v2)\nentity: me\nproject: p\ndescription: d\nwho: me\nmethod: Bayesian\n"
        "controller: {type: local}\nrun_cap: 9\nseed: 4\nretries: 2\ngpus: 2\nmax_parallel: 3\n"
        "metric: {name: val/loss, target: 0.1, impute: worst, rank_by: best}\nrepeat_over: s\n"
        "resume_args: --from {{checkpoint}}\n"
        "parameters:\n  s: {min: 0, max: 1}\n  lr: {distribution: log_uniform, min: 1e-4, max: 0.1}"
    )
    plan, method = config.plan, config.plan.method
    assert (config.name, plan.retries, plan.gpus, plan.max_parallel) == ("My-sweep-v2", 2, 2, 3)
    assert plan.metric == type(plan.metric)("val/loss", "minimize", "", "best", 0.1)
    assert (method.name, method.run_cap, method.seed) == ("bayes", 9, 4)
    assert (list(method.distributions), rows(config)) == (["lr"], [{"s": 0}, {"s": 1}])
    assert plan.resuming.command.text.endswith("{{args}} --from {{checkpoint}}")
    unknown, goal, powers = config.notices
    assert unknown.startswith("sweep.yaml:6: `who`")
    assert "lowest value wins" in goal
    assert "from 1 to 1.105" in powers


def test_set_reaches_into_nested_parameters(read):
    def tree(overrides):
        config = read(
            "parameters:\n  opt:\n    parameters: {lr: {min: 0.1, max: 1}, b.1: {value: 2}}",
            overrides,
        )
        return config.plan.formats.nested(next(config.space.combinations()))

    assert tree("opt.lr=3 opt.wd=0 x.y=1") == {"opt": {"lr": 3, "b.1": 2, "wd": 0}, "x.y": 1}
    assert tree("opt=sgd") == {"opt": "sgd"}
    assert tree("~opt.lr") == {"opt": {"b.1": 2}}
    assert tree("~opt") == {}


def test_the_best_of_a_search_runs_in_full_from_the_same_file(project):
    project.write(
        "s.yaml",
        f"program: t.py\nmethod: bayes\n{METRIC}early_terminate: {{min_iter: 1}}\n"
        "parameters: {opt: {parameters: {lr: {min: 0.1, max: 1}}}, epochs: {value: 9}}",
    )
    config = read_sweep("s.yaml", winners=[{"opt.lr": Value("0.5", 0.5)}])
    (setting,) = config.space.combinations()
    assert config.plan.formats.nested(setting) == {"opt": {"lr": 0.5}, "epochs": 9}
    assert (config.plan.method.name, config.plan.method.halving) == ("grid", None)


X = "method: random\nrun_cap: 2\nparameters:\n  x: "


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("method: random\nparameters: {x: {values: [1, 2]}}", 2, "`run_cap: 20` to the file, or"),
        ("method: random\nparameters: {x: {values: [1, 2]}}", 2, "--trials"),
        ("method: bayes", 2, "Add `metric`"),
        ("method: custom", 2, "W&B's own scheduler"),
        ("method: randon", 2, "Did you mean `random`"),
        ("run_cap: 0", 2, "from 1"),
        ("early_termination: {}", 2, "Did you mean `early_terminate`"),
        ("metrics: [{name: a}, {name: b}]", 2, "one `metric`"),
        ("metric: {name: a, goal: high}", 2, "minimize, maximize"),
        ("metric: {name: a, target: low}", 2, "a number"),
        ("metric: {name: a, rank_by: mean}", 2, "last, best"),
        ("command:\n- python\n- ${arg}", 4, "Did you mean `args`"),
        ("command:\n- ${HOME}", 3, "${envvar:HOME}"),
        ("parameters:\n  x: {min: 0.1, max: 1}", 3, "a grid cannot"),
        ("parameters:\n  x: {min: 0, max: 99999999999}", 3, "too many"),
        ("parameters:\n  args: {value: 1}", 3, "would hide ${args}"),
        ("parameters:\n  a.b: 1\n  a: {parameters: {b: 1}}", 4, "given twice"),
        (X + "{min: 2, max: 1}", 5, "Swap them"),
        (X + "{min: 1}", 5, "`min` and `max`"),
        (X + "{min: 0, max: .inf}", 5, "a number"),
        (X + "{vaules: [1]}", 5, "Did you mean `values`"),
        (X + "{value: 1, values: [1]}", 5, "Keep one"),
        (X + "{values: []}", 5, "no values"),
        (X + "{values: [1, 2], probabilities: [1]}", 5, "1 `probabilities` for 2"),
        (X + "{values: [1, 2], probabilities: [1, 1]}", 5, "add up to 1"),
        (X + "{distribution: loguniform}", 5, "Did you mean `log_uniform`"),
        (X + "{distribution: uniform, max: 1}", 5, "min` is missing"),
        (X + "{distribution: int_uniform, min: 0.5, max: 2}", 5, "whole bounds"),
        (X + "{distribution: log_uniform_values, min: 0, max: 1}", 5, "above zero"),
        (X + "{distribution: log_uniform, min: 1, max: 1024}", 5, "`log_uniform_values`"),
        (X + "{distribution: log_normal, mu: 1000}", 5, "logarithm"),
        (X + "{distribution: q_normal, q: 0}", 5, "above zero"),
        (X + "{min: 0.1, max: 1}\nrepeat_over: x", 5, "needs a list"),
        (X + "[1, 2]\ntrials: [{a: 1}]", 6, "draws its own"),
        ("parameters: {seed: [1, 2]}\nrepeat_over: sed", 3, "Did you mean `seed`"),
        ("seed: [1, 2]", 2, "under `parameters`"),
        ("gpus: 0.5", 2, "a whole number"),
        ("max_parallel: 0", 2, "from 1"),
        ("early_terminate: {min_iter: 1}", 2, "Add `metric`"),
        (METRIC + "early_terminate: {type: envelope}", 3, "hyperband"),
        (METRIC + "early_terminate: {max_iter: 9}", 3, "`max_iter` and `s`"),
        (METRIC + "early_terminate: {max_iter: 2, s: 1}", 3, "Raise it"),
        (METRIC + "early_terminate: {min_iter: 1, eta: 1}", 3, "above 1"),
    ],
)
def test_a_bad_file(read, text, line, advice):
    with pytest.raises(InputError) as refusal:
        read(text)
    assert str(refusal.value).startswith(f"sweep.yaml:{line}: ")
    assert advice in str(refusal.value)


def test_a_name_may_hold_spaces_or_begin_with_a_digit(read):
    config = read(
        "command: [printf, '<%s>', '${args}']\nparameters: {drop rate: {value: 1}, 2d: {value: a}}"
    )
    script, _, variables = config.plan.scripts(next(iter(config.space.combinations())))
    variables |= {"CLUSTERTOOL_TRIAL_DIR": "."}
    printed = subprocess.check_output(["bash", "-c", script], env=os.environ | variables)
    assert printed == b"<--drop rate=1><--2d=a>"
