"""Write the reference page from the tasks' help and the table of keys: reference.py FILE"""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from fabric import Task

from clustertool import tasks
from clustertool.config.file_keys import CLUSTER, SWEEP, WANDB, Key
from clustertool.config.providers import CLOUDS

PAGE = """\
# Reference

<!-- Written by `make docs`, from clustertool/tasks/ and clustertool/config/file_keys.py. -->

[Commands](#commands) · [Cluster file](#cluster-file) · [Sweep file](#sweep-file)

## Commands

Run `fab COMMAND` beside a fabfile, or `clustertool COMMAND` anywhere. Add `--help` for examples.
All take `--cluster` and `--verbose`. Fabric's `-H` means `--hosts`, and its `--dry` means
`--dry-run`; its `--config`, `-i`, `-S`, `-t`, `-T` and `-- CMD` are refused.
On a terminal, whatever destroys running work or data asks first.

{commands}

### Shared flags

{flags}

## Cluster file

In both files, a duration is `90` (seconds), `10m`, `1.5h`, `1h30m` or `1d`. One value can stand
for a list. A path is relative to the file, and may start with `~/`. YAML anchors and merges work.
Quote text that starts with `{{{{`, and ranges inside brackets: `["gpu[1-4]"]`.

{cluster}

## Sweep file

{sweep}

A [W&B file](write-a-sweep.md#run-a-weights--biases-sweep) may also have:

{wandb}
"""

Flag = tuple[str, str]  # its name and its help


def flags_of(task: Task) -> list[Flag]:
    return [(f"--{a.names[0].replace('_', '-')}", a.help) for a in task.get_arguments()]


def shared_flags(flags: Iterable[Flag]) -> list[Flag]:
    """Each flag's commonest help, if several commands have it."""
    shared: dict[str, str] = {}
    for (name, text), count in Counter(flags).most_common():
        if count > 1:
            shared.setdefault(name, text)
    return sorted(shared.items())


def bullets(flags: Iterable[Flag]) -> Iterator[str]:
    return (f"- `{name}`: {text}" for name, text in flags)


def command(name: str, task: Task, shared: list[Flag]) -> str:
    about = " ".join(task.__doc__.partition("For example:")[0].split())
    flags = flags_of(task)
    lines = list(bullets(flag for flag in flags if flag not in shared))
    everywhere = ("--cluster", "--verbose")
    if names := [f"`{n}`" for n, text in flags if (n, text) in shared and n not in everywhere]:
        lines.append(f"- Shared flags: {', '.join(names)}")
    return "\n".join([f"**`{name.replace('_', '-')}`**: {about}", *lines])


def table(listed: tuple[Key, ...]) -> str:
    """Neighbours that differ only in their name share a row."""
    lines = ["| Key | Type | Default | Means |", "| --- | --- | --- | --- |"]
    for _, group in itertools.groupby(listed, lambda key: key[1:]):
        key, *_ = alike = list(group)
        paths = ", ".join(f"`{one.path}`" for one in alike)
        only = f" ({', '.join(key.taken_by(CLOUDS))} only)" if key.providers else ""
        default = f"`{key.default}` " if key.default else ""
        lines.append(f"| {paths}{only} | {key.type} | {default}| {key.about} |")
    return "\n".join(lines)


def page() -> str:
    by_name = {name: getattr(tasks, name) for name in sorted(tasks.__all__)}
    shared = shared_flags(flag for task in by_name.values() for flag in flags_of(task))
    return PAGE.format(
        commands="\n\n".join(command(name, task, shared) for name, task in by_name.items()),
        flags="\n".join(bullets(shared)),
        cluster=table(CLUSTER),
        sweep=table(SWEEP),
        wandb=table(WANDB),
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
