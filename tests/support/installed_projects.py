"""Projects that are installed on a node, by each build backend."""

import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

from agent.scope import Scope
from agent.workspace.imports import import_variables

UV = str(Path(sys.executable).with_name("uv"))
BACKENDS = {"setuptools": "setuptools.build_meta"}


def write_project(folder, version, backend="setuptools", source="src", init=True):
    package = folder / source / "shop"
    package.mkdir(parents=True, exist_ok=True)
    if init:
        (package / "__init__.py").write_text("")
    (package / "model.py").write_text(f"VERSION = {version}\n")
    text = f"""
        [project]
        name = "Shop"
        version = "1"
        [build-system]
        requires = ["{backend}"]
        build-backend = "{BACKENDS.get(backend, backend)}"
    """
    (folder / "pyproject.toml").write_text(textwrap.dedent(text))


def install_line(python, *flags):
    """Offline, with the build backends of the tests' own environment."""
    install = f"{UV} pip install -q --offline --no-cache --no-build-isolation --python '{python}'"
    return f"PYTHONPATH={sysconfig.get_path('purelib')} {install} {' '.join(flags)} ."


class Node:
    def __init__(self, folder):
        self.code, self.python = folder / "code", folder / "env/bin/python"
        self.template, self.trial = folder / "templates/t", folder / "sweeps/b/t1"
        self.work = self.trial / "work"
        venv.create(folder / "env", symlinks=True)

    def install(self, folder, *flags):
        subprocess.run(install_line(self.python, *flags), shell=True, cwd=folder, check=True)

    def run(self, code, **more):
        """From a folder below the workdir's, as `python scripts/train.py` would import."""
        env = import_variables(Scope("c", "n"), self.template, "work", self.trial, [str(self.code)])
        env |= {"PYTHONPATH": env["CLUSTERTOOL_STARTUP"], **more}
        (self.work / "scripts").mkdir(exist_ok=True)
        command = [self.python, "-B", "-c", code]
        done = subprocess.run(
            command, cwd=self.work / "scripts", env=env, capture_output=True, text=True
        )
        return (done.stdout + done.stderr).strip()
