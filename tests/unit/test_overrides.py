"""`--set` in Hydra's syntax, and the flags that stand in for a sweep file."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clustertool import InputError
from clustertool.config.sweep_file import Flags, read_sweep
from clustertool.model.search_method import Uniform
from clustertool.model.space import typed

FILE = {"command": "t {{overrides}}", "parameters": {"lr": [1, 2], "db.user": "me"}}


def read(overrides, **flags):
    return read_sweep(None, overrides, flags=Flags("t {{args}}", **flags))


def lines(config):
    return [config.plan.command_line(setting, {}) for setting in config.space.combinations()]


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("1, 2 ,3", [1, 2, 3]),
        ("range(3)", [0, 1, 2]),
        ("range(5, 0, -2)", [5, 3, 1]),
        ("range(-2,step=-1)", [0, -1]),
        ("range(start=1,stop=4,step=2),8", [1, 3, 8]),
        ("range(0.1,0.4,0.1)", [0.1, 0.2, 0.3]),
        ("range(1,3.0)", [1.0, 2.0]),
        ("choice([1,2],'a, b')", [[1, 2], "a, b"]),
        ("{x: 1, y: [a b]},{}", [{"x": 1, "y": ["a b"]}, {}]),
        (r"""'it\'s',"a\\","b\c",''""", ["it's", "a\\", "b\\c", ""]),
        (r"1\,2,a\ b,\[1\],C:\x", ["1,2", "a b", "[1]", "C:\\x"]),
        ("${oc.env:X,1},s3://b/k,x=y", ["${oc.env:X,1}", "s3://b/k", "x=y"]),
        ("Linear(3,4),(1,2)", ["Linear(3,4)", "(1,2)"]),
        ("null,true,007,1e-2", [None, True, "007", 0.01]),
        ("int(1.5,'3')", [1, 3]),
        ("float(range(2))", [0.0, 1.0]),
        ("str([1,true])", [["1", "true"]]),
        ("bool(0,'True')", [False, True]),
        ("sort(3,10,2,reverse=true)", [10, 3, 2]),
        ("sort(list=[3,1])", [[1, 3]]),
        ("sort(shuffle(range(9)))", [*range(9)]),
        ("tag(x,choice(1,2))", [1, 2]),
    ],
)
def test_values(written, values):
    found = [typed(setting) for setting in read(f"a.b={written} c=1").space.combinations()]
    assert json.dumps(found) == json.dumps([{"a.b": value, "c": 1} for value in values])


def test_a_shuffle_is_the_same_each_time():
    first, second, plain = (lines(read(f"a={f}(range(9))")) for f in ("shuffle", "shuffle", "sort"))
    assert first == second != plain


def test_intervals_are_drawn_from():
    overrides = "a=interval(0,1) b=int(interval(1,9)) c=tag(log,interval(1e-5,1))"
    config = read(f"{overrides} d=tag(log,int(interval(1,64)))", method="random", trials=2)
    assert list(config.plan.method.distributions.values()) == [
        *(Uniform(0, 1), Uniform(1, 9, is_integer=True)),
        *(Uniform(1e-5, 1, True), Uniform(1, 64, True, q=1)),
    ]


def test_prefixes_change_the_sweep_and_reach_hydra():
    config = read_sweep(FILE, "++lr=1e-2 +opt/sched@x=cos ~db ~trainer.gpus")
    assert lines(config) == ["t ++lr=1e-2 +opt/sched@x=cos '~trainer.gpus'"]
    assert config.space.names == ["lr", "opt/sched@x"]
    assert lines(read_sweep(FILE, "~lr lr=3 +x=1 ~x")) == ["t lr=3 db.user=me '~x'"]
    assert lines(read_sweep({**FILE, "parameters": {"+lr": 1}}, "lr=2")) == ["t +lr=2"]
    assert lines(read("+a=1 ++b=2")) == ["t --a=1 --b=2"]


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ("a=1 b", "`b` sets nothing"),
        ("a=1, b=2", "empty value"),
        ("a=range(3,3)", "no values"),
        ("a=range(1,2,0)", "no values"),
        ("a=range(1e9)", "more than 1,000,000"),
        ("a=range(x)", "takes numbers"),
        ("a=range(1,end=2)", "as in range(1,9)"),
        ("a=rnage(3)", "no function `rnage`"),
        ("a=uniform(0,1)", "interval(0,1)"),
        ("a=interval(0,1)", "--method"),
        ("a=interval(1,0)", "start below"),
        ("a=interval(0,1),2", "among other values"),
        ("a=[range(2)]", "part of a value"),
        ("a=sort(1,x)", "only numbers"),
        ("a=int(x)", 'cannot convert "x"'),
        ("a=glob(*)", "db=mysql,sqlite"),
        ("a=1,1", "twice"),
        ("a=" + "[" * 99 + "]" * 99, "nested"),
        ("$(x)=1", "cannot name"),
        ("lr=1 ~lrr", "Did you mean `lr`"),
    ],
)
def test_a_bad_override(overrides, advice):
    with pytest.raises(InputError, match=r"^--set: ") as refusal:
        read(overrides)
    assert advice in str(refusal.value)


WORDS = (
    "range( choice( interval( tag( sort( shuffle( int( bool( str( ) ) ) log 1 2.5 x , , [ ] { } :"
)


@given(st.lists(st.sampled_from([*WORDS.split(), "reverse=", "sweep=", " ", "'", "\\", " ~a"])))
def test_any_text_is_read_or_refused(words):
    try:
        assert read("a=" + "".join(words), method="random", trials=1).space.size == 1
    except InputError as refusal:
        message = str(refusal)
    else:
        return
    assert message.startswith("--set: ")


def test_trials_cuts_a_grid_of_any_size_and_keeps_repeats_together():
    many = " ".join(f"p{n}=range(100)" for n in range(9))
    assert read(many, trials=3).space.size == 3
    sweep = {"command": "t {{args}}", "repeat_over": "seed", "run_cap": 1}
    config = read_sweep(sweep, "seed=0,1 lr=1,2,3", flags=Flags(trials=2))
    assert lines(config) == [f"t --lr={lr} --seed={seed}" for lr in (1, 2) for seed in (0, 1)]


def test_another_metric_takes_nothing_from_the_files():
    def metric(**flags):
        own = {"name": "loss", "goal": "minimize", "pattern": "(.)"}
        found = read_sweep({**FILE, "metric": own}, flags=Flags(**flags)).plan.metric
        return found.name, found.goal, found.pattern

    assert metric(goal="maximize") == ("loss", "maximize", "(.)")
    assert metric(metric="loss") == ("loss", "minimize", "(.)")
    assert metric(metric="acc", goal="maximize") == ("acc", "maximize", "")
    with pytest.raises(InputError, match="--metric and --goal"):
        metric(metric="acc")
