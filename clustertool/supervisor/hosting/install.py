"""Put this very copy of clustertool on a master. Only its dependencies come from an index.

It travels as a kit: one archive with the package and the script that installs it. `launch`
uploads the kit, the master leaves a copy on the shared storage, and a successor takes that.
"""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import io
import re
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

from clustertool.bundled import bundled, code_files
from clustertool.errors import ClusterToolError
from clustertool.nodes.scripts import run_script, script
from clustertool.ssh import transfer
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment, StateFolder

STATE = "~/.clustertool/supervisor"
KIT = "kit.tar.gz"
SNAPSHOTS = "snapshots"
_CODE = "~/.clustertool/supervisor-code"
_VENV = "~/.clustertool/supervisor-venv"
_ONLY_FOR_THE_USER = (
    "asyncssh",
    "botocore[crt]",
    "matplotlib",
    "packaging",
    "plotly",
    "rich",
    "tabulate",
)
_KIT_PATH = f"kit={remote_path(f'{STATE}/{KIT}')}\n"
MAKE_STATE = f"(umask 077; mkdir -p {remote_path(STATE)})"
_REFUSE_KIT = (
    f'rm "$kit"; echo "{KIT} on the shared storage is not the one that the last master ran, '
    'so it is not installed. Run: fab launch"; exit 1'
)
_INSTALL = 'installer=$(tar -xzOf "$kit" install.sh) && eval "$installer"\n'


def supervisor_folder(deployment: Deployment) -> str:
    """On the cluster's storage, for what is to outlast a master."""
    return f"{deployment.storage}/supervisor"


def snapshots_folder(deployment: Deployment) -> str:
    return f"{supervisor_folder(deployment)}/{SNAPSHOTS}"


def link_snapshots(state: StateFolder, folder: Path) -> None:
    """On a master. `fab` leaves them where the nodes, and a later master, can read them too."""
    with contextlib.suppress(OSError):
        if state.snapshots.readlink() == folder:
            return
    state.snapshots.unlink(missing_ok=True)
    state.snapshots.symlink_to(folder)


def install_supervisor(link: Link, module: str, patience_s: float) -> None:
    """And start `module` as a service. One that runs this version already is left alone."""
    run_script(link, MAKE_STATE, "install the supervisor")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, KIT).write_bytes(_kit(module))
        transfer.put(link, Path(folder, KIT), f"{STATE}/{KIT}")
    run_script(link, _KIT_PATH + _INSTALL, "install the supervisor", patience_s)


def install_from(folder: str, kit_sha256: str) -> str:
    """A script that installs the kit in `folder`. Trials can write there, hence the digest."""
    return (
        f'{_KIT_PATH}cp {remote_path(f"{folder}/{KIT}")} "$kit" || exit\n'
        f'[ "$(sha256sum <"$kit")" = "{kit_sha256}  -" ] || {{ {_REFUSE_KIT}; }}\n{_INSTALL}'
    )


def kit_digest(state: Path) -> str:
    """On a master: of the kit on its own disk."""
    return hashlib.sha256((state / KIT).read_bytes()).hexdigest()


def requirements() -> list[str]:
    needed = [line for line in _listed() if not re.search(r";.*\bextra\b", line)]
    return [line for line in needed if not line.startswith(_ONLY_FOR_THE_USER)]


def extras() -> list[str]:
    found = (re.fullmatch(r"(.*?) *; *extra == .search.", line) for line in _listed())
    return [match[1] for match in found if match]


def _listed() -> list[str]:
    try:
        return metadata.requires("clustertool") or []
    except metadata.PackageNotFoundError:
        raise ClusterToolError("clustertool is not installed here. Run: pip install .") from None


def _kit(module: str) -> bytes:
    return pack(package_contents() | {"install.sh": _installer(module).encode()})


def pack(files: dict[str, bytes]) -> bytes:
    """The same bytes for the same code, since their hash is the supervisor's version."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(content), 10**9
            archive.addfile(entry, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), 6, mtime=0)


def _installer(module: str) -> str:
    paths = {"venv": _VENV, "code": _CODE, "state": STATE}
    python = script(
        "supervisor_python.sh", requirements="\n".join(requirements()), extras="\n".join(extras())
    )
    return (
        "".join(f"{name}={remote_path(path)}\n" for name, path in paths.items())
        + script("system.sh")
        + f"(\n{python}) || exit\n"
        + script("supervisor_code.sh", "supervisor_service.sh", module=module)
    )


def package_contents() -> dict[str, bytes]:
    package, remote = Path(__file__).resolve().parents[2], bundled("remote")
    files = {f"clustertool/{path.relative_to(package)}": path for path in package.rglob("*.py")}
    for path in code_files(remote):
        files[f"clustertool/_bundled/remote/{path.relative_to(remote)}"] = path
    return {name: path.read_bytes() for name, path in sorted(files.items())}
