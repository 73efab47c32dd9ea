"""The sweep file's keys for resuming, for time limits and for the end."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from clustertool.config.command import read_command
from clustertool.config.item import Item
from clustertool.errors import suggest
from clustertool.model.command.bash_syntax import PLACEHOLDER
from clustertool.model.command.template import NODE_BUILT_INS, Command
from clustertool.model.plan import OnFinish, ResumeRules, TimeLimits

_HOOK_BUILT_INS = ("sweep", "sweep_dir", "best_dir", *NODE_BUILT_INS)
_PLACE = "{{resume_args}}"
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\([^()]*\)""", re.DOTALL)
# After any of these, more words would not reach the program.
_CLOSED_END = re.compile(
    r"((?<!\|)\|(?!\|).*|(^|\s)#.*|[;&)]|(^|[;\s])(done|fi|esac|\})|<<[\s\S]*)$"
)
_LAUNCHER = re.compile(r"(^|[\s/])(python[\d.]*|torchrun|accelerate|deepspeed)\s")
_BETWEEN_COMMANDS = re.compile(r"&&|\|+|;|\n")


def read_commands(
    root: Item, parameters: Collection[str], built_ins: Collection[str]
) -> tuple[Command, ResumeRules]:
    """The command of a fresh start, and how to resume."""
    item, extra = root.require("command", "python train.py --lr {{lr}}"), root.get("resume_args")
    text = item.text()
    has_place = _PLACE in text and "resume_args" not in parameters
    if has_place and not extra:
        raise item.error(f"the command has {_PLACE}, but there is no `resume_args`. Add it.")
    fresh = replace(item, value=text.replace(_PLACE, "")) if has_place else item
    command, resumed = read_command(fresh, parameters, built_ins), None
    if extra:
        built_ins = (*built_ins, "checkpoint")
        if "checkpoint" in read_command(extra, parameters, built_ins).names & set(parameters):
            raise extra.error(
                '{{checkpoint}} is a parameter here. Write "$CLUSTERTOOL_CHECKPOINT" instead.'
            )
        words = extra.text().strip()
        if not has_place and not _ends_with_its_program(text):
            raise item.error(
                "`resume_args` might not reach the training program at the end of this command. "
                f"Write {_PLACE} where they belong."
            )
        whole = text.replace(_PLACE, words) if has_place else f"{text.rstrip()} {words}"
        resumed = read_command(replace(item, value=whole), parameters, built_ins)
    start, keep = _start(root.get("resume_from"), parameters), root.get("keep_checkpoints")
    return command, ResumeRules(
        resumed, start, _pattern(root.get("checkpoints")), keep.integer(0, 1)
    )


def read_clocks(root: Item) -> TimeLimits:
    needs = {"stall_startup": "stall_after", "on_stall": "stall_after"}
    for key, needed in needs.items():
        if root.get(key) and not root.get(needed):
            raise root.get(key).error(f"`{key}` does nothing without `{needed}`. Add that.")
    return TimeLimits(
        stall_after_s=root.get("stall_after").duration_s(0),
        startup_s=root.get("stall_startup").duration_s(0),
        on_stall=root.get("on_stall").choice(("stop", "retry"), "stop"),
        progress=root.get("progress").texts(),
        slice_s=root.get("time_slice").duration_s(0),
        max_slices=root.get("max_slices").integer(0, least=1),
        timeout_s=root.get("timeout").duration_s(0),
    )


def read_finish(root: Item) -> OnFinish:
    for item in root.get("on_finish").members():
        if "{{best_dir}}" in item.text() and not root.get("metric"):
            raise item.error("{{best_dir}} needs a `metric`, to tell which trial is best. Add one.")
    return OnFinish(
        tuple(read_command(item, (), _HOOK_BUILT_INS) for item in root.get("on_finish").members()),
        root.get("on_finish_timeout").duration_s(OnFinish().timeout_s),
        root.get("shutdown_when_done").boolean(),
    )


def _ends_with_its_program(command: str) -> bool:
    bare = _QUOTED.sub("x", command.replace("\\\n", " ")).strip()
    *earlier, last = _BETWEEN_COMMANDS.split(bare)
    is_closed = _CLOSED_END.search(last if _LAUNCHER.search(last) else bare)
    return not is_closed and not any(map(_LAUNCHER.search, earlier))


def _start(item: Item, parameters: Collection[str]) -> str:
    if re.match(r"\w+://", item.text()):
        raise item.error("`resume_from` is a path on the nodes. Bring it there with `data`.")
    for name in set(PLACEHOLDER.findall(item.text())) - set(parameters):
        raise item.error(f"{{{{{name}}}}} is not a parameter. {suggest(name, parameters)}")
    return item.text()


def _pattern(item: Item) -> str:
    parts = [part for part in item.text().split("/") if part not in ("", ".")]
    parts[:1] = [part.replace("{{checkpoint_dir}}", "checkpoints") for part in parts[:1]]
    parts = parts[1:] if parts[:1] == ["**"] else parts
    is_outside = item.text().startswith(("/", "~")) or ".." in parts
    if item and (is_outside or not parts or any("**" in p or "{{" in p for p in parts)):
        raise item.wrong("a pattern for names in the trial's folder, such as out/state_*.bin")
    return "/".join(parts)
