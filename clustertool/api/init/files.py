"""`init`: a cluster file, a sweep file and a fabfile to start from."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import shlex
import sys
from pathlib import Path

from msgspec import Struct

from clustertool.api.init.first_sweep import first_sweep, is_uv_project, scalar
from clustertool.api.init.guess import guess_data, guess_script
from clustertool.config.cloud import read_region
from clustertool.config.cluster_file import built_in_cluster
from clustertool.config.hosts import read_hosts
from clustertool.config.item import Item
from clustertool.config.script import source_files
from clustertool.config.script_options import Interface
from clustertool.errors import InputError
from clustertool.nodes.ship.workdir import list_workdir
from clustertool.store.cluster_state import StateFolder

PROVIDERS = ("local", "ssh", "aws", "slurm")
MAX_UPLOADED_BYTES = 1_000_000_000  # more is not sent without the user's word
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


class Starter(Struct, frozen=True):
    files: dict[Path, str]
    script: str | None
    to_edit: dict[Path, dict[str, str]]  # by key: what could not be guessed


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
    sources = source_files(folder)
    path = guess_script(folder, sources) if script is None else _inside(folder, script)
    sweep_file = folder / "grid-search.yaml"
    sweep = first_sweep(folder, path, sources)
    text, unknown = _cluster_text(cluster_file, chosen, hosts, region), {}
    if hosts is None and chosen in _PLACEHOLDER_HOSTS:
        unknown["hosts"] = "Name your login node." if chosen == "slurm" else "Name your machines."
    if data := _data_left_home(folder, sweep.interface):
        is_sent = chosen == "local" or all(_is_small(folder / one) for one in data)
        text = re.sub(r"(?m)^# data: .*\n", "", text) + _data_line(folder, data, chosen, is_sent)
        if not is_sent:
            unknown["data"] = f"Say where the nodes get {', '.join(data)}, which is large."
    files = {cluster_file: text, sweep_file: sweep.text}
    to_edit = {cluster_file: unknown, sweep_file: sweep.to_edit}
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


def _inside(folder: Path, script: str) -> str:
    path = Path(os.path.abspath(os.path.expanduser(script)))
    if not path.is_file():
        raise InputError(f"--script: there is no file `{script}`.")
    if not path.is_relative_to(folder):
        raise InputError(f"--script: only {folder} goes to the nodes. Run this in {path.parent}.")
    return str(path.relative_to(folder))


def _flag(name: str, value: str) -> Item:
    return Item(value, "the command line", f"--{name}", quoted=True)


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
    install = "pip install -r requirements.txt" * (folder / "requirements.txt").exists()
    template = _CLUSTERS[provider]
    if is_uv_project(folder):  # so that an install that fails shows at `launch`
        install = "pip install uv, uv sync" if provider == "aws" else "uv sync"
        template = (
            re.sub(r"(?m)^.*setup: .*\n", "", template) + "setup: [{install}]  # once a node\n"
        )
    return template.format(
        name=scalar(_name(file, provider)),
        hosts=json.dumps(listed, ensure_ascii=False),
        region=region,
        activate=_activate_line(provider),
        install=install or "pip install timm",
        unless_requirements="" if install else "# ",
    )


def _data_left_home(folder: Path, interface: Interface) -> list[str]:
    with contextlib.suppress(InputError):  # too large to ship, which `doctor` will say
        entries = list_workdir(built_in_cluster("local", folder))
        return guess_data(folder, interface, {e.path for e in entries if e.kind != "folder"})
    return []


def _is_small(data: Path) -> bool:
    sizes = (path.stat().st_size + 4096 for path in data.rglob("*") if path.is_file())
    return all(total <= MAX_UPLOADED_BYTES for total in itertools.accumulate(sizes))


def _data_line(folder: Path, paths: list[str], provider: str, is_sent: bool) -> str:
    sources = {p: f"node:{(folder / p).resolve()}" if provider == "local" else p for p in paths}
    line = f"data: {json.dumps(sources, ensure_ascii=False)}"
    if is_sent:
        return f"{line}  # the script names it, and it is not shipped with the code\n"
    return f'# {line}  # uploads it; "node:/path" names a copy that the nodes have\n'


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
        return f"activate: {scalar(line)}  # but this chooses the environment that was active"
    return "# activate: source /full/path/to/venv/bin/activate  # for another Python"
