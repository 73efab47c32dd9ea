"""The cluster file."""

from __future__ import annotations

import functools
import hashlib
import os
import posixpath
import re
from pathlib import Path
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from clustertool.config import aws, cloud
from clustertool.config.cloud import CloudOptions, CloudSyntax, Limits, Machines, Scaling
from clustertool.config.command import read_command
from clustertool.config.document import read_yaml
from clustertool.config.file_keys import cluster_keys, providers_by_path
from clustertool.config.hosts import MAX_SLOTS, Host, read_hosts
from clustertool.config.hosts_file import read_hosts_file
from clustertool.config.item import Item
from clustertool.config.notify import Notify, read_notify
from clustertool.config.providers import CLOUDS, capabilities_of, provider_names
from clustertool.config.slurm import SlurmOptions, read_slurm
from clustertool.errors import InputError
from clustertool.model.capabilities import Capabilities
from clustertool.model.command.template import NODE_BUILT_INS, Command

MAX_LOCAL_WORKERS = 256
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


class Role(Struct, frozen=True):
    slots: int | None = None
    setup: tuple[Command, ...] = ()
    machines: Machines = Machines()


class SshOptions(Struct, frozen=True):
    config: str | None = None
    user: str | None = None
    key: str | None = None
    parallel: int = 256


class DataFolder(Struct, frozen=True):
    path: str  # where a trial sees it, from its working directory
    source: str
    on_node: bool
    where: str  # its line in the cluster file

    @property
    def is_here(self) -> bool:
        """On the user's machine."""
        return not self.on_node and not self.source.startswith("s3://")


class IdleRules(Struct, frozen=True):
    ignore: tuple[str, ...] = ()
    busy: tuple[str, ...] = ()
    cpu_percent: int = 50


class Timeouts(Struct, frozen=True):
    connect_s: float = 10
    silence_s: float = 30
    node_lost_s: float = 120
    launch_s: float = 900


class ClusterConfig(Struct, frozen=True):
    name: str
    provider: str
    workdir: str
    file: str | None = None
    hosts: tuple[Host, ...] = ()
    worker_count: int = 2
    master: Role = Role()
    workers: Role = Role()
    slots: int | None = None
    ssh: SshOptions = SshOptions()
    shared: str | None = None
    nfs: str | None = None  # what we mount at `shared`: an export,
    file_system: str | None = field(default=None, name="efs")  # `create`, or one's id
    cloud: CloudOptions | None = field(default=None, name="aws")
    limits: Limits = Limits()
    max_workdir_mb: int = 500
    data: tuple[DataFolder, ...] = ()
    activate: str = ""
    setup: tuple[Command, ...] = ()
    env: dict[str, str] = {}
    secrets: tuple[str, ...] = ()
    python: str | None = None
    idle: IdleRules = IdleRules()
    timeouts: Timeouts = Timeouts()
    slurm: SlurmOptions | None = None
    ship_keys: tuple[str, ...] = ()
    asks_for_master: bool = False  # `supervisor: master`
    scaling: Scaling = Scaling()
    notify: Notify = Notify()

    @property
    def secret_names(self) -> tuple[str, ...]:
        """All that the supervisor needs. Trials get only `secrets`, and no address of `notify`."""
        return tuple(dict.fromkeys((*self.secrets, *self.notify.names)))

    def secrets_here(self) -> dict[str, str]:
        """Those of `secret_names` that this machine knows."""
        exported = {name: os.environ[name] for name in self.secrets if name in os.environ}
        return self.notify.addresses_here() | exported

    @property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.provider)

    @property
    def supervisor(self) -> Literal["here", "master"]:
        """Where it runs. On the master, it cannot read the user's files."""
        return "master" if self.asks_for_master or self.capabilities.rents_nodes else "here"

    @property
    def region(self) -> str | None:
        return self.cloud.region if self.cloud else None

    @property
    def regions(self) -> tuple[str, ...]:
        return self.cloud.named_regions if self.cloud else ()

    @property
    def shares_storage(self) -> bool:
        """Whether every trial sees the same folders. A batch system's nodes share the home."""
        return bool(self.shared) or self.capabilities.queues_jobs

    @property
    def job_poll_s(self) -> float:
        """How often the batch system is asked about its jobs; 0 if there is none."""
        return self.slurm.poll_s if self.slurm else 0

    @property
    def has_closed_ports(self) -> bool:
        """No other machine reaches a trial's ports: they are on loopback, or in our own group."""
        return self.provider == "local" or bool(self.cloud and not self.cloud.security_groups)

    def slots_for(self, rank: int) -> int | None:
        own = (self.workers if rank else self.master).slots
        return self.slots if own is None else own


def named_cluster_file(file: str | os.PathLike[str] | None) -> Path:
    named = file or os.environ.get("CLUSTERTOOL_CLUSTER") or "cluster.yaml"
    return Path(named).expanduser().absolute()


def find_cluster(file: str | os.PathLike[str] | None) -> ClusterConfig:
    """The named file, else $CLUSTERTOOL_CLUSTER, else ./cluster.yaml, else the built-in one."""
    if file == "":
        raise InputError("--cluster is empty. Name a cluster file, or leave the flag out.")
    if file or os.environ.get("CLUSTERTOOL_CLUSTER") or os.path.lexists("cluster.yaml"):
        return read_cluster(named_cluster_file(file))
    if os.path.exists("cluster.yml"):
        raise InputError("cluster.yml is not read by default. Rename it to cluster.yaml.")
    return built_in_cluster("local", Path.cwd())


def cluster_file_above(file: str | os.PathLike[str] | None) -> Path | None:
    """One in a parent folder, where `find_cluster` would give the built-in cluster."""
    if file is not None or os.environ.get("CLUSTERTOOL_CLUSTER") or os.path.lexists("cluster.yaml"):
        return None
    return next(filter(os.path.isfile, (f / "cluster.yaml" for f in Path.cwd().parents)), None)


def built_in_cluster(prefix: str, folder: Path) -> ClusterConfig:
    digest = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:8]
    return ClusterConfig(name=f"{prefix}-{digest}", provider="local", workdir=str(folder))


def cluster_to_attach(name: str, region: str | None, file: Path) -> ClusterConfig:
    """Enough to find a cluster on `aws` whose file is not here yet."""
    flags = {"name": name, "region": region or ""}
    named, place = (Item(v, "the command line", f"--{flag}") for flag, v in flags.items())
    options = CloudOptions(region=aws.read_region(place))
    return ClusterConfig(read_name(named), "aws", str(file.parent), str(file), cloud=options)


def read_cluster(path: Path) -> ClusterConfig:
    root, folder = read_yaml(path), path.parent
    root.with_keys(*dict.fromkeys([*cluster_keys(), *CLOUDS]))
    name = read_name(root.require("name", "lab"))
    provider = root.require("provider", "local").choice(provider_names(), "")
    master = root.get("master").with_keys(*cluster_keys("master"))
    workers = root.get("workers").with_keys(*cluster_keys("workers"))
    shared = root.get("shared").with_keys(*cluster_keys("shared"))
    _refuse_foreign_keys(root, provider)
    syntax = CLOUDS.get(provider, CloudSyntax())
    options = syntax.read_options(root.get(provider)) if provider in CLOUDS else None
    slurm = read_slurm(root.get("slurm")) if provider == "slurm" else None
    hosts = _hosts(root, folder) if provider == "ssh" else ()
    most_workers = cloud.MAX_WORKERS if options else MAX_LOCAL_WORKERS
    worker_count = workers.get("count").integer(1 if options else 2, most=most_workers)
    syntax.check_root(root)
    workdir = root.get("workdir").path(folder) if root.get("workdir") else folder
    if not workdir.is_dir():
        raise root.get("workdir").wrong("a folder")
    return ClusterConfig(
        name=name,
        provider=provider,
        workdir=str(workdir),
        file=str(path),
        hosts=(_login_node(root, slurm),) if slurm else hosts,
        worker_count=worker_count,
        master=_role(master, syntax),
        workers=_role(workers, syntax),
        slots=root.get("slots").optional_integer(MAX_SLOTS),
        ssh=_ssh(root.get("ssh"), folder),
        shared=_shared(shared, folder, provider),
        nfs=_export(shared.get("nfs")),
        file_system=syntax.read_file_system(shared) if options and not shared.get("nfs") else None,
        cloud=options,
        limits=cloud.read_limits(root.get("limits")),
        max_workdir_mb=root.get("max_workdir_mb").integer(500, least=1),
        data=_data(root.get("data"), folder),
        activate=root.get("activate").text(syntax.activate).strip(),
        setup=_setup(root.get("setup")),
        env=root.get("env").environment(),
        secrets=tuple(item.variable_name(item.text()) for item in root.get("secrets").members()),
        python=root.get("python").text() or None,
        idle=_idle(root.get("idle")),
        timeouts=_timeouts(root.get("timeouts")),
        slurm=slurm,
        ship_keys=tuple(posixpath.normpath(one.text()) for one in root.get("ship_keys").members()),
        asks_for_master=root.get("supervisor").choice(("here", "master"), "here") == "master",
        scaling=cloud.read_scaling(workers, worker_count) if options else Scaling(),
        notify=read_notify(root.get("notify")),
    )


def read_name(item: Item) -> str:
    if not NAME.fullmatch(item.text()):
        raise item.wrong("a name of up to 100 ASCII letters, digits, `.`, `_` and `-`")
    return item.text()


def _refuse_foreign_keys(root: Item, provider: str) -> None:
    for key, providers in providers_by_path(CLOUDS).items():
        item = functools.reduce(Item.get, key.split("."), root)
        if item and provider not in providers:
            raise item.error(f"`{item.key}` has no meaning on `{provider}`. Remove it.")


def _hosts(root: Item, folder: Path) -> tuple[Host, ...]:
    listed, file = root.get("hosts"), root.get("hosts_file")
    if listed and file:
        raise file.error("`hosts` and `hosts_file` are both given. Keep one of them.")
    hosts = read_hosts_file(file.path(folder)) if file else read_hosts(listed.members())
    if not hosts:
        raise (file or listed).error("there are no hosts. List them, as in `hosts: [gpu1, gpu2]`.")
    return hosts


def _login_node(root: Item, slurm: SlurmOptions) -> Host:
    """Its name is fixed, so that another login node of the site finds the same jobs."""
    listed = root.require("hosts", "[login.example.edu]")
    hosts = read_hosts(listed.members())
    if len(hosts) != 1 or hosts[0].slots is not None or hosts[0].gpus is not None:
        raise listed.error("on `slurm`, `hosts` names one login node, with no `slots` or `gpus`.")
    return replace(hosts[0], name="login", slots=slurm.max_jobs)


def _setup(item: Item) -> tuple[Command, ...]:
    return tuple(read_command(line, (), NODE_BUILT_INS) for line in item.members() if line)


def _role(item: Item, syntax: CloudSyntax) -> Role:
    slots = item.get("slots").optional_integer(MAX_SLOTS)
    return Role(slots, _setup(item.get("setup")), cloud.read_machines(item, syntax))


def _ssh(item: Item, folder: Path) -> SshOptions:
    item.with_keys(*cluster_keys("ssh"))
    config, key = item.get("config"), item.get("key")
    return SshOptions(
        config=str(config.path(folder)) if config else None,
        user=item.get("user").text() or None,
        key=str(key.path(folder)) if key else None,
        parallel=item.get("parallel").integer(SshOptions().parallel, least=1, most=2048),
    )


def _shared(item: Item, folder: Path, provider: str) -> str | None:
    if item.get("nfs") and item.get("efs"):
        raise item.error("`shared.nfs` and `shared.efs` are both given. Keep one of them.")
    if provider in CLOUDS and not item.get("path"):
        return "~/shared"
    if not item:
        return None
    path = item.require("path", "/nfs/me/runs")
    if provider == "local":
        return str(path.path(folder, must_exist=False))
    place = _node_path(path, path.text())
    is_home_or_above = re.fullmatch(r"~|/+|/root|/home(/[^/]+)?", place)
    if (provider in CLOUDS or item.get("nfs")) and (is_home_or_above or "\n" in place):
        raise path.wrong("a folder to mount on, such as ~/shared or /mnt/shared")
    return place


def _export(item: Item) -> str | None:
    if item and not re.fullmatch(r"(\w[\w.-]*|\[[0-9a-fA-F:]+\]):/[^\\\t\n]*", item.text().strip()):
        raise item.wrong("an NFS export, such as 10.0.0.5:/export")
    return item.text().strip() or None


def _node_path(item: Item, path: str) -> str:
    if not path.startswith(("/", "~")):
        raise item.error(f"`{path}` is a path on the nodes. Start it with `/` or `~/`.")
    return posixpath.normpath(path)


def _data(item: Item, folder: Path) -> tuple[DataFolder, ...]:
    folders: list[DataFolder] = []
    for written, source in item.entries().items():
        path, text = posixpath.normpath(written), source.text()
        if path.startswith(("/", "~")) or posixpath.basename(path) in (".", ".."):
            raise source.error(
                f"`{written}` must be a path from the trial's working directory, "
                "such as `data` or `../data`."
            )
        for other in folders:
            if f"{path}/".startswith(f"{other.path}/") or other.path.startswith(f"{path}/"):
                raise source.error(f"`{written}` overlaps `{other.path}`. Keep one of them.")
        if re.fullmatch(r"s3://[A-Za-z0-9._-]{3,}(/.*)?", text):
            place = text
        elif not text or "://" in text:
            raise source.wrong(
                "a folder on this machine, `node:/folder` for one on the nodes, or s3://BUCKET/PATH"
            )
        elif text.startswith("node:"):
            place = _node_path(source, text[5:].strip())
        else:
            # Looked for when it is uploaded: a missing disk must not block `fab shutdown`.
            place = str(source.path(folder, must_exist=False))
        folders.append(DataFolder(path, place, text.startswith("node:"), source.where))
    return tuple(folders)


def _idle(item: Item) -> IdleRules:
    item.with_keys(*cluster_keys("idle"))
    return IdleRules(
        ignore=tuple(member.pattern().pattern for member in item.get("ignore").members()),
        busy=tuple(member.pattern().pattern for member in item.get("busy").members()),
        cpu_percent=item.get("cpu_percent").integer(IdleRules().cpu_percent, least=1),
    )


def _timeouts(item: Item) -> Timeouts:
    item.with_keys(*cluster_keys("timeouts"))
    default = Timeouts()
    return Timeouts(
        connect_s=item.get("connect").duration_s(default.connect_s),
        silence_s=item.get("silence").duration_s(default.silence_s),
        node_lost_s=item.get("node_lost").duration_s(default.node_lost_s),
        launch_s=item.get("launch").duration_s(default.launch_s),
    )
