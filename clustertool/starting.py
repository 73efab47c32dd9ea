"""`init`: a cluster file, a sweep file and a fabfile to start from."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

from msgspec import Struct

from clustertool.config import script as source
from clustertool.config.cloud import read_region
from clustertool.config.cluster_file import built_in_cluster
from clustertool.config.hosts import read_hosts
from clustertool.config.item import Item
from clustertool.errors import InputError
from clustertool.reading import read_file
from clustertool.state import StateFolder

PROVIDERS = ("local", "ssh", "aws", "slurm")
MAX_CANDIDATES = 300
FABFILE = '''\
"""Gives `fab` the commands of clustertool. Your own tasks can go below."""

from clustertool.tasks import *  # noqa: F403
'''

_CLUSTERS = {
    "local": """\
# Three nodes on this machine. Trials use the Python that runs clustertool.
name: {name}
provider: local
workers: {{count: 2}}  # the master runs trials too
{activate}
# data: {{data: ~/datasets/mine}}  # appears as ./data in every trial
""",
    "ssh": """\
# Your own machines. Each trial gets a GPU that nobody is using, or a node that has none.
name: {name}
provider: ssh
hosts: {hosts}  # whatever `ssh HOST` reaches; the first is the master
{activate}
# setup: [{install}]  # once a node, after `activate`
# shared: {{path: /nfs/me/runs}}  # a folder that all nodes see, so a trial can resume on another
# data: {{data: "node:/nfs/datasets"}}  # appears as ./data in every trial
""",
    "slurm": """\
# A Slurm site. Each trial is one job.
name: {name}
provider: slurm
hosts: {hosts}  # the login node, as you would give it to ssh
slurm:
  gpus: 1  # for each job
  time: 4h
  # partition: gpu
  # account: my-lab
{activate}
# shared: {{path: /scratch/me}}  # for the trials' files, in place of your home
""",
    "aws": """\
# Spot GPUs on AWS, with PyTorch installed. Nothing is rented before `launch`.
name: {name}
provider: aws
aws: {{region: {region}}}
workers:
  count: 2
  instance_types: [g5.xlarge, g6.xlarge]  # more types give more chances of capacity
limits: {{budget_usd: 20, idle_shutdown: 30m}}  # at either, it shuts itself down
{unless_requirements}setup: [{install}]  # once a node
# data: {{data: "s3://bucket/dataset"}}  # or a folder here; appears as ./data in every trial
""",
}
_PLACEHOLDER_HOSTS = {"ssh": ["gpu[01-02].example"], "slurm": ["me@login.example"]}
_OUTRANKED = {"fabfile.py": "fabfile/__init__.py", "grid-search.yaml": "configs/grid-search.yaml"}
_SIGNS = {rb"__main__": 2, rb"add_argument|hydra\.main|click\.": 2, rb"\.backward\(|\.fit\(": 3}
_NOT_CODE = re.compile(r"\..*|tests?|docs?|build|node_modules|clustertool-results|site-packages")
_NOT_SCRIPTS = re.compile(r"(fabfile|setup|conftest|__init__|test_.*)\.py")
_SWEPT = {  # the names of a flag, and the factors by which its default is varied
    "lr": (r"(base_|init_)?(lr|learning_rate)", (0.3, 1, 3), 0.001),
    "batch_size": (r"(train_|per_device_train_)?batch_?size|bs", (0.5, 1), 32),
}
_HELD_OUT = (r"(?i)val|dev", r"(?i)test")  # the test set is better kept out of a choice
_GOALS = {"minimize": r"(?i)loss|ppl|perplexity|error|mse", "maximize": r"(?i)acc|f1|auc|reward"}


class Starter(Struct, frozen=True):
    files: dict[Path, str]
    script: str | None
    to_edit: dict[Path, list[str]]  # what could not be guessed


def starter(
    cluster_file: Path,
    provider: str | None,
    hosts: str | None,
    script: str | None,
    region: str | None,
) -> Starter:
    """The script is looked for beside the cluster file, since that folder is the workdir."""
    folder, default = cluster_file.parent, "ssh" if hosts else "aws" if region else "local"
    chosen = default if provider is None else _flag("provider", provider).choice(PROVIDERS, "")
    if not folder.is_dir():
        raise InputError(f"--cluster: there is no folder {folder}.")
    if hosts is not None and chosen not in _PLACEHOLDER_HOSTS:
        raise InputError(f"--hosts has no meaning on `{chosen}`. It is for `ssh` and `slurm`.")
    if region is not None and chosen != "aws":
        raise InputError(f"--region has no meaning on `{chosen}`. It is for `aws`.")
    path = guess_script(folder) if script is None else _inside(folder, script)
    sweep_file = folder / "grid-search.yaml"
    sweep, unknown = _sweep_text(folder, path)
    lacks_hosts = hosts is None and chosen in _PLACEHOLDER_HOSTS
    files = {cluster_file: _cluster_text(cluster_file, chosen, hosts, region), sweep_file: sweep}
    to_edit = {cluster_file: ["hosts"] * lacks_hosts, sweep_file: unknown}
    return Starter({**files, folder / "fabfile.py": FABFILE}, path, to_edit)


def write_new(path: Path, text: str) -> bool:
    """False if something has that name, even a broken link."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def hidden_by(path: Path) -> Path | None:
    """The user's own file, if one is in use that this new one would outrank."""
    other = _OUTRANKED.get(path.name)
    is_hidden = other and (path.parent / other).exists() and not os.path.lexists(path)
    return path.parent / other if other and is_hidden else None


def guess_script(folder: Path) -> str | None:
    def score(path: Path) -> int:
        text = source.source_of(path)
        by_name = 4 * ("train" in path.stem) + 2 * (path.stem in ("train", "main", "run"))
        by_text = sum(worth for sign, worth in _SIGNS.items() if re.search(sign, text))
        return by_name + by_text - 2 * (path.parent != folder)

    below = (p for p in sorted(folder.glob("*/*.py")) if not _NOT_CODE.fullmatch(p.parent.name))
    found = [
        p for p in (*sorted(folder.glob("*.py")), *below) if not _NOT_SCRIPTS.fullmatch(p.name)
    ]
    found = [path for path in found if str(path).isprintable()][:MAX_CANDIDATES]
    best = max(found, key=score, default=None)
    return str(best.relative_to(folder)) if best and (score(best) > 0 or len(found) == 1) else None


def _inside(folder: Path, script: str) -> str:
    path = Path(os.path.abspath(os.path.expanduser(script)))
    if not path.is_file():
        raise InputError(f"--script: there is no file `{script}`.")
    if not path.is_relative_to(folder):
        raise InputError(f"--script: only {folder} goes to the nodes. Run this in {path.parent}.")
    return str(path.relative_to(folder))


def _flag(name: str, value: str) -> Item:
    return Item(value, "the command line", f"--{name}", quoted=True)


def _scalar(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z][\w ./=+{}-]*", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def _name(file: Path, provider: str) -> str:
    """Clusters of one name share their state, so it is this file's alone."""
    folder = file.parent.resolve()
    built_in = built_in_cluster("local", folder).name
    if (provider, file.name) == ("local", "cluster.yaml") and StateFolder.of(built_in).read():
        return built_in  # whose nodes and sweeps the file would otherwise put out of reach
    stem = re.sub(r"[^A-Za-z0-9]+", "-", folder.name)[:30].strip("-") or provider
    return f"{stem}-{hashlib.sha256(os.fsencode(folder / file.name)).hexdigest()[:4]}"


def _cluster_text(file: Path, provider: str, hosts: str | None, region: str | None) -> str:
    folder, listed = file.parent, _PLACEHOLDER_HOSTS.get(provider, [])
    if hosts is not None:
        listed = re.findall(r"(?:\[[^\]]*\]|[^,\s])+", hosts)
        count = len(read_hosts([_flag("hosts", host) for host in listed]))
        if not count or (provider == "slurm" and count > 1):
            raise InputError("--hosts takes your machines, or on `slurm` one login node.")
    if provider == "aws":
        region = region or os.environ.get("AWS_REGION") or _configured_region() or "us-west-2"
        region = read_region(_flag("region", region))
    has_requirements = (folder / "requirements.txt").exists()
    return _CLUSTERS[provider].format(
        name=_scalar(_name(file, provider)),
        hosts=json.dumps(listed, ensure_ascii=False),
        region=region,
        activate=_activate_line(provider),
        install="pip install " + ("-r requirements.txt" if has_requirements else "timm"),
        unless_requirements="" if has_requirements else "# ",
    )


def _configured_region() -> str | None:
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        return str(Session().get_config_variable("region") or "")
    except BotoCoreError:
        return None


def _activate_line(provider: str) -> str:
    """Where clustertool was installed apart, as by pipx, the user's packages are elsewhere."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if provider != "local":
        return "# activate: source ~/venvs/train/bin/activate  # before every trial"
    if active and os.path.realpath(active) != os.path.realpath(sys.prefix):
        line = f"export PATH={shlex.quote(os.path.join(active, 'bin'))}:$PATH"
        return f"activate: {_scalar(line)}  # but this chooses the environment that was active"
    return "# activate: source /full/path/to/venv/bin/activate  # for another Python"


def _sweep_text(folder: Path, script: str | None) -> tuple[str, list[str]]:
    """With the keys that the user must still look at."""
    tree = source.parsed(source.source_of(folder / script) if script else b"")
    options = source.options_of(tree)
    words, parameters = ["python", shlex.quote(script or "train.py")], {}
    for name, (names, factors, usual) in _SWEPT.items():
        named = (o for o in options if re.fullmatch(names, o.flag.lstrip("-").replace("-", "_")))
        if option := next((o for o in named if o.flag.startswith("-")), None):
            default = option.default if isinstance(option.default, int | float) else 0
            values = [(default or usual) * factor for factor in factors]
            texts = (str(math.ceil(v)) if isinstance(usual, int) else f"{v:g}" for v in values)
            parameters[name] = ", ".join(dict.fromkeys(texts))
            words += [option.flag, f"{{{{{name}}}}}"]
    needed = [option.flag for option in options if option.is_required and option.flag not in words]
    remark = f"it also needs {', '.join(map(ascii, needed))}" if needed else ""
    if not parameters:
        is_hydra = script and b"hydra.main" in source.source_of(folder / script)
        words.append("{{overrides}}" if is_hydra else "{{args}}")
        parameters["lr"] = "0.0003, 0.001, 0.003"
        remark = f"gives {'' if is_hydra else '--'}NAME=VALUE for each parameter; use your script's"
    metric = _guess_metric(source.sample_output(tree))
    lines = [
        "# Each combination of the parameters is one trial, in a working directory of its own.",
        f"command: {_scalar(' '.join(words))}" + f"  # {remark}" * bool(remark),
        "parameters:",
        *(f"  {name}: [{values}]" for name, values in parameters.items()),
        "# Read from what the script prints. To see the names: clustertool metrics --from LOG",
        metric or "# metric: {name: val_loss, goal: minimize}",
        "# resume_args: --resume {{checkpoint}}  # added when an interrupted trial goes on",
    ]
    return "\n".join(lines) + "\n", ["command"] * bool(remark) + ["metric"] * (not metric)


def _preference(text: str) -> list[bool]:
    return [not re.search(sign, text) for sign in _HELD_OUT]


def _guess_metric(output: str) -> str | None:
    """The nodes' own reader names them, so that the guess is a name that a trial will have."""
    lines = sorted(output.splitlines(), key=_preference)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "log").write_text("\n".join([*lines, ""]), encoding="utf-8", errors="replace")
        rows = read_file(Path(folder, "log"), None) if output else []
    names = [name for row in rows for name in row.get("values", ())]
    found = [(n, goal) for goal, sign in _GOALS.items() for n in names if re.search(sign, n)]
    for name, goal in sorted(found, key=lambda one: _preference(one[0])):
        return f"metric: {{name: {_scalar(name)}, goal: {goal}}}"
    return None
