"""The sweep file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from msgspec import Struct, structs

from clustertool.config import gang, recovery, search, table, wandb_file
from clustertool.config.all_parameters import ParameterSet
from clustertool.config.cluster_file import read_name
from clustertool.config.command import read_command
from clustertool.config.document import from_python, read_yaml
from clustertool.config.file_keys import sweep_keys
from clustertool.config.hydra.programs import hydra_programs
from clustertool.config.item import Item
from clustertool.config.metric import metric_of
from clustertool.config.overrides import read_overrides
from clustertool.config.parameters import MAX_PARAMETERS, ParameterReader
from clustertool.config.sweep_checks import (
    check_complete,
    check_forms,
    check_size,
    unused_parameters,
)
from clustertool.errors import InputError, suggest
from clustertool.model.command.args_json import ParameterFormats
from clustertool.model.command.template import (
    FORMAT_BUILT_INS,
    NODE_BUILT_INS,
    TRIAL_BUILT_INS,
    WORD_LISTS,
    Command,
)
from clustertool.model.plan import DEFAULT_GRACE_S, Gang, Metric, SweepPlan
from clustertool.model.search_method import SearchMethod
from clustertool.model.space import Setting, Space

SweepSource = str | os.PathLike[str] | Mapping[str, object]


_SCRIPT = re.compile(r"([\w.-]+)\.(?:py|sh)\b")
_SIGNALS = ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "KILL")


class Flags(Struct, frozen=True):
    """What the command line gives in place of a file's keys."""

    command: str | None = None
    metric: str | None = None
    goal: str | None = None
    method: str | None = None
    trials: int | None = None
    nodes: int | None = None
    launcher: str | None = None


class SweepConfig(Struct, frozen=True):
    name: str
    plan: SweepPlan
    space: Space
    notices: tuple[str, ...] = ()  # what looks wrong, but may be meant
    program: str = ""  # a W&B file's, if its command runs it
    tables: tuple[str, ...] = ()  # the files that `trials` names


def default_sweep_file(name: str) -> Path:
    for path in (Path(name), Path("configs", name)):
        if path.exists():
            return path
    fix = "To write one for your script: fab init"
    if name != "grid-search.yaml":  # the only one that `init` writes
        fix = "To use the search's own file, add: --sweep grid-search.yaml --name curves"
    lack = f"There is no ./{name} or configs/{name}."
    raise InputError(f"{lack} Name a file with --sweep, or give --command. {fix}")


def read_sweep(
    source: SweepSource | None,
    overrides: str = "",
    name: str | None = None,
    winners: list[Setting] | None = None,
    inherited: Setting | None = None,
    flags: Flags | None = None,
) -> SweepConfig:
    """`winners` replace the file's own settings; `inherited` fills what the file leaves out."""
    flags = flags or Flags()
    written, stem = _document(source, flags)
    root = _with_flags(written, flags)
    reader, is_wandb = ParameterReader(), wandb_file.is_wandb(written)
    if is_wandb:
        root, notices = wandb_file.translated(root)
        reader = ParameterReader(wandb_file.as_python, is_lenient=True, notices=notices)
    root.with_keys(*sweep_keys())
    named = root.get("name") if name is None else Item(name, "--name", "name", quoted=True)

    method = search.read_method(root, is_wandb)
    root, tables = _with_tables(root, source, reader.notices)
    parameters = ParameterSet(
        reader.listed(root.get("trials")), reader.parameters(root.get("parameters").entries())
    )
    if winners is not None:
        parameters = parameters.starting_from(
            winners, inherited or {}, root.get("repeat_over").text()
        )
        method = SearchMethod(run_cap=method.run_cap if flags.trials else 0)  # in full, all of them
    elif parameters.listed and method.name != "grid":
        raise root.get("trials").error(
            f"`trials` lists settings, and `{method.name}` draws its own. For a count: `run_cap`."
        )
    is_whole_grid = method.name == "grid" and not method.run_cap
    changes, known = read_overrides(overrides, is_whole_grid), parameters.names
    parameters = parameters.changed(reader.parameters(changes.changes), changes.removals)
    parameters.check()
    if len(parameters.names) > MAX_PARAMETERS:
        raise root.error(f"there are more than {MAX_PARAMETERS:,} parameters. Put some in a file.")
    method, axes = search.split_drawn_and_listed(root, method, parameters.by_name)
    space = search.capped(root, method, Space(parameters.listed, axes))
    if method.distributions:
        method = structs.replace(method, bases=tuple(space.combinations()))

    formats = ParameterFormats(is_wandb, parameters.paths)
    passed_on = {n: word for n, word in changes.removals.items() if not _covers(n, known)}
    gang_plan = gang.read_gang(root, is_forced=flags.nodes is not None)
    plan = _plan(root, parameters.names, method, formats, gang_plan)
    plan = _for_hydra(plan, parameters, passed_on)
    check_complete(root, plan, parameters)
    check_forms(root, plan, parameters)
    check_size(root, method, space)
    notices = [*reader.notices, *unused_parameters(plan, parameters, known)]
    program = written.get("program").text()
    program = program if program in plan.command.text else ""
    name = read_name(named) if named else stem
    return SweepConfig(name, plan, space, tuple(notices), program, tables)


def for_workdir(config: SweepConfig, workdir: Path) -> SweepConfig:
    """With what the source there says of how the command's programs read their arguments."""
    plan = config.plan
    commands = [command.text for command in (plan.command, plan.resuming.command) if command]
    if plan.command.marks or plan.command.removals:  # only Hydra takes these
        commands = [text.replace("{{overrides}}", "{{args_append_hydra}}") for text in commands]
    formats = structs.replace(plan.formats, hydra=hydra_programs(commands, workdir))
    return structs.replace(config, plan=structs.replace(plan, formats=formats))


def read_metric(source: SweepSource) -> Metric | None:
    """Of a file that may still lack what --trials or --command will give."""
    root, _ = _document(source, Flags())
    item = wandb_file.metric(root, []) if wandb_file.is_wandb(root) else root.get("metric")
    return metric_of(item)


def _document(source: SweepSource | None, flags: Flags) -> tuple[Item, str]:
    """With the name that the sweep has if it is given none."""
    if source == "":
        raise InputError("--sweep is empty. Name a sweep file, or leave the flag out.")
    if source is None:
        if flags.command is None:
            raise InputError("There is nothing to run. Give a sweep file, or a command.")
        script = _SCRIPT.search(flags.command)
        return Item({}, "the command line"), wandb_file.fit_name(script[1] if script else "")
    if isinstance(source, Mapping):
        return from_python(source, "the sweep"), "sweep"
    path = Path(source).expanduser().absolute()
    return read_yaml(path), wandb_file.fit_name(path.stem)


def _with_tables(
    root: Item, source: SweepSource | None, notices: list[str]
) -> tuple[Item, tuple[str, ...]]:
    """With rows in place of each file that `trials` names; and those files."""
    trials, comma = root.get("trials"), root.get("decimal_comma")
    is_file = source is not None and not isinstance(source, Mapping)
    folder = Path(str(source)).expanduser().absolute().parent if is_file else Path.cwd()
    settings, tables = [], []
    for member in trials.members():
        if not (member and isinstance(member.value, str)):
            settings.append(member)
            continue
        if not member.text().lower().endswith(table.SUFFIXES):
            count = ". For a count: `run_cap`" if member.text().isdigit() else ""
            raise member.wrong(f"a list of settings, such as [{{lr: 0.1}}], or a .csv file{count}")
        path = member.path(folder)
        encoding = table.encoding_of(root.get("encoding"))
        settings += table.read_table(path, comma.boolean() if comma else None, notices, encoding)
        tables.append(str(path))
    if not tables:
        for key in filter(None, (comma, root.get("encoding"))):
            raise key.error(f"`{key.key}` does nothing without `trials: FILE.csv`. Remove it.")
        return root, ()
    entries = {**root.entries(), "trials": replace(trials, value=settings)}
    return replace(root, value=entries), tuple(tables)


def _with_flags(root: Item, flags: Flags) -> Item:
    def given(**by_key: str) -> dict[str, Item]:
        return {
            key: Item(str(value), "the command line", f"--{flag}", quoted=True)
            for key, flag in by_key.items()
            if (value := getattr(flags, flag)) is not None
        }

    entries = {**root.entries(), **given(command="command", method="method", run_cap="trials")}
    entries |= given(nodes="nodes", launcher="launcher")
    if changes := given(name="metric", goal="goal"):
        metric = root.get("metric")
        own = metric.entries() if isinstance(metric.value, dict) else {}
        if flags.metric is not None and flags.metric != (
            own["name"].text() if "name" in own else None
        ):
            own = {}  # another metric's goal, pattern and target say nothing of this one
        if not {"name", "goal"} <= {*own, *changes} and not own:
            raise InputError("--metric and --goal go together: --metric val_loss --goal minimize")
        entries["metric"] = replace(metric, value={**own, **changes})
    return replace(root, value=entries)


def _covers(name: str, known: list[str]) -> bool:
    return any(other == name or other.startswith(f"{name}.") for other in known)


def _for_hydra(plan: SweepPlan, parameters: ParameterSet, removals: dict[str, str]) -> SweepPlan:
    """`+`, `++` and `~` speak of the script's own configuration, so they must reach it."""
    if "overrides" not in plan.names:
        for name in removals:
            raise InputError(
                f"--set: there is no `{name}` to remove. {suggest(name, parameters.names)}"
            )
        return plan

    def marked(command: Command) -> Command:
        return structs.replace(command, marks=parameters.marks, removals=tuple(removals.values()))

    resumed = plan.resuming.command
    resuming = structs.replace(plan.resuming, command=resumed and marked(resumed))
    return structs.replace(plan, command=marked(plan.command), resuming=resuming)


def _plan(
    root: Item,
    names: list[str],
    method: SearchMethod,
    formats: ParameterFormats,
    gang_plan: Gang | None,
) -> SweepPlan:
    built_ins = (*WORD_LISTS, *FORMAT_BUILT_INS, *TRIAL_BUILT_INS, *NODE_BUILT_INS)
    built_ins += ("hostfile",) * bool(gang_plan)
    root.get("command").argument()
    command, resuming = recovery.read_commands(root, names, built_ins)
    for value in root.get("env").entries().values():
        for name in (name for name in names if f"{{{{{name}}}}}" in value.text()):
            raise value.error(f"`env` is not filled in. Start `command` with VAR={{{{{name}}}}}.")
    signal = root.get("stop_signal")
    unprefixed = Item(re.sub("(?i)^SIG", "", signal.text("TERM")), signal.where, signal.key)
    return SweepPlan(
        command=command,
        metric=metric_of(root.get("metric")),
        before=tuple(read_command(i, (), NODE_BUILT_INS) for i in root.get("before").members()),
        env=root.get("env").environment(),
        retries=root.get("retries").integer(most=1000),
        stop_signal=unprefixed.choice(_SIGNALS, "TERM"),
        stop_grace_s=root.get("stop_grace").duration_s(DEFAULT_GRACE_S),
        pause_after=root.get("pause_after").integer(3),
        plot=root.get("plot").texts(),
        resuming=resuming,
        clocks=recovery.read_clocks(root),
        finish=recovery.read_finish(root),
        repeat_over=root.get("repeat_over").text(),
        gpus=root.get("gpus").integer(1, most=1024),
        max_parallel=root.get("max_parallel").integer(least=1),
        method=method,
        formats=formats,
        gang=gang_plan,
        tty=root.get("tty").boolean(),
    )
