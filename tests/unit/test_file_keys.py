"""The table of keys, which the reference is written from, agrees with the readers."""

import copy
import json

import pytest

from clustertool import InputError
from clustertool.config.cluster_file import read_cluster
from clustertool.config.file_keys import CLUSTER, SWEEP, providers_by_path
from clustertool.config.providers import CLOUDS
from clustertool.config.sweep_file import read_sweep

CLUSTERS = {
    "local": {},
    "ssh": {"hosts": [{"host": "gpu01"}], "shared": {"path": "/nfs"}},
    "slurm": {"hosts": ["login"]},
    "aws": {},
}
SEARCH = {
    "command": "train {{args}}",
    "metric": {"name": "loss", "goal": "minimize"},
    "early_terminate": {"min_iter": 2},
    "stall_after": "1m",
    "run_cap": 3,
}
RAY = {"nodes": 2, "launcher": "ray"}
# What a key needs beside it to have any effect.
NEEDS = {
    **dict.fromkeys(("join_timeout", "allow_open_ports"), RAY),
    "processes": {"nodes": 2},
    **{key: {"trials": "settings.csv"} for key in ("encoding", "decimal_comma")},
}
DISTRIBUTIONS = {
    "value": {"value": 1},
    **{key: {"values": [1, 2]} for key in ("values", "probabilities")},
    **{key: {"min": 1, "max": 9} for key in ("distribution", "min", "max")},
    **{key: {"distribution": "q_normal"} for key in ("q", "mu", "sigma")},
    **{key: {"distribution": "beta"} for key in ("a", "b")},
}


def cluster_case(key):
    """A small file of a provider that takes the key."""
    section = key.path.partition(".")[0]
    takers = key.taken_by(CLOUDS) or providers_by_path(CLOUDS).get(section, ["ssh"])
    provider = takers[0]
    file = {"name": "c", "provider": provider, **CLUSTERS[provider]}
    if key.path == "hosts_file":
        del file["hosts"]
    return read_cluster, file


def sweep_case(key):
    file = {**SEARCH, **NEEDS.get(key.path, {})}
    if key.path.startswith("parameters."):
        drawn = DISTRIBUTIONS.get(key.path.rpartition(".")[2], {})
        file |= {"method": "random", "parameters": {"x": drawn}}
    return read_sweep, file


def with_value(file, path, value):
    changed = place = copy.deepcopy(file)
    *sections, name = path.replace("*", "x").split(".")
    for section in sections:
        place = place.setdefault(section, {})
        place = place[0] if isinstance(place, list) else place
    place[name] = value
    return changed


def cases(wanted):
    tables = (("cluster", CLUSTER, cluster_case), ("sweep", SWEEP, sweep_case))
    return [
        pytest.param(key, *case(key), id=f"{kind}:{key.path}")
        for kind, table, case in tables
        for key in table
        if wanted(key)
    ]


@pytest.fixture
def written(tmp_path):
    (tmp_path / "settings.csv").write_text("lr\n0.1\n")

    def write(file):
        (tmp_path / "file.yaml").write_text(json.dumps(file))
        return tmp_path / "file.yaml"

    return write


@pytest.mark.parametrize(("key", "read", "file"), cases(lambda key: key.default))
def test_writing_the_stated_default_changes_nothing(written, key, read, file):
    assert read(written(with_value(file, key.path, key.default))) == read(written(file))


@pytest.mark.parametrize(("key", "read", "file"), cases(lambda key: key.type != "any"))
def test_every_listed_key_is_read(written, key, read, file):
    """A key that no reader looked at would let nonsense pass."""
    takes_any_list = key.path in ("command", "parameters.*.values")
    nonsense = {"no": "such"} if takes_any_list else [[{"no": "such"}]]
    with pytest.raises(InputError, match=key.path.rpartition(".")[2]):
        read(written(with_value(file, key.path, nonsense)))
