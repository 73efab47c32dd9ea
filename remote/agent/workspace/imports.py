"""What makes a trial import its own snapshot of the project. Its Pythons do that in startup/."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import stat
from pathlib import Path

from ..files import node_path
from ..scope import Scope
from .copy_files import copy_file

_STARTUP = Path(__file__).parents[2] / "startup"
# First, or another sitecustomize would hide it. It runs that one too.
WITH_STARTUP = f'export PYTHONPATH={shlex.quote(str(_STARTUP))}"${{PYTHONPATH:+:$PYTHONPATH}}"; '

_HOOK = "_clustertool_environment"
_PACKAGING_FILES = ("pyproject.toml", "setup.py")
_SITES = "import sys; [print(path) for path in sys.path if path.endswith('-packages')]"
LIST_SITES = f'python -c "{_SITES}"; python3 -c "{_SITES}"'


def import_variables(
    scope: Scope, template: Path, work: str, folder: Path, copies: list[str], script: str = ""
) -> dict[str, str]:
    """For a script that runs in `folder/work`. `copies` may hold other versions of that."""
    project = _uv_project(scope, template, work, folder / work, script)
    folders = [folder / work, template.parent.parent, *map(node_path, copies)]
    return {
        "CLUSTERTOOL_COPIES": "\n".join(map(str, filter(None, [*folders, project]))),
        "CLUSTERTOOL_STARTUP": str(_STARTUP),
        **({"UV_PROJECT": str(project)} if project and "UV_PROJECT" not in os.environ else {}),
    }


def is_installable(folder: Path) -> bool:
    places = (f"{depth}{name}" for depth in ("", "*/", "*/*/") for name in _PACKAGING_FILES)
    return any(any(folder.glob(place)) for place in places)


def mark_environments(folder: Path, sites: list[str]) -> None:
    """Have startup/ run in each environment in which something was installed from `folder`."""
    for site in {*map(Path, sites), *folder.glob("*/lib/python*/site-packages")}:
        with contextlib.suppress(OSError):
            urls = [path.read_text() for path in site.glob("*.dist-info/direct_url.json")]
            if any(folder.resolve().as_uri() in url for url in urls):
                shutil.copyfile(_STARTUP / f"{_HOOK}.py", site / f"{_HOOK}.py")
                call = f"import {_HOOK}; {_HOOK}.start({str(_STARTUP)!a}, {str(folder)!a})\n"
                (site / f"{_HOOK}.pth").write_text(call)


def _uv_project(scope: Scope, template: Path, work: str, own: Path, script: str) -> Path | None:
    """The folder that uv should take for the project, if not the trial's.

    `uv run` installs the project from where it finds it. From each trial's folder, that would
    change a shared environment under the other trials, or make a new one every time.
    """
    if not (own / "pyproject.toml").exists():
        return None
    named = (own / word for word in re.findall(r"(?:cd|--directory)[ =]+([\w./-]+)", script))
    if any(path != own and os.path.exists(path / "pyproject.toml") for path in named):
        return None
    if (own / ".venv").is_symlink():
        home = (own / ".venv").resolve().parent
        return home if (home / "pyproject.toml").exists() else None
    if (own / ".venv").exists() or "venv" in script or not re.search(r"\buv run\b", script):
        return None
    project = scope.folder / "uv" / template.name
    if not project.exists():
        draft = project.with_name(f"{project.name}.{os.getpid()}")
        shutil.copytree(template / work, draft, symlinks=True, copy_function=_copy_writable)
        try:
            draft.rename(project)
        except OSError:  # another trial was first
            shutil.rmtree(draft)
    return project


def _copy_writable(source: str, target: str) -> None:
    copy_file(source, target, os.stat(source), stat.S_IWUSR)
