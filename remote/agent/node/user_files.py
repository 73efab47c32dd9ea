"""Find what the user has written on the node's own disks, by hand or through a trial."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from typing import TYPE_CHECKING, Callable, Iterator

from ..files import node_path, read_bytes
from ..scope import Scope
from ..transfer.receive import shipped_files
from ..workspace.set_up_times import periods
from .caches import Caches

if TYPE_CHECKING:
    from ..protocol import FindUse

# These are elsewhere, or hold no files. Nothing touches them, since a network mount can hang.
_NOT_A_DISK = re.compile(
    r"nfs.*|cifs|smb.*|lustre|ceph|9p|fuse(\..+)?|autofs|squashfs|proc|sysfs|dev.+|rpc_pipefs"
)
# The likeliest first. Of /usr, which is large, only one part is for users.
ROOTS = ("/tmp", "/dev/shm", "/usr/local", "/")
_SKIPPED = {"/usr", "/proc", "/sys", "/dev", "/run", "/snap", "/boot", "/var/lib/lxcfs"}
# The system writes here by itself, so only the login user's files count.
_SYSTEM = (
    "/var/",
    "/etc/",
    "/usr/local/sbin/clustertool-",
    "/dev/shm/",
    "/opt/aws/",
    "/opt/amazon/",
    "/swap",
)
_PACKAGES = re.compile(r"/((site|dist)-packages|[^/]+\.egg-info)/")
_PART_OF_PREFIX = re.compile(
    r"/(bin|lib|lib64|include|etc|pkgs|conda-meta|share/(man|doc|jupyter))(?=/)|/pyvenv\.cfg$"
)


def written_since_set_up(scope: Scope, request: FindUse) -> Iterator[str]:
    """By each file's time of change, which `cp -p` and `tar` cannot set back."""
    home, uid = os.path.realpath(os.path.expanduser("~")), os.getuid()
    ours = os.path.realpath(node_path("~/.clustertool"))
    env = {name: _expanded(value) for name, value in {**os.environ, **request["env"]}.items()}
    caches, since_ns, set_ups = Caches(home, env), _first_visit_ns(), periods(scope)
    code = os.path.realpath(node_path(request["code"]))
    skipped = {ours, *_SKIPPED, *_foreign_mounts(request["shared"])}
    shipped = {f"{code}/{path}": stamp for path, stamp in shipped_files(code).items()}

    def is_skipped(path: str) -> bool:
        is_our_repository = path.startswith(f"{code}/") and path.endswith("/.git")
        is_our_data = path.endswith(f"/{scope.cluster}/data-cache")  # on a scratch disk
        return path in skipped or is_our_repository or is_our_data

    def is_users(path: str, status: os.stat_result) -> bool:
        at_ns = status.st_ctime_ns
        if at_ns <= since_ns or (status.st_uid != uid and path.startswith(_SYSTEM)):
            return False
        if shipped.get(path) == [status.st_size, status.st_mtime_ns]:
            return False
        during = (one for one in set_ups if one.began_ns <= at_ns <= one.ended_ns)
        return not any(one.was_alone or _is_installed(path) for one in during)

    roots = [home, code, *ROOTS]
    skipped.update(roots)
    for root in dict.fromkeys(roots):
        folders = [root]
        while folders:
            for path, status in _entries(folders.pop(), is_skipped):
                if caches.has(path, status):
                    continue
                if stat.S_ISDIR(status.st_mode) and os.access(path, os.R_OK | os.X_OK):
                    folders.append(path)
                elif _holds_something(status) and is_users(path, status):
                    yield path


def _entries(
    folder: str, is_skipped: Callable[[str], bool]
) -> Iterator[tuple[str, os.stat_result]]:
    """Any other error is raised: what cannot be read is not known to be empty."""
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    for name in () if "CACHEDIR.TAG" in names and "pyvenv.cfg" not in names else names:
        path = os.path.join(folder, name)
        if not is_skipped(path):
            with contextlib.suppress(FileNotFoundError):
                yield path, os.lstat(path)


def _is_installed(path: str) -> bool:
    """It lies where installers write, and trials do not save."""
    if _PACKAGES.search(path):
        return True
    prefixes = (path[: found.start()] for found in _PART_OF_PREFIX.finditer(path))
    return any(
        prefix.endswith(("/.local", "/usr/local"))
        or any(os.path.exists(f"{prefix}/{sign}") for sign in ("pyvenv.cfg", "conda-meta"))
        for prefix in prefixes
    )


def _holds_something(status: os.stat_result) -> bool:
    """A folder that we may not read stands for what is in it."""
    return stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)


def _first_visit_ns() -> int:
    """When an agent of any release first came. What is older is the image's, or its boot's."""
    mains = node_path("~/.clustertool").glob("agent-*/__main__.py")
    return min((main.stat().st_mtime_ns for main in mains), default=0)


def _foreign_mounts(shared: str) -> set[str]:
    rows = [line.split() for line in os.fsdecode(read_bytes("/proc/mounts")).splitlines()]
    kinds = {re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), row[1]): row[2] for row in rows}
    path = node_path(shared)
    storage = os.path.join(os.path.realpath(path.parent), path.name) if shared else ""
    return {
        point for point, kind in kinds.items() if point == storage or _NOT_A_DISK.fullmatch(kind)
    }


def _expanded(path: str) -> str:
    return os.path.normpath(os.path.expanduser(os.path.expandvars(path)))
