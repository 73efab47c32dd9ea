"""Which paths a folder's .gitignore files, and those above it, ignore."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from clustertool.nodes.ship.git import top_of

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern


class _Rule(NamedTuple):
    """One ignore file."""

    base: str  # its folder, with the last slash
    spec: GitIgnoreSpec
    may_match: re.Pattern[str]  # all its patterns as one, which rules out most paths quickly


Rules = list[_Rule]


def is_ignored_in(root: Path, path: str) -> bool:
    """For a file that need not exist."""
    rules, place = rules_above(root), root
    for part in path.split("/"):
        rules = rules + rules_in(place, ".gitignore")
        place /= part
        if matches(str(place), place != root / path, rules):
            return True
    return False


def matches(path: str, is_folder: bool, rules: Rules) -> bool:
    for base, spec, may_match in reversed(rules):  # the nearest file decides
        name = path[len(base) :] + "/" * is_folder
        if may_match.search(name) and (is_ignored := spec.check_file(name).include) is not None:
            return is_ignored
    return False


def rules_in(folder: Path, name: str) -> Rules:
    if not (folder / name).is_file():
        return []
    from pathspec import GitIgnoreSpec  # slow to import, and most commands list no files

    patterns: list[GitIgnoreSpecPattern] = []
    for line in (folder / name).read_text("utf-8-sig", "surrogateescape").splitlines():
        try:
            patterns += GitIgnoreSpec.from_lines([line], backend="simple").patterns
        except ValueError:
            continue  # git, too, passes over a pattern that it cannot read
    texts = [pattern.regex.pattern for pattern in patterns if pattern.regex]
    either = "|".join(f"(?:{text})" for text in texts)
    may_match = re.compile(re.sub(r"\(\?P<\w+>", "(?:", either))  # a group's name may not repeat
    return [_Rule(os.path.join(folder, ""), GitIgnoreSpec(patterns, backend="simple"), may_match)]


def rules_above(root: Path) -> Rules:
    """Those of the repository that holds `root`, unless they ignore `root` itself."""
    top = top_of(root)
    if top is None:
        return []
    rules, folder = rules_in(top, ".git/info/exclude"), top
    for part in root.relative_to(top).parts:
        rules += rules_in(folder, ".gitignore")
        folder /= part
        if matches(str(folder), True, rules):
            return []
    return rules
