"""Print for people, with the commands that a text names made fit to paste."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from clustertool.model.text import problem
from clustertool.report.hints import pasteable
from clustertool.tasks.terminal.ticker import aside

if TYPE_CHECKING:
    from clustertool.model.node_results import NodeResult
    from clustertool.results.ranking import Results


T = TypeVar("T")


def note(text: str) -> None:
    """For the user, and not part of the output."""
    with aside():
        print(pasteable(text), file=sys.stderr, flush=True)


def tell(text: str) -> None:
    """Output that is for people, and may name the next command."""
    print(pasteable(text), flush=True)


def print_ranking(found: Results, limit: int | None = None) -> None:
    from clustertool.report.ranking import ranking

    width = shutil.get_terminal_size((0, 0)).columns if sys.stdout.isatty() else 0
    tell(ranking(found, limit, width))


def print_results(results: list[NodeResult[T]], describe: Callable[[T], str]) -> bool:
    from clustertool.model.host_ranges import fold

    lines: dict[str, list[str]] = {}
    for result in results:
        if result.value is None:
            note(problem(result.node, str(result.error)))
        else:
            lines.setdefault(describe(result.value), []).append(result.node)
    for text, names in lines.items():
        print(problem(fold(names), text))
    return not any(result.error for result in results)
