"""The `.git` of a shipped folder, built from the controller's description. It needs no git here.

A description is one shipped file, `.git/clustertool.json`, which `fab` writes in
`clustertool/nodes/ship/repositories.py`.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from ..files import read_bytes, write_bytes

DESCRIPTION = ".git/clustertool.json"
BUILT = ".git/clustertool.built"


def top_of(path: str) -> str | None:
    """If it is a description: the folder of its repository, empty or with the last slash."""
    return path[: -len(DESCRIPTION)] if f"/{path}".endswith(f"/{DESCRIPTION}") else None


def build(top: str, version: str) -> None:
    """Unless that version is built already."""
    if read_bytes(f"{top}{BUILT}") == version.encode():
        return
    from .git_files import git_files  # with hashlib, which is slow to load

    git, files = f"{top}.git", git_files(top, read_bytes(f"{top}{DESCRIPTION}"))
    for name in set(os.listdir(git)) - {os.path.basename(DESCRIPTION)}:
        _remove(f"{git}/{name}")
    os.mkdir(f"{git}/refs")
    for name, content in files.items():
        os.makedirs(os.path.dirname(f"{git}/{name}"), exist_ok=True)
        write_bytes(f"{git}/{name}", content)
    write_bytes(f"{top}{BUILT}", version.encode())


def remove(top: str) -> None:
    shutil.rmtree(f"{top}.git", ignore_errors=True)


def exclude(top: Path, paths: list[str]) -> None:
    """Keep `git status` quiet about the links that we add."""
    if paths and (top / BUILT).exists():
        lines = "".join(f"\n/{path}" for path in paths if not path.startswith(".."))
        write_bytes(top / ".git/info/exclude", os.fsencode(lines), os.O_APPEND)


def lend_objects(template_top: str, top: str) -> None:
    """A trial reads the template's objects, and writes its own."""
    os.makedirs(f"{top}.git/objects/info")
    write_bytes(f"{top}.git/objects/info/alternates", os.fsencode(f"{template_top}.git/objects\n"))


def ceiling_for(folder: Path, cluster: str) -> dict[str, str]:
    """The variable with which git, run in `folder`, stops short of a home that is a repository."""
    above, found, _ = str(folder).partition(f"/{cluster}/")
    return {"GIT_CEILING_DIRECTORIES": f"{above}/{cluster}"} if found else {}


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        os.unlink(path)
