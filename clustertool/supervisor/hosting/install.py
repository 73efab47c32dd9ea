"""Put this very copy of clustertool on a master. Only its dependencies come from an index.

It travels as a kit: one archive with the package and the script that installs it. `launch`
uploads the kit, the master leaves a copy on the shared storage, and a successor takes that.
"""

from __future__ import annotations

import gzip
import hashlib
import io
import re
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

import msgspec

from clustertool.bundled import bundled, code_files
from clustertool.errors import ClusterToolError
from clustertool.nodes import nfs
from clustertool.nodes.scripts import run_script, script
from clustertool.providers.cloud.master.settings import SUMMONS, Summons
from clustertool.ssh import transfer
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment

STATE = "~/.clustertool/supervisor"
KIT = "kit.tar.gz"
_CODE = "~/.clustertool/supervisor-code"
_VENV = "~/.clustertool/supervisor-venv"
_BOOTSTRAP = "/var/lib/clustertool/bootstrap"  # as in successor.sh
_ONLY_FOR_THE_USER = ("asyncssh", "botocore[crt]", "matplotlib", "plotly", "rich", "tabulate")
_KIT_PATH = f"kit={remote_path(f'{STATE}/{KIT}')}\n"
_MAKE_STATE = f"(umask 077; mkdir -p {remote_path(STATE)})"
_REFUSE_KIT = (
    f'rm "$kit"; echo "{KIT} on the shared storage is not the one that the last master ran, '
    'so it is not installed. Run: fab launch"; exit 1'
)
_INSTALL = 'installer=$(tar -xzOf "$kit" install.sh) && eval "$installer"\n'


def install_supervisor(link: Link, patience_s: float) -> None:
    """And start it. One that runs this version already is left alone."""
    run_script(link, _MAKE_STATE, "install the supervisor")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, KIT).write_bytes(_kit())
        transfer.put(link, Path(folder, KIT), f"{STATE}/{KIT}")
    run_script(link, _KIT_PATH + _INSTALL, "install the supervisor", patience_s)


def bootstrap(deployment: Deployment, export: str, summons: Summons, kit_sha256: str) -> str:
    """What a successor runs, as the login user, to do for itself what `launch` would do.

    Trials can write where the kit lies, so only one with that digest is installed.
    """
    mount = nfs.mount_script(deployment, export, may_cover=True, is_new=True)
    text = (
        f"(\n{mount}) || exit\n{_KIT_PATH}{_MAKE_STATE} || exit\n"
        + script(summons=msgspec.json.encode(summons).decode())
        + f'printf %s "$summons" >{remote_path(f"{STATE}/{SUMMONS}")} || exit\n'
        + f'cp {remote_path(f"{summons.folder}/{KIT}")} "$kit" || exit\n'
        + f'[ "$(sha256sum <"$kit")" = "{kit_sha256}  -" ] || {{ {_REFUSE_KIT}; }}\n{_INSTALL}'
    )
    return re.sub(r"(?m)^ *# .*\n", "", text)  # user data holds 16 KB


def kit_digest(state: Path) -> str:
    """On a master: of the kit on its own disk."""
    return hashlib.sha256((state / KIT).read_bytes()).hexdigest()


def call_off_bootstrap(link: Link, patience_s: float) -> None:
    """A try that is under way may end first: two installations at once would spoil each other."""
    text = f"[ ! -d {_BOOTSTRAP} ] || flock {_BOOTSTRAP} rm -f {_BOOTSTRAP}/script"
    run_script(link, text, "wait for its own installation", patience_s)


def requirements() -> list[str]:
    needed = [line for line in _listed() if not re.search(r";.*\bextra\b", line)]
    return [line for line in needed if not line.startswith(_ONLY_FOR_THE_USER)]


def _extras() -> list[str]:
    found = (re.fullmatch(r"(.*?) *; *extra == .search.", line) for line in _listed())
    return [match[1] for match in found if match]


def _listed() -> list[str]:
    try:
        return metadata.requires("clustertool") or []
    except metadata.PackageNotFoundError:
        raise ClusterToolError("clustertool is not installed here. Run: pip install .") from None


def _kit() -> bytes:
    """The same bytes for the same code, since their hash is the supervisor's version."""
    files = {name: path.read_bytes() for name, path in _package_files().items()}
    files["install.sh"] = _installer().encode()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(content), 10**9
            archive.addfile(entry, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), 6, mtime=0)


def _installer() -> str:
    paths = {"venv": _VENV, "code": _CODE, "state": STATE}
    python = script(
        "supervisor_python.sh", requirements="\n".join(requirements()), extras="\n".join(_extras())
    )
    return (
        "".join(f"{name}={remote_path(path)}\n" for name, path in paths.items())
        + script("system.sh")
        + f"(\n{python}) || exit\n"
        + script(
            "supervisor_code.sh",
            "supervisor_service.sh",
            module="clustertool.providers.cloud.master.service",
        )
    )


def _package_files() -> dict[str, Path]:
    package, remote = Path(__file__).resolve().parents[2], bundled("remote")
    files = {f"clustertool/{path.relative_to(package)}": path for path in package.rglob("*.py")}
    for path in code_files(remote):
        files[f"clustertool/_bundled/remote/{path.relative_to(remote)}"] = path
    return dict(sorted(files.items()))
