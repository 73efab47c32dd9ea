"""Get on this machine the wheels for a master that has no package index."""

from __future__ import annotations

import email
import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from msgspec import Struct
from packaging.requirements import Requirement

from clustertool.errors import ClusterToolError

_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


class Platform(Struct, frozen=True):
    """The master's, as remote/shell/supervisor_packages.sh reports it."""

    python: str
    machine: str
    glibc: str  # empty under musl
    abi_flags: str = ""

    @property
    def short_python(self) -> str:
        return ".".join(self.python.split(".")[:2])

    def tags(self) -> list[str]:
        if not self.glibc:
            return [f"musllinux_1_{minor}_{self.machine}" for minor in (2, 1)]
        minors = range(int(self.glibc.split(".")[1]), 4, -1)
        names = [name for n in minors for name in (f"manylinux_2_{n}", _OLD_NAMES.get(n)) if name]
        return [f"{name}_{self.machine}" for name in names]

    def needs(self, requirement: Requirement) -> bool:
        markers = {
            "extra": "",
            "implementation_name": "cpython",
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_system": "Linux",
            "python_full_version": self.python.rstrip("+"),
            "python_version": self.short_python,
            "sys_platform": "linux",
        }
        return not requirement.marker or requirement.marker.evaluate(markers)


def download_wheels(
    requirements: list[str], platform: Platform, folder: Path, patience_s: float
) -> None:
    """pip reads markers for the machine that it runs on, so the master's own needs are added."""
    wanted = set(requirements)
    while True:
        _download(sorted(wanted), platform, folder, patience_s)
        more = {line for wheel in folder.glob("*.whl") for line in _conditional(wheel, platform)}
        if more <= wanted:
            return
        wanted |= more


def pack_pip(target: Path) -> None:
    """This machine's, as a zip that Python can run."""
    source = _own_pip()
    if source.is_file():
        target.write_bytes(source.read_bytes())
        return
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in source.rglob("*"):
            if path.is_file() and path.suffix not in (".pyc", ".exe"):
                archive.write(path, path.relative_to(source.parent))


def _own_pip() -> Path:
    """Its package, or its wheel: environments that uv or pipx made have no pip."""
    if (spec := importlib.util.find_spec("pip")) and spec.origin:
        return Path(spec.origin).parent
    for folder in (Path(os.__file__).parent / "ensurepip/_bundled", "/usr/share/python-wheels"):
        for wheel in Path(folder).glob("pip-*.whl"):
            return wheel
    raise ClusterToolError("this machine has no pip. Install it beside clustertool")


def _download(requirements: list[str], platform: Platform, folder: Path, patience_s: float) -> None:
    own = _own_pip()
    pip = [str(own / "pip")] if own.is_file() else ["-m", "pip"]
    abi = f"cp{platform.short_python.replace('.', '')}{platform.abi_flags}"
    options = [
        *("--quiet", "--no-input", "--disable-pip-version-check", "--only-binary=:all:"),
        *(f"--dest={folder}", "--implementation=cp", f"--abi={abi}"),
        f"--python-version={platform.short_python}",
        *(f"--platform={tag}" for tag in platform.tags()),
    ]
    try:
        done = subprocess.run(
            [sys.executable, *pip, "download", *options, *requirements],
            env={"PIP_RETRIES": "1", **os.environ},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=patience_s,
        )
    except subprocess.TimeoutExpired:
        raise ClusterToolError(f"pip did not end in {patience_s:g}s") from None
    if done.returncode:
        raise ClusterToolError(done.stderr.strip().rpartition("\n")[2])


def _conditional(wheel: Path, platform: Platform) -> list[str]:
    """What it needs on the master and not here, without the markers."""
    with zipfile.ZipFile(wheel) as archive:
        names = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        metadata = email.message_from_bytes(archive.read(min(names, key=len)))
    return [
        f"{one.name}{one.specifier}"
        for one in map(Requirement, metadata.get_all("Requires-Dist", []))
        if one.marker and platform.needs(one) and not one.marker.evaluate({"extra": ""})
    ]
