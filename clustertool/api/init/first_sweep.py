"""The sweep file that `init` writes for a script: one that runs, or notes on what it lacks."""

from __future__ import annotations

import ast
import contextlib
import json
import math
import os
import re
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from clustertool.api.init.guess import guess_metric, runs_in_its_folder, wrappers_of
from clustertool.config.script import parsed, source_of
from clustertool.config.script_options import ScriptInterface, ScriptOption, interface_of
from clustertool.config.shell_script import ValueSource, Wrapper, wrapper_of
from clustertool.model.text import plain

_SWEPT = {  # the names of an option, and the factors by which its default is varied
    "lr": (r"(base_|init_|initial_|max_|peak_)?(lr|learning_?rate)|blr|lr0", (0.3, 1, 3), 0.001),
    "batch_size": (r"(train_|per_device_train_)?batch_?size|bs", (0.5, 1), 32),
}
_OUTPUT = re.compile(r"(work|out|output|log|save|ckpt|checkpoint|result|exp)s?_?(dir|folder)|out")
_SHARED_PLACE = re.compile(r"[/~]|\.\.|(\./)?data(sets?)?/")
_RESUME = re.compile(r"resume(_from)?(_checkpoint)?|ckpt_path")
_PROCESS_COUNT = re.compile(r"(?i)-*(n|num)?_?(gpus?|procs?)([_-]per[_-]node)?")
_DATA_PLACE = re.compile(r"data(set)?_?(dir|path|root|folder)")
_TRAINER_DATA = ("dataset_name", "task_name", "train_file", "train_dir")


class FirstSweep(Struct, frozen=True):
    text: str
    to_edit: dict[str, str]  # by key: what the user must fill in
    interface: ScriptInterface


def scalar(text: str) -> str:
    """As YAML."""
    is_plain = re.fullmatch(r"[A-Za-z][\w ./=+{}-]*", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def first_sweep(folder: Path, script: str | None, files: Collection[str]) -> FirstSweep:
    is_shell = bool(script and _is_shell(folder / script))
    wrapper = wrapper_of(source_of(folder / script), files) if script and is_shell else None
    program = wrapper.script if wrapper else None if is_shell else script
    interface = interface_of(program, folder, {*files, program}) if program else ScriptInterface()
    draft = _Draft(interface, wrapper)
    draft.fill()
    start = (
        ["bash", shlex.quote(script or "")]
        if is_shell
        else _python(folder, script or "train.py", files)
    )
    if script and not is_shell and runs_in_its_folder(folder, script, interface):
        start = _from_its_folder(script, start)
    if is_shell and is_uv_project(folder) and b"uv run" not in source_of(folder / (script or "")):
        start = ["uv", "run", *start]
    lacks = (
        draft.lacks(folder)
        if program
        else ["Name your script and pass it {{NAME}} for each parameter."]
    )
    if script and lacks and (others := wrappers_of(script, folder, files)):
        lacks.append(f"Or delete this file, and run: fab init --script {shlex.quote(others[0])}")
    metric = guess_metric(replace(interface, options=draft.options))
    command = " ".join([*draft.variables, *start, *draft.words])
    lines = [
        "# Each combination of the parameters is one trial, in a working directory of its own.",
        *(f"# {plain(text)}" for text in lacks),
        f"command: {scalar(command)}",
        "parameters:" if draft.parameters else "# parameters: {lr: [0.0003, 0.001, 0.003]}",
        *(f"  {name}: [{values}]" for name, values in draft.parameters.items()),
        "# Read from what the script prints. To see the names: clustertool metrics --from LOG",
        f"metric: {{name: {scalar(metric.name)}, goal: {metric.goal}}}"
        if metric
        else "# metric: {name: val_loss, goal: minimize}",
        f"# resume_args: {draft.resume_args()}  # added when an interrupted trial goes on",
    ]
    to_edit = {"command": " ".join(lacks)} if lacks else {}
    to_edit |= {} if metric else {"metric": "Name the value to rank by, as the script prints it."}
    return FirstSweep("\n".join(lines) + "\n", to_edit, interface)


def is_uv_project(folder: Path) -> bool:
    return (folder / "uv.lock").exists() or b"[tool.uv" in source_of(folder / "pyproject.toml")


def _is_shell(path: Path) -> bool:
    return path.suffix in (".sh", ".bash") or bool(re.match(rb"#!.*\b(ba)?sh\b", source_of(path)))


def _python(folder: Path, script: str, files: Collection[str]) -> list[str]:
    """A file that imports the package which it lies in can be run only as a module."""
    python = ["uv", "run", "python"] if is_uv_project(folder) else ["python"]
    path, source = Path(script), source_of(folder / script)
    parts = path.with_suffix("").parts
    is_in_src = parts[0] == "src" and not re.search(rb"(from|import) src\b", source)
    parts = parts[is_in_src:]
    imports = [node for node in ast.walk(parsed(source)) if isinstance(node, ast.ImportFrom)]
    is_relative = any(node.level for node in imports)
    names_it = re.search(rb"(from|import) %s\b" % re.escape(parts[0].encode()), source)
    is_beside = str(path.with_name(f"{parts[0]}.py")) in files
    finds_its_root = re.search(rb"sys\.path|setup_root", source)
    is_module = is_relative or (names_it and not (finds_its_root or is_beside))
    if not (is_module and parts[1:] and all(map(str.isidentifier, parts))):
        return [*python, shlex.quote(script)]
    is_installed = python[0] == "uv" and b"[build-system]" in source_of(folder / "pyproject.toml")
    search = ["PYTHONPATH=src:$PYTHONPATH"] * (is_in_src and not is_installed)
    return [*search, *python, "-m", ".".join(parts).removesuffix(".__main__")]


def _from_its_folder(script: str, start: list[str]) -> list[str]:
    """`start` runs it from the top of the project, whose packages it must still find."""
    path = Path(script)
    top = "/".join([".."] * len(path.parent.parts))
    words = [word.replace("PYTHONPATH=src", f"PYTHONPATH={top}/src") for word in start]
    if "-m" not in words:
        words[-1] = shlex.quote(path.name)
    elif words == start:
        words.insert(0, f"PYTHONPATH={top}:$PYTHONPATH")
    return ["cd", shlex.quote(str(path.parent)), "&&", *words]


class _Draft:
    """The command's arguments, and the parameters that they pass."""

    def __init__(self, interface: ScriptInterface, wrapper: Wrapper | None) -> None:
        self.variables: list[str] = []
        self.words: list[str] = []
        self.parameters: dict[str, str] = {}
        self._interface, self._wrapper = interface, wrapper
        self._script = next(iter(interface.sources), "")
        self._source = b"\n".join(interface.sources.values())
        self._inlets = wrapper.flags if wrapper else {}
        self._numbered: dict[int, str] = {}  # the shell script's own arguments
        self._unknown: list[str] = []  # what the shell script needs
        options = {option.flag: option for option in interface.options}
        for flag, inlet in self._inlets.items():
            option = options.get(flag) or ScriptOption(flag, joiner=" " if flag[0] == "-" else "=")
            options[flag] = replace(option, default=inlet.default, is_required=False)
        self.options = sorted(options.values(), key=_remoteness)
        self._open = list(self.options)  # not given yet

    def fill(self) -> None:
        self.words += [] if self._wrapper else map(shlex.quote, self._interface.words)
        for name, (names, factors, usual) in _SWEPT.items():
            self._sweep(name, names, factors, usual)
        if not self.parameters and any(self._give(o, "{{seed}}") for o in self._named("seed")):
            self.parameters["seed"] = "0, 1, 2"
        for option in self._named(_OUTPUT):
            # All trials on a node would write to one place.
            if option.is_required or _SHARED_PLACE.match(str(option.default)):
                self._give(option, "{{checkpoint_dir}}")
        if self._interface.is_trainer and not self._wrapper:
            steps = ("do_train", "do_eval")
            self.words += [f"--{step}" for step in steps if f".{step}".encode() in self._source]
        self._fill_in_the_wrapper()

    def lacks(self, folder: Path) -> list[str]:
        needed = [o.flag for o in self._open if o.is_required and (o.joiner or not self._wrapper)]
        lacks = []
        if needed or self._unknown:
            lacks.append(f"Add what the script also needs: {', '.join(needed + self._unknown)}.")
        data = self._named("|".join(_TRAINER_DATA)) if self._interface.is_trainer else []
        if data and not any(option.default or option.is_required for option in data):
            lacks.append(f"Name its data with {' or '.join(option.flag for option in data)}.")
        elif not re.search(rb"download *= *True", self._source):
            lacks += self._absent_data(folder)
        if not self.parameters and self._wrapper and not self._wrapper.passes_on:
            lacks.append(f'No value reaches {self._script}: add "$@" to the line that runs it.')
        elif not self.parameters:
            form = "KEY={{NAME}}" if self._interface.is_hydra else "--FLAG {{NAME}}"
            lacks.append(f"No learning rate was found among its options. To vary one, add {form}.")
        return lacks

    def _absent_data(self, folder: Path) -> Iterator[str]:
        if runs_in_its_folder(folder, self._script, self._interface):
            folder = folder / Path(self._script).parent
        for option in [one for one in self._named(_DATA_PLACE) if not one.is_required][:1]:
            path = str(option.default or "")
            if not path:
                yield f"Name its data with {option.flag}, unless it needs none."
            elif "$" not in path and not os.path.exists(folder / os.path.expanduser(path)):
                yield f"Name its data with {option.flag}: its default, {path}, is not here."

    def resume_args(self) -> str:
        found = (one for one in self._named(_RESUME) if one.joiner)
        option = next(
            found, ScriptOption("ckpt_path", joiner="=") if self._interface.is_hydra else None
        )
        option = option or ScriptOption("--resume")
        is_switch = option.is_switch or isinstance(option.default, bool)
        if is_switch:
            return option.flag if option.is_switch else f"{option.flag}{option.joiner}True"
        return f"{option.flag}{option.joiner}{{{{checkpoint}}}}"

    def _named(self, names: str | re.Pattern[str]) -> list[ScriptOption]:
        plain = (option for option in self._open if re.fullmatch(r"[\w./@-]+", option.flag))
        return [option for option in plain if re.fullmatch(names, option.name)]

    def _sweep(self, name: str, names: str, factors: tuple[float, ...], usual: float) -> None:
        for option in self._named(names):
            default = _number(option.default)
            is_other = default is None and option.default not in (None, "", "???")
            if is_other or option.is_switch or not self._give(option, f"{{{{{name}}}}}"):
                continue  # such as a schedule, or Hydra's ${...} of another key
            values = [(default or usual) * factor for factor in factors]
            whole = isinstance(usual, int)
            texts = (str(math.ceil(v)) if whole else _float_text(v) for v in values)
            self.parameters[name] = ", ".join(dict.fromkeys(texts))
            return

    def _give(self, option: ScriptOption, value: str) -> bool:
        """False if no value can reach it."""
        variable = self._inlets.get(option.flag, ValueSource("", "")).variable
        if variable.isdigit():
            self._numbered[int(variable)] = value
        elif variable:
            self.variables.append(f"{variable}={value}")
        elif option.joiner and (not self._wrapper or self._wrapper.passes_on):
            self.words.append(f"{option.flag}{option.joiner}{value}")
        else:
            return False
        self._open.remove(option)
        return True

    def _fill_in_the_wrapper(self) -> None:
        """Its arguments go by their place, so those before ours must be given too."""
        arguments = self._wrapper.arguments if self._wrapper else {}
        is_followed = bool(self.words)
        needed = [n for n, (_, default) in arguments.items() if is_followed or not default]
        words = []
        for place in range(1, max([0, *self._numbered, *needed]) + 1):
            name, default = arguments.get(place, ("", ""))
            default = default or "1" * bool(_PROCESS_COUNT.fullmatch(name))  # a trial has one GPU
            words.append(self._numbered.get(place) or shlex.quote(default or f"ARGUMENT_{place}"))
            if not (default or place in self._numbered):
                self._unknown.append(f"a value for ARGUMENT_{place}" + f" ({name})" * bool(name))
        inlets = {i.variable: (flag, i.default) for flag, i in self._inlets.items() if i.variable}
        self.words[:0] = words
        given = {text.partition("=")[0] for text in self.variables}
        for name, (flag, default) in inlets.items():
            if not (default or name.isdigit() or name in given or name.startswith("SLURM")):
                self._unknown.append(f"the variable {name} ({flag})")


def _remoteness(option: ScriptOption) -> tuple[bool, int]:
    """`optimizer.lr` is likelier to be the one than `scheduler.warmup.lr` or `eval.batch_size`."""
    groups = option.flag.rpartition(".")[0]
    return bool(re.search(r"sched|val|test", groups)), groups.count(".") + bool(groups)


def _number(value: object) -> float | None:
    with contextlib.suppress(ValueError):
        if not isinstance(value, bool) and isinstance(value, int | float | str):
            return float(value) if 0 < float(value) < math.inf else None
    return None


def _float_text(value: float) -> str:
    """Never a whole number, which a parser that checks types would refuse."""
    text = f"{value:g}"
    return f"{text}.0" if text.isdigit() else text
