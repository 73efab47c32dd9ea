"""Every key of the cluster file and the sweep file.

The readers accept only what is listed here, and `make docs` writes docs/reference.md from it.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import NamedTuple


class Key(NamedTuple):
    path: str  # with dots between the levels
    type: str
    about: str
    default: str = ""  # as a file would give it; `about` explains any that cannot be written
    providers: str = ""  # those that take it, if not all that take its section

    def taken_by(self, clouds: Collection[str]) -> list[str]:
        """`cloud` in `providers` stands for each of `clouds`."""
        named = self.providers.split()
        return [one for name in named for one in (clouds if name == "cloud" else [name])]


@functools.cache
def cluster_keys(section: str = "") -> tuple[str, ...]:
    return _directly_under(section, CLUSTER)


@functools.cache
def sweep_keys(section: str = "") -> tuple[str, ...]:
    return _directly_under(section, SWEEP)


@functools.cache
def wandb_keys(section: str = "") -> tuple[str, ...]:
    return _directly_under(section, WANDB)


def _directly_under(section: str, table: tuple[Key, ...]) -> tuple[str, ...]:
    split = (key.path.rpartition(".") for key in table)
    return tuple(dict.fromkeys(name for parent, _, name in split if parent == section))


def providers_by_path(clouds: Collection[str]) -> dict[str, list[str]]:
    """The cluster keys that only some providers take. A key may have a row for each."""
    found: dict[str, list[str]] = {}
    for key in CLUSTER:
        if key.providers:
            found.setdefault(key.path, []).extend(key.taken_by(clouds))
    return found | {name: [name] for name in clouds}


# fmt: off
_ROLE = (
    Key("slots", "integer", "Overrides `slots`."),
    Key("setup", "list", "Runs after the common `setup`."),
    Key("gpu", "list",
        "Any of these GPUs will do, as in `[L4, A10G]`; `A100:8` asks for eight in each instance.",
        providers="cloud"),
    Key("instance_types", "list",
        "Any of these will do; by default `m7i.large`, `m6i.large`, `m5.large` or their Arm forms.",
        providers="cloud"),
    Key("market", "text", "`spot` or `on-demand`.", "spot", "cloud"),
    Key("max_price", "dollars", "The most to pay for a spot instance per hour.", providers="cloud"),
    Key("on_demand_fallback", "boolean",
        "Rent on demand when there is no spot capacity, and keep that instance.", "false", "cloud"),
    Key("disk_gb", "integer",
        "The encrypted root disk; by default 100, or 30 more than the image.", providers="cloud"),
)

CLUSTER = (
    Key("name", "text", "Required. Identifies the cluster on your machine."),
    Key("provider", "text", "Required. `local`, `ssh`, `slurm` or `aws`."),
    Key("hosts", "list",
        "The machines, master first; on `slurm`, the login node.", providers="ssh slurm"),
    Key("hosts.host", "text", "The host, in an entry that is a mapping."),
    Key("hosts.slots", "integer", "Overrides `slots` for it."),
    Key("hosts.gpus", "list", "The GPU numbers to use on it."),
    Key("hosts_file", "path", "A host file, in place of `hosts`.", providers="ssh"),
    Key("supervisor", "text",
        "`here`, or `master` to run it on the first host, so that this machine may sleep.",
        "here", "ssh slurm"),
    Key("slots", "integer",
        "Trials at once on a node; by default one per GPU, or 1.", providers="local ssh cloud"),

    Key("workdir", "path", "The code to ship.", "."),
    Key("max_workdir_mb", "integer", "A larger workdir is refused.", "500"),
    Key("ship_keys", "list", "Paths or patterns to ship even though they hold a private key."),
    Key("data", "mapping", "For each path in a trial: a folder here, `node:/path` or `s3://…`."),
    Key("activate", "text", "Runs before every trial, `setup` line and `run-command`."),
    Key("setup", "list", "Commands that run once on each node."),
    Key("env", "mapping", "Variables for all of these; `$HOME` is not expanded."),
    Key("secrets", "list", "Names of variables to pass on from your environment."),
    Key("python", "text", "The Python 3.8+ for clustertool's agent, not for trials."),

    Key("notify", "list",
        "Where to send messages: addresses, or `$NAME` for a variable that holds one."),
    Key("notify.urls", "list", "The addresses, if `notify` is a mapping."),
    Key("notify.events", "list",
        "Some of `done`, `failed`, `paused`, `stalled`, `needs_login`, `budget`, `shutdown`."),

    Key("shared", "mapping", "Storage for trials' files and uploaded data."),
    Key("shared.path", "text", "Its path on the nodes; on `aws`, `~/shared` by default."),
    Key("shared.nfs", "text", "An export to mount there.", providers="ssh cloud"),
    Key("shared.efs", "text", "`create`, or the id of your file system.", "create", "aws"),

    Key("master", "mapping", "Settings for the master.", providers="local ssh cloud"),
    Key("workers", "mapping", "Settings for the other nodes.", providers="local ssh cloud"),
    Key("workers.count", "integer", "How many to start.", "2", "local"),
    Key("workers.count", "integer", "The most to rent.", "1", "cloud"),
    Key("workers.min", "integer", "How many to keep when there is nothing to do.", "0", "cloud"),
    Key("workers.release_after", "duration",
        "A worker with nothing to do for this long is given back; or `never`.", "10m", "cloud"),
    *(k._replace(path=f"{role}.{k.path}") for k in _ROLE for role in ("master", "workers")),

    Key("ssh", "mapping", "How to log in.", providers="ssh slurm cloud"),
    Key("ssh.config", "path", "Replaces `~/.ssh/config`; on `aws`, for the bastion."),
    Key("ssh.user", "text", "The login name."),
    Key("ssh.key", "path", "A private key.", providers="ssh slurm"),
    Key("ssh.parallel", "integer", "How many hosts a command works on at once.", "256"),

    Key("idle", "mapping", "What makes a node busy.", providers="local ssh cloud"),
    Key("idle.ignore", "list", "Regular expressions for command lines that never count."),
    Key("idle.busy", "list", "Regular expressions for those that count even while asleep."),
    Key("idle.cpu_percent", "integer", "The use of a core at which any process counts.", "50"),

    Key("timeouts", "mapping", "How long to wait."),
    Key("timeouts.connect", "duration", "For connecting, and again for the handshake.", "10s"),
    Key("timeouts.silence", "duration", "For a connection or storage that is silent.", "30s"),
    Key("timeouts.node_lost", "duration", "Before a silent node's trials move.", "2m"),
    Key("timeouts.launch", "duration", "For each of `setup`, `before` and a boot.", "15m"),

    Key("slurm", "mapping", "What each job asks for, if not the site's default.",
        providers="slurm"),
    Key("slurm.partition", "list", "The partitions to submit to."),
    Key("slurm.account", "text", "The account to charge."),
    Key("slurm.gpus", "text", "Per node, such as `2` or `a100:2`; sent as `--gres`.", "0"),
    Key("slurm.cpus", "integer", "Per node."),
    Key("slurm.memory", "text", "Per node, with a unit: `32G`."),
    Key("slurm.time", "text", "A job's limit: `30m`, `4h` or `1-12:00:00`."),
    Key("slurm.options", "list", "More long options for `sbatch`, such as `--qos=high`."),
    Key("slurm.max_jobs", "integer", "Jobs that wait or run at once.", "20"),
    Key("slurm.poll", "duration", "The least time between `squeue` calls, 1s to 10m.", "20s"),

    Key("aws", "mapping", "The account and the network.", providers="aws"),
    Key("aws.region", "list",
        "One, or several for the first `launch` to choose from; by default as in your AWS "
        "configuration."),
    Key("aws.profile", "text", "By default as in your AWS configuration."),
    Key("aws.image", "text", "An [alias or AMI](run-on-aws.md#launch-a-cluster).", "pytorch"),
    Key("aws.zones", "list", "Where instances may go; by default anywhere in the default VPC."),
    Key("aws.subnets", "list", "Where instances may go; by default anywhere in the default VPC."),
    Key("aws.ssh_from", "list",
        "IPv4 ranges that may reach SSH; by default your address, or with a bastion the VPC."),
    Key("aws.bastion", "text", "A jump host, as for `ssh -J`; private subnets need one."),
    Key("aws.tags", "mapping", "Added to each resource when it is created."),
    Key("aws.policies", "list",
        "IAM policies for the roles that we create, such as `AmazonS3ReadOnlyAccess`."),
    Key("aws.security_groups", "list", "Your own, which are never changed or deleted."),
    Key("aws.key_pair", "text", "Your own, which is never changed or deleted."),
    Key("aws.instance_profile", "text", "Your own, which is never changed or deleted."),
    Key("aws.worker_instance_profile", "text", "Your own, which is never changed or deleted."),

    Key("limits", "mapping", "When the cluster shuts itself down.", providers="cloud"),
    Key("limits.budget_usd", "dollars", "Before it spends this much."),
    Key("limits.idle_shutdown", "duration", "After this long idle, or `never`.", "1h"),
    Key("limits.max_lifetime", "duration", "This long after `launch`, whatever runs.", "never"),
    Key("limits.orphan_after", "duration", "This long after it loses its supervisor.", "1h"),
)

SWEEP = (
    Key("name", "text", "By default the file's name."),
    Key("command", "text", "Required. What a trial runs, in bash."),
    Key("parameters", "mapping", "For each name: a value, a list, or a mapping of the keys below."),
    Key("parameters.*.distribution", "text",
        "[How values are drawn](write-a-sweep.md#search), if the other keys do not imply it."),
    Key("parameters.*.value", "any", "A constant."),
    Key("parameters.*.values", "list", "The choices."),
    Key("parameters.*.probabilities", "list",
        "One for each choice; after its random start, `bayes` heeds only zeros."),
    Key("parameters.*.min", "number", "The bounds."),
    Key("parameters.*.max", "number", "The bounds."),
    Key("parameters.*.q", "number", "A `q_` distribution rounds to multiples of this.", "1"),
    Key("parameters.*.mu", "number", "The mean of a normal distribution.", "0"),
    Key("parameters.*.sigma", "number", "Its standard deviation.", "1"),
    Key("parameters.*.a", "number", "The shape of a beta distribution.", "1"),
    Key("parameters.*.b", "number", "The shape of a beta distribution.", "1"),
    Key("parameters.*.parameters", "mapping", "Nested parameters, which get dotted names."),
    Key("parameters.*.desc", "any", "Ignored."),
    Key("parameters.*.description", "any", "Ignored."),
    Key("trials", "list", "Settings or CSV files of them, each combined with `parameters`."),
    Key("encoding", "text", "Of such a file, unless it has a byte-order mark; UTF-8 by default."),
    Key("decimal_comma", "boolean", "Whether its `0,5` means 0.5; refused if you do not say."),

    Key("metric", "mapping", "What trials are ranked by."),
    Key("metric.name", "text", "Required. As `fab metrics` lists it."),
    Key("metric.goal", "text", "Required. `minimize` or `maximize`."),
    Key("metric.pattern", "text", "A regular expression whose one group is the number."),
    Key("metric.rank_by", "text", "The `last` value or the `best`.", "last"),
    Key("metric.target", "number", "No new setting starts once one has reached this."),
    Key("metric.allow_crashes", "boolean", "Lets a trial win although part of it crashed.",
        "false"),
    Key("repeat_over", "text", "A parameter, such as a seed, to average each setting over."),
    Key("plot", "list", "The metrics that are drawn; by default those with \"loss\" in the name."),

    Key("method", "text", "`grid`, `random` or `bayes`.", "grid"),
    Key("run_cap", "integer", "How many settings to try; a grid takes its first ones."),
    Key("seed", "integer", "For the search's draws, not for your script.", "0"),
    Key("early_terminate", "mapping", "Stops the worse trials early."),
    Key("early_terminate.type", "text", "The only one.", "hyperband"),
    Key("early_terminate.min_iter", "integer", "The first rung, in reports of the metric."),
    Key("early_terminate.max_iter", "integer", "All rungs are below this."),
    Key("early_terminate.s", "integer", "Use this many rungs, counted down from `max_iter`."),
    Key("early_terminate.eta", "number",
        "Each rung is this many times later, and 1 in this many trials passes it.", "3"),
    Key("early_terminate.strict", "boolean",
        "Compare the value at the rung, not the best so far.", "true"),

    Key("gpus", "integer", "Per trial and node. 1 also runs on nodes with none; 0 hides them.",
        "1"),
    Key("max_parallel", "integer", "The most trials that run at once."),
    Key("before", "list", "Commands that run once per node; trials see the files they make."),
    Key("env", "mapping", "Variables, on top of the cluster's."),
    Key("tty", "boolean", "Gives the command a terminal of 200 by 50, with no input.", "false"),

    Key("retries", "integer", "For the program's own failures; a lost node costs none.", "0"),
    Key("pause_after", "integer", "Pause if this many first trials fail alike; 0 never does.", "3"),
    Key("resume_args", "text", "Added to `command` when there is a `{{checkpoint}}`."),
    Key("resume_from", "text",
        "A checkpoint on the nodes or in the workdir, for a trial that has none; it may hold "
        "placeholders for parameters."),
    Key("checkpoints", "text", "A pattern for the end of a checkpoint's path."),
    Key("keep_checkpoints", "integer", "Delete all but the best and this many newest saves."),
    Key("stop_signal", "text", "The signal that asks a trial to stop.", "TERM"),
    Key("stop_grace", "duration", "How long it has until KILL.", "30s"),
    Key("stall_after", "duration", "Stop a trial that makes no progress for this long."),
    Key("stall_startup", "duration",
        "Replaces `stall_after` until the first checkpoint or second report."),
    Key("on_stall", "text", "`stop`, or `retry` up to `retries` times (3 if that is 0).", "stop"),
    Key("progress", "list", "More metrics that count as progress."),
    Key("time_slice", "duration", "Stop an attempt after this long, and queue its trial again."),
    Key("max_slices", "integer",
        "Fail after this many; by default after 100, or 2 in a row with no new checkpoint."),
    Key("timeout", "duration", "Fail once all attempts together have run this long."),
    Key("on_finish", "list", "Commands that run on the master when the sweep ends."),
    Key("on_finish_timeout", "duration", "For each of them.", "1h"),
    Key("shutdown_when_done", "boolean", "Then shut down, once other sweeps are done.", "false"),

    Key("nodes", "integer", "How many nodes a trial needs at once.", "1"),
    Key("launcher", "text", "`torchrun` or `ray`."),
    Key("processes", "integer", "Ranks per node; by default one per GPU, or 1."),
    Key("join_timeout", "duration", "How long a node tries to reach the first.", "5m"),
    Key("allow_open_ports", "boolean", "Lets a Ray without tokens run.", "false"),
)

# What a Weights & Biases sweep file may have besides. The ignored keys concern W&B's service.
WANDB = (
    Key("program", "text", "The script, as a path in the workdir."),
    *(Key(path, "any", "Ignored.") for path in (
        "entity", "project", "description", "apiVersion", "kind", "controller", "job", "image_uri",
        "scheduler", "metric.impute", "metric.impute_while_running",
    )),
)
# fmt: on
