"""Reading good files."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clustertool.config.cluster_file import find_cluster, read_cluster
from clustertool.config.sweep_file import read_sweep
from clustertool.model.host_ranges import expand, fold, names_in
from clustertool.model.space import texts, typed
from tests.support.helpers import ROOT


def settings(source, overrides="", form=typed):
    return [form(setting) for setting in read_sweep(source, overrides).space.settings().values()]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_example_file_loads(path):
    if "provider:" in path.read_text():
        assert read_cluster(path).name
    else:
        sweep = read_sweep(path)
        assert sweep.space.size > 1 or sweep.plan.method.distributions or sweep.plan.gang
        assert not sweep.notices


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *[("1e-5", 1e-5), ("1E3", 1000.0), (".5", 0.5), ("-3", -3), ("1_000", 1000)],
        *[("3.10", 3.1), ("007", "007"), ("no", "no"), ("True", True), ("null", None)],
        *[("2024-01-02", "2024-01-02"), ("1:30", "1:30"), ("1e999", "1e999")],
        *[("[1, a]", [1, "a"]), ("{k: 1e-2}", {"k": 0.01})],
    ],
)
def test_a_value_keeps_its_text_and_gets_a_type(project, written, value):
    file = project.write("s.yaml", f"command: ls\nparameters:\n  v:\n    - {written}\n")
    assert settings(file, form=texts) == [{"v": written}]
    assert settings(file) == [{"v": value}]
    assert type(settings(file)[0]["v"]) is type(value)


def test_the_last_parameter_varies_fastest_and_ids_ignore_order():
    one = read_sweep({"command": "ls", "parameters": {"a": [1, 2], "b": ["x", "y"]}})
    other = read_sweep({"command": "ls", "parameters": {"b": ["y", "x"], "a": range(1, 3)}})
    assert [tuple(typed(s).values()) for s in one.space.settings().values()] == [
        (1, "x"), (1, "y"), (2, "x"), (2, "y"),
    ]  # fmt: skip
    assert one.space.settings() == other.space.settings()


def test_an_aws_file_reads_the_same_however_people_spell_it(tmp_path):
    def read(text):
        (tmp_path / "c.yaml").write_text(f"name: a\nprovider: aws\n{text}")
        return read_cluster(tmp_path / "c.yaml")

    assert read(
        "workers: {instance_types: G5.xlarge, market: Spot, max_price: '$0.60',"
        " on_demand_fallback: yes}\nlimits: {budget_usd: 1_000, max_lifetime: Never}\n"
        "aws: {region: US-West-2, ssh_from: 203.0.113.7, image: PyTorch}"
    ) == read(
        "workers: {instance_types: [g5.xlarge], max_price: 0.6, on_demand_fallback: true}\n"
        "limits: {budget_usd: 1000, idle_shutdown: 1h}\nshared: {path: ~/shared, efs: create}\n"
        "aws: {region: us-west-2, ssh_from: [203.0.113.7/32]}"
    )


def test_a_trials_id_never_changes():
    sweep = read_sweep(ROOT / "configs/grid-search.yaml")
    assert next(iter(sweep.space.settings())) == "227808b617bb"


def test_a_dict_may_hold_numpy_values():
    sweep = {"command": "ls", "parameters": {"lr": numpy.array([0.1, 1e-5]), "n": numpy.int64(2)}}
    assert settings(sweep, form=texts) == [{"lr": "0.1", "n": "2"}, {"lr": "1e-05", "n": "2"}]


def test_set_replaces_and_adds_parameters():
    sweep = {"command": "ls", "trials": [{"a": 1, "b": 1}, {"a": 2, "b": 1}]}
    assert settings(sweep, "b=1e-3 c='x, y',[1,2]") == [
        {"a": a, "b": 0.001, "c": c} for a in (1, 2) for c in ("x, y", [1, 2])
    ]


def test_anchors_and_merges_work(project):
    file = project.write(
        "s.yaml", "command: ls\ntrials:\n- &base {a: 1, b: 2}\n- {<<: *base, b: 3}"
    )
    assert settings(file) == [{"a": 1, "b": 2}, {"a": 1, "b": 3}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_read_the_same_however_they_were_saved(project, encoding, newline):
    def save(name, text):
        (project.folder / name).write_bytes(text.replace("\n", newline).encode(encoding))

    save("hosts", "# lab\ngpu1 slots=4 max-slots=8\t\n\nme@[::1]:2222  # far\nfe80::1")
    save("cluster.yaml", "name: lab \nprovider: SSH\nhosts_file: hosts\nslots: '2'\nactivate: é")
    config = find_cluster(None)
    assert (config.name, config.provider, config.slots, config.activate) == ("lab", "ssh", 2, "é")
    assert [(h.name, h.host, h.user, h.port, h.slots) for h in config.hosts] == [
        ("gpu1", "gpu1", None, None, 4),
        ("me@[::1]:2222", "::1", "me", 2222, None),
        ("fe80::1", "fe80::1", None, None, None),
    ]


def test_the_cluster_is_the_flags_then_the_variables_then_the_folders(project, monkeypatch):
    built_in = find_cluster(None)
    assert (built_in.provider, built_in.worker_count) == ("local", 2)
    for name in ("cluster", "variable", "flag"):
        project.write(f"{name}.yaml", f"name: {name}\nprovider: local")
    assert find_cluster(None).name == "cluster"
    monkeypatch.setenv("CLUSTERTOOL_CLUSTER", "variable.yaml")
    assert (find_cluster(None).name, find_cluster("flag.yaml").name) == ("variable", "flag")
    monkeypatch.delenv("CLUSTERTOOL_CLUSTER")
    monkeypatch.chdir(project.folder.parent)
    assert find_cluster(None).name != built_in.name


def test_paths_are_relative_to_the_file_and_durations_have_units(project):
    file = project.write(
        "conf/c.yaml",
        "name: a\nprovider: local\nworkdir: ..\ndata: {d: sets}\n"
        "timeouts: {connect: 90, silence: 1.5m, node_lost: 2h, launch: 1d}",
    )
    config = read_cluster(file)
    assert (config.workdir, config.data[0].source) == (
        str(project.folder),
        str(file.parent / "sets"),
    )
    assert config.timeouts == type(config.timeouts)(90, 90, 7200, 86400)


def test_ranges_keep_their_padding():
    assert expand("r[1-2]gpu[08-10,3]") == [
        f"r{r}gpu{n}" for r in "12" for n in ("08", "09", "10", "3")
    ]
    assert fold(["master", "worker-1", "worker-2", "worker-4"]) == "master,worker-[1-2,4]"


@given(st.sets(st.from_regex(r"(gpu|a-)[0-9]{0,3}(\.lab)?", fullmatch=True), max_size=30))
def test_folded_names_expand_to_themselves(names):
    assert sorted(names_in(fold(names))) == sorted(names)
