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
from clustertool.config.cluster_file import built_in_cluster
from clustertool.config.hosts import read_hosts
from clustertool.config.item import Item
from clustertool.config.providers import capabilities_of, provider_for_flags, read_region
from clustertool.config.script import source_files
from clustertool.config.script_options import ScriptInterface
from clustertool.errors import InputError
from clustertool.nodes.ship.workdir import list_workdir
from clustertool.providers import provider_class
from clustertool.store.cluster_state import StateFolder

MAX_UPLOADED_BYTES = 1_000_000_000  # more is not sent without the user's word
FABFILE = '''\
"""Gives `fab` the commands of clustertool. Your own tasks can go below."""

from clustertool.tasks import *  # noqa: F403
'''

_OVERNIGHT = """\
# supervisor: master  # runs it on {master}, so that this machine may sleep
# notify: https://hooks.example/x  # or Slack, mail, ntfy…; hears when a sweep is done or stuck
"""
_OUTRANKED = {"fabfile.py": "fabfile/__init__.py", "grid-search.yaml": "configs/grid-search.yaml"}


class InitFiles(Struct, frozen=True):
    files: dict[Path, str]
    script: str | None
    to_edit: dict[Path, dict[str, str]]  # by key: what could not be guessed
    offer: str = ""  # what the cluster file has a line for, which is easy to overlook


def plan_files(
    cluster_file: Path,
    provider: str | None,
    hosts: str | None,
    script: str | None,
    region: str | None,
) -> InitFiles:
    """The script is looked for beside the cluster file, since that folder is the workdir."""
    folder, chosen = cluster_file.parent, provider_for_flags(provider, hosts, region)
    if not folder.is_dir():
        raise InputError(f"--cluster: there is no folder {folder}.")
    template, is_here = provider_class(chosen).template, capabilities_of(chosen).on_this_machine
    sources = source_files(folder)
    path = guess_script(folder, sources) if script is None else _inside(folder, script)
    sweep_file = folder / "grid-search.yaml"
    sweep = first_sweep(folder, path, sources)
    text, unknown = _cluster_text(cluster_file, chosen, hosts, region), {}
    if hosts is None and template.example_hosts:
        unknown["hosts"] = template.hosts_hint
    if data := _data_left_home(folder, sweep.interface):
        is_sent = is_here or all(_is_small(folder / one) for one in data)
        text = re.sub(r"(?m)^# data: .*\n", "", text) + _data_line(folder, data, is_here, is_sent)
        if not is_sent:
            unknown["data"] = f"Say where the nodes get {', '.join(data)}, which is large."
    offer, can = "", capabilities_of(chosen)
    if can.uses_own_logins:
        text += _OVERNIGHT.format(master="the login node" if can.queues_jobs else "the first host")
        offer = "To let this machine sleep during a sweep, uncomment `supervisor: master`."
    files = {cluster_file: text, sweep_file: sweep.text}
    to_edit = {cluster_file: unknown, sweep_file: sweep.to_edit}
    return InitFiles({**files, folder / "fabfile.py": FABFILE}, path, to_edit, offer)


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
    built_in = built_in_cluster("local", folder)
    is_alike = capabilities_of(provider) == built_in.capabilities and file.name == "cluster.yaml"
    if is_alike and StateFolder.of(built_in.name).read():
        return built_in.name  # whose nodes and sweeps the file would otherwise put out of reach
    stem = re.sub(r"[^A-Za-z0-9]+", "-", folder.name)[:30].strip("-") or provider
    return f"{stem}-{hashlib.sha256(os.fsencode(folder / file.name)).hexdigest()[:4]}"


def _cluster_text(file: Path, provider: str, hosts: str | None, region: str | None) -> str:
    folder, kind, can = file.parent, provider_class(provider), capabilities_of(provider)
    listed = list(kind.template.example_hosts)
    if hosts is not None:
        listed = re.findall(r"(?:\[[^\]]*\]|[^,\s])+", hosts)
        count = len(read_hosts([_flag("hosts", host) for host in listed]))
        if not count or (can.queues_jobs and count > 1):
            raise InputError("--hosts takes your machines, or on `slurm` one login node.")
    if region := region or kind.default_region():
        region = read_region(provider, _flag("region", region))
    install = "pip install -r requirements.txt" * (folder / "requirements.txt").exists()
    template = kind.template.text
    if is_uv_project(folder):  # so that an install that fails shows at `launch`
        install = kind.template.uv_setup
        template = (
            re.sub(r"(?m)^.*setup: .*\n", "", template) + "setup: [{install}]  # once a node\n"
        )
    return template.format(
        name=scalar(_name(file, provider)),
        hosts=json.dumps(listed, ensure_ascii=False),
        region=region,
        activate=_activate_line(can.on_this_machine),
        install=install or "pip install timm",
        unless_requirements="" if install else "# ",
    )


def _data_left_home(folder: Path, interface: ScriptInterface) -> list[str]:
    with contextlib.suppress(InputError):  # too large to ship, which `doctor` will say
        entries = list_workdir(built_in_cluster("local", folder))
        return guess_data(folder, interface, {e.path for e in entries if e.kind != "folder"})
    return []


def _is_small(data: Path) -> bool:
    sizes = (path.stat().st_size + 4096 for path in data.rglob("*") if path.is_file())
    return all(total <= MAX_UPLOADED_BYTES for total in itertools.accumulate(sizes))


def _data_line(folder: Path, paths: list[str], is_here: bool, is_sent: bool) -> str:
    sources = {p: f"node:{(folder / p).resolve()}" if is_here else p for p in paths}
    line = f"data: {json.dumps(sources, ensure_ascii=False)}"
    if is_sent:
        return f"{line}  # the script names it, and it is not shipped with the code\n"
    return f'# {line}  # uploads it; "node:/path" names a copy that the nodes have\n'


def _activate_line(is_here: bool) -> str:
    """Where clustertool was installed apart, as by pipx, the user's packages are elsewhere."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if not is_here:
        return "# activate: source ~/venvs/train/bin/activate  # before every trial"
    if active and os.path.realpath(active) != os.path.realpath(sys.prefix):
        line = f"export PATH={shlex.quote(os.path.join(active, 'bin'))}:$PATH"
        return f"activate: {scalar(line)}  # but this chooses the environment that was active"
    return "# activate: source /full/path/to/venv/bin/activate  # for another Python"
