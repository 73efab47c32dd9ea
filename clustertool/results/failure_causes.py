"""Why a trial failed, as far as the end of its log tells.

These are other programs' words, so a cause only chooses the advice, and never a trial's fate.
"""

from __future__ import annotations

import re
from enum import Enum

from msgspec import Struct


class FailureKind(str, Enum):
    UNKNOWN_FLAG = "unknown_flag"
    BAD_VALUE = "bad_value"
    MISSING_FLAG = "missing_flag"
    UNKNOWN_KEY = "unknown_key"  # of a Hydra program
    MISSING_MODULE = "missing_module"
    WRONG_VERSION = "wrong_version"
    MISSING_LIBRARY = "missing_library"
    MISSING_PROGRAM = "missing_program"
    NOT_EXECUTABLE = "not_executable"
    MISSING_FILE = "missing_file"
    MISSING_FOLDER = "missing_folder"  # to write in
    MISSING_VARIABLE = "missing_variable"
    NO_LAUNCHER = "no_launcher"
    NO_TERMINAL = "no_terminal"
    ASKS = "asks"
    GPU_MEMORY = "gpu_memory"
    MEMORY = "memory"
    NO_GPU = "no_gpu"
    TOO_FEW_GPUS = "too_few_gpus"
    DISK = "disk"
    NO_NETWORK = "no_network"
    WANDB_LOGIN = "wandb_login"
    WEIGHTS_ONLY = "weights_only"  # torch.load refuses a class in a checkpoint
    BUG = "bug"  # a traceback of any other kind
    UNKNOWN = "unknown"


class FailureCause(Struct, frozen=True):
    kind: FailureKind
    subject: str = ""  # the flag, module, path or variable; for a bug, its file and line


_QUOTED = r"""['"\u2018`]([^'"\u2019`\n]+)['"\u2019`]"""
_ABSENT = "No such file or directory"
_LACKING = r"(?i:not found|not exist|doesn't exist|not a (?:valid )?directory|(?:not|n't) find)"
_PATH = r"(?<![\w./:-])((?:\.\.?|~)?/[\w./-]*\w)"
_FLAG = r"(-[\w.-]+(?:/-[\w.-]+)*)"

# The first that fits decides. Its first group that matched is the subject.
_SIGNS = (
    # argparse, HfArgumentParser, jsonargparse, tyro, click, typer, absl and fire
    (
        FailureKind.UNKNOWN_FLAG,
        r"(?:[Uu]nrecognized (?:arguments|options)|Could not consume arg): (.+)",
    ),
    (FailureKind.UNKNOWN_FLAG, r"not used by the HfArgumentParser: (.+)|ambiguous option: (\S+)"),
    (
        FailureKind.UNKNOWN_FLAG,
        rf"[Nn]o such option:? '?{_FLAG}|unexpected extra argument\S* \((.+)\)",
    ),
    (FailureKind.UNKNOWN_FLAG, rf"Unknown command line flag {_QUOTED}|Unknown config key: (\S+)"),
    (FailureKind.MISSING_FLAG, r"(?:arguments are required|for the required argument): (.+)"),
    (FailureKind.MISSING_FLAG, rf"Missing (?:option|argument) {_QUOTED}|Missing from \S+\s+(\S+)"),
    (FailureKind.MISSING_FLAG, rf"Flag {_FLAG} must have a value|Missing mandatory value: (\S+)"),
    (FailureKind.MISSING_FLAG, rf"You must specify {_QUOTED}"),
    (
        FailureKind.MISSING_FILE,
        rf"(?:Path|File|Directory) {_QUOTED} does not exist|can't open {_QUOTED}",
    ),
    (
        FailureKind.BAD_VALUE,
        rf"error: argument {_FLAG}|Invalid value for '{_FLAG}|Error parsing {_FLAG}",
    ),
    (
        FailureKind.BAD_VALUE,
        rf"Option '{_FLAG}' (?:does not take|requires)|parsing error: flag {_FLAG}",
    ),
    # Hydra
    (FailureKind.UNKNOWN_KEY, rf"Could not override {_QUOTED}"),
    (FailureKind.BAD_VALUE, rf"In '.*': Could not find {_QUOTED}|An item is already at {_QUOTED}"),
    (FailureKind.BAD_VALUE, r"Ambiguous value for argument '([^=]+)|hydra\.cc/\S*override_grammar"),
    (FailureKind.MISSING_MODULE, r"No module named '?([\w.]+)|Error locating target '(\w+)"),
    (
        FailureKind.MISSING_MODULE,
        r"ImportError:[\s\S]*?pip install (?:-\S+ )*['\"]?([A-Za-z][\w-]*)",
    ),
    (FailureKind.WRONG_VERSION, r"cannot import name '\w+' from '(\w+)[\w.]*' \(\S*-packages/"),
    (
        FailureKind.WRONG_VERSION,
        r"-packages/(\w+)/\S*: undefined symbol|module '(numpy)' has no attr",
    ),
    (FailureKind.MISSING_LIBRARY, r"([\w.+-]+): cannot open shared object file"),
    (
        FailureKind.GPU_MEMORY,
        r"(?:CUDA|HIP|MPS backend)(?: error:)? out of memory|_STATUS_ALLOC_FAILED",
    ),
    (FailureKind.GPU_MEMORY, r"RESOURCE_EXHAUSTED|ResourceExhaustedError|OutOfMemoryError"),
    (
        FailureKind.MEMORY,
        r"MemoryError|can't allocate memory|Cannot allocate memory|std::bad_alloc",
    ),
    (FailureKind.MEMORY, r"by signal: Killed|exitcode: -9\b|signal SIGKILL|line \d+: +\d+ Killed"),
    (FailureKind.DISK, r"No space left on device|Disk quota exceeded"),
    (
        FailureKind.TOO_FEW_GPUS,
        r"invalid device ordinal|But your machine only has|Duplicate GPU detected",
    ),
    (
        FailureKind.NO_GPU,
        r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|driver .* is too old",
    ),
    (FailureKind.NO_GPU, r"No supported gpu backend|torch\.cuda\.is_available\(\) is False"),
    (
        FailureKind.NO_LAUNCHER,
        r"^clustertool: (.*`launcher: torchrun`.*)",
    ),  # our own stop, with its fix
    (
        FailureKind.NO_LAUNCHER,
        r"(?:variable |KeyError: ')(?:LOCAL_RANK|RANK|WORLD_SIZE)(?:'| expected)",
    ),
    (FailureKind.MISSING_VARIABLE, r"\bos(?:\.py\"|>\"), line .*\n(?:.*\n)?KeyError: '(\w+)'"),
    (
        FailureKind.MISSING_VARIABLE,
        r"(\w+): unbound variable|Environment variable '(\w+)' not found",
    ),
    (
        FailureKind.NO_TERMINAL,
        r"Inappropriate ioctl|/dev/tty'?: No such dev|address: '/dev/tty|_curses\.",
    ),
    (FailureKind.ASKS, r"EOFError: EOF when reading a line|bdb\.BdbQuit"),
    (FailureKind.WEIGHTS_ONLY, r"Unsupported global: GLOBAL "),
    (FailureKind.WANDB_LOGIN, r"No API key configured|api_key not configured"),
    (
        FailureKind.NO_NETWORK,
        r"failure in name resolution|Name or service not known|Network is unreach",
    ),
    (FailureKind.NO_NETWORK, r"We couldn't connect to|Failed to resolve '"),
    (FailureKind.MISSING_PROGRAM, rf"(\S+): (?:command )?not found$|env: {_QUOTED}: {_ABSENT}"),
    (FailureKind.MISSING_PROGRAM, rf"raise child_exception_type.*\n.*{_ABSENT}: {_QUOTED}"),
    (
        FailureKind.NOT_EXECUTABLE,
        r"line \d+: (\S+): (?:Permission denied|cannot execute|.*bad interp)",
    ),
    (
        FailureKind.MISSING_FOLDER,
        r"Parent directory (.+) does not exist|non-existent directory: '(.+)'",
    ),
    (
        FailureKind.MISSING_FILE,
        rf"(?:{_ABSENT}|No such file|can't open file):? {_QUOTED}|{_QUOTED}: {_ABSENT}",
    ),
    (FailureKind.MISSING_FILE, rf"([^\s:]+): {_ABSENT}$|FileNotFoundError: (\S+) not found"),
    (FailureKind.MISSING_FILE, rf"FileNotFoundError(?::.*?{_QUOTED})?|Dataset not found"),
    # A script's own check, in its last words.
    (FailureKind.MISSING_FILE, rf"{_PATH}.* {_LACKING}.*\s*\Z|{_LACKING}.*?{_PATH}.*\s*\Z"),
)
_WRITES = re.compile(
    r"""save|to_csv|mkdir|FileHandler|_open\(\)|open\(.*[,=].*['"][wax]b?\+?['"]"""
)
_FRAME = re.compile(r'File "([^"<]+)", line (\d+)')
_DECORATION = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|(?m:^\[rank\d+\]: )|[─-╿]")
_TRACEBACK = "Traceback (most recent call last)"
_KILLED = 128 + 9


def cause_of(tail: str, status: int | None = 1) -> FailureCause:
    text = "\n".join(line.rstrip() for line in _DECORATION.sub("", tail).splitlines())
    if status == _KILLED:  # whatever it printed last, it did not end itself
        return FailureCause(FailureKind.MEMORY)
    # What it printed before its last traceback, it outlived.
    before, _, last = text.rpartition(_TRACEBACK)
    if re.search(r"stty: .*\s*\Z", before):  # but for this, whose output it then lacked
        return FailureCause(FailureKind.NO_TERMINAL)
    frames = _FRAME.findall(last)
    cause = _by_signs(last) or (_by_signs(before) if "direct cause" in before else None)
    if cause or not frames:
        return cause or FailureCause(FailureKind.UNKNOWN)
    own = [frame for frame in frames if not re.search(r"-packages/|/lib/python", frame[0])]
    return FailureCause(FailureKind.BUG, ":".join(own[-1]) if own else "")


def _by_signs(text: str) -> FailureCause | None:
    # Not a warning, nor the source that a traceback quotes, which may hold any words.
    said = re.sub(r"(?m)^.*(Warning|WARNING)\b.*$", "", text)
    said = re.sub(r'(?m)^(  File ".*)\n    (?!raise child_exception_type).*', r"\1", said)
    said = re.sub(r"(?m)^ *[~^]+\n", "", said)
    for kind, sign in _SIGNS:
        if match := re.search(sign, said, re.MULTILINE):
            subject = next(filter(None, match.groups()), "").strip()
            if kind is FailureKind.MISSING_FILE and subject and _is_written(text):
                return FailureCause(
                    FailureKind.MISSING_FOLDER, subject.rpartition("/")[0] or subject
                )
            return FailureCause(kind, subject)
    return None


def _is_written(text: str) -> bool:
    """By the last lines of source that the traceback quotes."""
    quoted = re.findall(r'(?m)^  File ".*\n    (.*)', text)[-2:]
    is_read = any(re.search(r"load|read", line) for line in quoted)
    return "cannot create" in text or (any(map(_WRITES.search, quoted)) and not is_read)
