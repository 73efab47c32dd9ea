"""The next step that follows from why trials failed."""

from __future__ import annotations

import json
import posixpath
import re
import shlex
from collections.abc import Mapping
from enum import Enum
from typing import Protocol

from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import nearest
from clustertool.model.plan import SweepPlan
from clustertool.results.failure_causes import FailureCause, FailureKind
from clustertool.results.flag_advice import flag_advice
from clustertool.results.trial_result import TrialResult


class NextStep(str, Enum):
    """What makes the fix take effect."""

    RESUME = "resume"  # which applies the cluster file
    NEW_CODE = "new_code"  # `resume --new-code`
    SUBMIT = "submit"  # the sweep again, as a new version
    SUBMIT_AND_RESUME = "submit_and_resume"  # for a key that makes no new version


class Advice(Struct, frozen=True):
    cause: FailureKind
    fix: str
    then: NextStep
    trials: tuple[str, ...] = ()


class ProjectFiles(Protocol):
    """The user's files as they are now. Paths are from the workdir."""

    @property
    def shipped(self) -> set[str]: ...
    @property
    def options(self) -> list[str]: ...
    def exists(self, path: str) -> bool: ...


# Where a module's name is not its package's.
_PACKAGES = {
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "yaml": "pyyaml",
    "absl": "absl-py",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "hydra": "hydra-core",
    "dotenv": "python-dotenv",
    "git": "gitpython",
    "bs4": "beautifulsoup4",
    "attr": "attrs",
    "dateutil": "python-dateutil",
    "pkg_resources": "'setuptools<81'",
    "orbax": "orbax-checkpoint",
    "faiss": "faiss-cpu",
    "Bio": "biopython",
}
_FLAG_KINDS = (
    FailureKind.UNKNOWN_FLAG,
    FailureKind.BAD_VALUE,
    FailureKind.MISSING_FLAG,
    FailureKind.UNKNOWN_KEY,
)
_FIXES: Mapping[FailureKind, tuple[str, NextStep]] = {
    FailureKind.WRONG_VERSION: (
        "The nodes have another version of {0} than the code needs. "
        "Install the one that works for you under `setup:` in {cluster}.",
        NextStep.RESUME,
    ),
    FailureKind.MISSING_LIBRARY: (
        "The node lacks the library {0}. Install it under `setup:` in {cluster}, "
        "or put its folder on LD_LIBRARY_PATH in `activate:`.",
        NextStep.RESUME,
    ),
    FailureKind.MISSING_VARIABLE: (
        "Trials do not get your shell's variables. Set {0} under `env:` in {cluster}, "
        "or export it here and name it under `secrets:`.",
        NextStep.RESUME,
    ),
    FailureKind.NO_LAUNCHER: (
        "The script expects a launcher. Add `launcher: torchrun` to the sweep file.",
        NextStep.SUBMIT,
    ),
    FailureKind.NO_TERMINAL: (
        "The script needs a terminal. Add `tty: true` to the sweep file.",
        NextStep.SUBMIT_AND_RESUME,
    ),
    FailureKind.ASKS: (
        "The script waits for an answer, and nobody types in a trial. "
        "Take out the question or the breakpoint.",
        NextStep.NEW_CODE,
    ),
    FailureKind.GPU_MEMORY: (
        "The GPU ran out of memory. Lower the batch size or the model's size in the sweep. "
        "If trials share a GPU, lower `slots:` in {cluster} and resume instead.",
        NextStep.SUBMIT,
    ),
    FailureKind.MEMORY: (
        "The node seems to have run out of memory. Run fewer trials on it with `slots:` in "
        "{cluster}, or use nodes with more. If one trial alone is too large, make it smaller.",
        NextStep.RESUME,
    ),
    FailureKind.NO_GPU: (
        "The script found no GPU that it can use. `fab doctor` checks the driver. "
        "Install a build for it under `setup:` in {cluster}, or use nodes with GPUs.",
        NextStep.RESUME,
    ),
    FailureKind.TOO_FEW_GPUS: (
        "A trial sees only its own GPUs, numbered from 0. "
        "Set `gpus:` in the sweep file to as many as the script uses.",
        NextStep.SUBMIT_AND_RESUME,
    ),
    FailureKind.DISK: (
        "A disk is full. `fab doctor` shows the room on each node. Free some, "
        "or keep the trials' files elsewhere with `shared:` in {cluster}.",
        NextStep.RESUME,
    ),
    FailureKind.NO_NETWORK: (
        "The node could not reach a server. If the script downloads something, download it here "
        "and list it under `data:` in {cluster}. A proxy goes under `env:`.",
        NextStep.RESUME,
    ),
    FailureKind.WANDB_LOGIN: (
        "W&B is not logged in on the node. In {cluster}, add `env: {{WANDB_MODE: offline}}`, "
        "or export your key here and add `secrets: [WANDB_API_KEY]`.",
        NextStep.RESUME,
    ),
    FailureKind.WEIGHTS_ONLY: (
        "Since 2.6, PyTorch refuses a checkpoint that holds more than weights, as loading it can "
        "run code. If you trust the file, add `TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD: 1` under `env:` "
        "in {cluster}.",
        NextStep.RESUME,
    ),
    FailureKind.UNKNOWN: (
        "Look for the cause in the log, and fix the script. "
        "After a change to the sweep's `command`, run the sweep again instead.",
        NextStep.NEW_CODE,
    ),
}


class Adviser:
    def __init__(self, config: ClusterConfig, plan: SweepPlan, project: ProjectFiles) -> None:
        self._config, self._plan, self._project = config, plan, project
        self._cluster = "cluster.yaml (which `fab init` writes)"
        if config.file:
            self._cluster = posixpath.basename(config.file)

    def advice(self, cause: FailureCause, trial: TrialResult) -> Advice:
        return Advice(cause.kind, *self._fix(cause, trial))

    def _fix(self, cause: FailureCause, trial: TrialResult) -> tuple[str, NextStep]:
        kind, subject = cause.kind, from_the_workdir(cause.subject)
        if kind in _FLAG_KINDS:
            known = self._project.options
            fix = flag_advice(cause, trial.log_tail, self._plan, trial.setting, known)
            if len(trial.history) > 1 and trial.history[-1].checkpoint:  # its first start went well
                keys = r"`parameters` or `command`|`command`"
                return re.sub(keys, "`resume_args`", fix), NextStep.SUBMIT_AND_RESUME
            return fix, NextStep.SUBMIT
        if kind is FailureKind.MISSING_MODULE:
            return self._module(subject)
        if kind is FailureKind.MISSING_PROGRAM:
            return self._program(subject)
        if kind is FailureKind.MISSING_FILE:
            return self._file(subject)
        if kind is FailureKind.MISSING_FOLDER:
            start = f"mkdir -p {shlex.quote(subject)} &&"
            lack = f"The script writes in {subject}, which a trial does not have."
            return f"{lack} Start `command` with `{start}`.", NextStep.SUBMIT
        if kind is FailureKind.NOT_EXECUTABLE:
            if "Permission denied" in trial.log_tail:
                return f"Make it executable: chmod +x {shlex.quote(subject)}", NextStep.NEW_CODE
            lack = f"The node has no interpreter for the first line of {subject}."
            return f"{lack} Correct that line, and any Windows line endings.", NextStep.NEW_CODE
        if kind is FailureKind.NO_LAUNCHER and cause.subject:
            return cause.subject, NextStep.SUBMIT
        if kind is FailureKind.NO_TERMINAL and self._plan.tty:
            lack = "The trial has a terminal, but the script's input or output is not on it."
            return f"{lack} Take the pipe or the redirection out of `command`.", NextStep.SUBMIT
        if kind is FailureKind.BUG:
            return f"Fix the error{f' at {subject}' * bool(subject)}.", NextStep.NEW_CODE
        if kind is FailureKind.MEMORY and self._config.capabilities.queues_jobs:
            return (
                f"The job ran out of memory. Raise `slurm.memory` in {self._cluster}.",
                NextStep.RESUME,
            )
        fix, then = _FIXES[kind]
        return fix.format(subject, cluster=self._cluster), then

    def _module(self, module: str) -> tuple[str, NextStep]:
        project, top, stem = self._project, module.partition(".")[0], module.replace(".", "/")
        own = re.compile(rf"(.*/)?{re.escape(stem)}(\.py|/__init__\.py)")
        folders = {match[1] or "" for match in map(own.fullmatch, project.shipped) if match}
        roots = (one for one in folders if f"{one}__init__.py" not in project.shipped)
        # A lone file deep in the project, such as utils/yaml.py, may only share the name.
        roots = (
            r for r in roots if r in ("", "src/") or f"{r}{top}/__init__.py" in project.shipped
        )
        if (root := min(roots, key=len, default=None)) is not None:
            folder = f"$PWD/{shlex.quote(root[:-1])}" if root else "$PWD"
            start = f"export PYTHONPATH={folder}:$PYTHONPATH;"
            lack = f"`{top}` is your own, but Python does not find it."
            return f"{lack} Start `command` with `{start}`.", NextStep.SUBMIT
        if home := next(filter(project.exists, (f"{stem}.py", f"{stem}/__init__.py")), None):
            return f"{home} is not shipped. Take it out of .gitignore.", NextStep.NEW_CODE
        if project.exists(f"../{top}/__init__.py"):  # by way of `sys.path.append("..")`
            return self._unshipped(f"../{top}")
        if top != module and any(file.startswith(f"{top}/") for file in project.shipped):
            return f"Your package `{top}` has no `{module}`. Correct the import.", NextStep.NEW_CODE
        if top != module:  # Python names the first part that it cannot find
            return _FIXES[FailureKind.WRONG_VERSION][0].format(
                top, cluster=self._cluster
            ), NextStep.RESUME
        package, lack = _PACKAGES.get(top, top), f"The trial's Python has no `{top}`."
        if re.search(r"\buv run\b", self._plan.command.text):
            return (
                f"{lack} Add its package to the project, as with `uv add {package}`.",
                NextStep.NEW_CODE,
            )
        setup = " ".join(line.text for line in self._config.setup)
        if "requirements.txt" in project.shipped and "requirements.txt" not in setup:
            package = "-r requirements.txt"
        fix = f"Add its package under `setup:` in {self._cluster}, as with `pip install {package}`."
        return f"{lack} {fix}{self._or_activate()}", NextStep.RESUME

    def _program(self, name: str) -> tuple[str, NextStep]:
        if name in self._project.shipped:
            return (
                f"Bash does not look for {name} in the workdir. Write `./{name}`.",
                NextStep.SUBMIT,
            )
        lack = f"`{name}` is not on the PATH of a trial, whose shell is not interactive."
        if re.fullmatch(r"python[\d.]*|conda|module", name):
            line = "the line that sets it up, such as `source ~/venv/bin/activate`"
            return f"{lack} Set `activate:` in {self._cluster} to {line}.", NextStep.RESUME
        return (
            f"{lack} Install it under `setup:` in {self._cluster}.{self._or_activate()}",
            NextStep.RESUME,
        )

    def _or_activate(self) -> str:
        other = " If an environment on the nodes has it, choose that with `activate:`."
        return "" if self._config.activate else other

    def _file(self, path: str) -> tuple[str, NextStep]:
        project, data = self._project, f"`data:` in {self._cluster}"
        if not path:
            return (
                f"The script misses a file. List what is not in the workdir under {data}.",
                NextStep.RESUME,
            )
        if path.startswith(("/", "~")):
            why = " On `local`, each node has a home of its own." * (
                self._config.capabilities.on_this_machine
            )
            fix = f"List it under {data}, and give the script the path that it has there."
            return f"The node has no {path}.{why} {fix}", NextStep.SUBMIT
        for folder in self._config.data:
            if f"{path}/".startswith(f"{folder.path}/"):
                fix = f"Put it in {folder.source}, from which `data` gives {folder.path}."
                return f"The trial had no {path}. {fix}", NextStep.NEW_CODE
        if path in project.shipped:
            fix = "Unless you have added it since, the script looks for it from another folder."
            return f"The workdir has {path}. {fix}", NextStep.NEW_CODE
        if posixpath.basename(path).startswith(".env"):
            fix = f"Export its variables here, name them under `secrets:` in {self._cluster}"
            return (
                f"{path} is not shipped. {fix}, and let the script do without it.",
                NextStep.NEW_CODE,
            )
        return self._unshipped(path)

    def _unshipped(self, path: str) -> tuple[str, NextStep]:
        project, parts = self._project, path.split("/")
        starts = ("/".join(parts[: count + 1]) for count, p in enumerate(parts) if p != "..")
        top = next((start for start in starts if start not in project.shipped), path)
        is_outside = path.startswith("../")
        if project.exists(top if is_outside else path):
            why = "lies outside the workdir" if is_outside else "is named in .gitignore"
            is_beside = posixpath.dirname(self._config.file or "") in ("", self._config.workdir)
            source = top if is_beside else posixpath.normpath(f"{self._config.workdir}/{top}")
            return (
                f"{top} {why}, so it is not shipped. {self._add_data(top, source)}.",
                NextStep.RESUME,
            )
        if path.endswith((".py", ".sh")):
            near = nearest(path, [file for file in project.shipped if file.endswith(path[-3:])])
            meant = f" Did you mean `{near}`?" if near else ""
            return f"The workdir has no {path}.{meant} Correct `command`.", NextStep.SUBMIT
        return (
            f"The trial has no {path}, nor does this machine. {self._add_data(top, 'PATH')}, "
            "where PATH is its place here, or node:/PATH for one on the nodes.",
            NextStep.RESUME,
        )

    def _add_data(self, path: str, source: str) -> str:
        entry = f"{_scalar(path)}: {_scalar(source)}"
        if self._config.data:  # a second `data` would be refused
            return f"Add `{entry}` under `data:` in {self._cluster}"
        return f"Add `data: {{{entry}}}` to {self._cluster}"


def from_the_workdir(path: str) -> str:
    """A path in a trial's folder, as the script would write it. Any other stays as it is."""
    if inside := re.fullmatch(r"/.*?/sweeps/[^/]+/[0-9a-f]{12}[^/]*/(.*)", path):
        inner = posixpath.normpath(inside[1])
        return inner.removeprefix("work/") if inner.startswith("work/") else f"../{inner}"
    return posixpath.normpath(path) if path else ""


def _scalar(text: str) -> str:
    return text if re.fullmatch(r"[\w./-]+", text) else json.dumps(text, ensure_ascii=False)
