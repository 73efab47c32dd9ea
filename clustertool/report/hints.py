"""Our messages name commands as `fab TASK`, also those from a supervisor or a node.

The command line words them so that they can be pasted: with the program that the user ran, and
their `--cluster`. Without that, `shutdown` would act on another cluster. Data is never reworded.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator

from clustertool.model.text import plain

_HINT = re.compile(r"(?<![^\s`])fab ([a-z][a-z-]*)")
_FOR_ANY_CLUSTER = ("list-clusters",)

_flags: dict[str, str] = {}  # by task


def program_name() -> str:
    return "clustertool" if os.path.basename(sys.argv[0]) == "clustertool" else "fab"


@contextlib.contextmanager
def hinting(tasks: Collection[str], cluster_file: str | None) -> Iterator[None]:
    flag = f" --cluster {plain(shlex.quote(cluster_file))}" if cluster_file else ""
    _flags.update({task: "" if task in _FOR_ANY_CLUSTER else flag for task in tasks})
    try:
        yield
    finally:
        _flags.clear()


def pasteable(text: str) -> str:
    def reworded(hint: re.Match[str]) -> str:
        if hint[1] not in _flags:
            return hint[0]
        names_another = text.startswith("attach --name", hint.start(1))
        return f"{program_name()} {hint[1]}{'' if names_another else _flags[hint[1]]}"

    return _HINT.sub(reworded, text)
