"""JSON on the agent's channel and in files, and locks between processes."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import select
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Union

from . import AgentError

if TYPE_CHECKING:
    from .protocol import Outgoing

TAIL_LINES = 20
TAIL_BYTES = 4000
# One that names a signal stays, since the script said nothing of that.
_LAUNCHERS_LINE = rb"closing signal SIG|failed \(exitcode: \d|^The above exception was|^\s*$"

AnyPath = Union[str, Path]


def send_message(message: Outgoing, data: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps(message).encode() + b"\n" + data)
    sys.stdout.buffer.flush()


def read_message() -> Any:
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line)


def node_path(text: str) -> Path:
    """A path as the controller writes it: absolute, or under the home folder."""
    return Path(os.path.join(os.path.expanduser("~"), os.path.expanduser(text)))


# On descriptors and plain text: with `open` and pathlib, a short trial costs twice as much.


def write_bytes(path: AnyPath, data: bytes, flags: int = os.O_TRUNC) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o666)
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    finally:
        os.close(descriptor)


def read_bytes(path: AnyPath, last: int = 0) -> bytes:
    """Empty if the file is missing. With `last`, only that much of its end."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return b""
    try:
        if last:
            return os.pread(descriptor, last, max(0, os.fstat(descriptor).st_size - last))
        return b"".join(iter(lambda: os.read(descriptor, 1 << 16), b""))
    finally:
        os.close(descriptor)


def write_json(path: AnyPath, value: Any) -> None:
    """Publish by rename, so that a reader sees the whole file or none of it."""
    folder, _, name = os.fspath(path).rpartition("/")
    draft = f"{folder}/.{name}.{os.urandom(4).hex()}"
    write_bytes(draft, json.dumps(value).encode() + b"\n")
    os.replace(draft, path)


def read_json(path: AnyPath) -> Any:
    """None if the file is missing, or was torn by a power cut."""
    try:
        return json.loads(data) if (data := read_bytes(path)) else None
    except ValueError:
        return None


def remove_flat_folder(folder: AnyPath) -> None:
    """One that holds only files. What cannot be removed stays."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            os.unlink(f"{folder}/{name}")
        os.rmdir(folder)


def try_link(source: AnyPath, target: AnyPath) -> bool:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no hard links, or allow few
        return False
    return True


def tail_of(path: AnyPath) -> str:
    data = re.sub(rb'\r\{"_from": "wandb[^\n]*\n', b"", read_bytes(path, last=16 * TAIL_BYTES))
    data = _before_the_launchers_report(data)[-TAIL_BYTES:]
    if len(data) == TAIL_BYTES:  # the cut may have left half of a secret, which nobody could hide
        cut = re.search(rb"[\r\n](?=\s*\S)", data) or re.search(rb"[^\w+/=.-](?=\s*\S)", data)
        data = data[cut.end() :] if cut else data
    text = data.decode(errors="replace")
    # A progress bar redraws its line with carriage returns; only the last drawing counts.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")]
    return "\n".join(lines[-TAIL_LINES:])


def _before_the_launchers_report(log: bytes) -> bytes:
    """torchrun and accelerate end with a long traceback of their own, which hides the script's."""
    before, _, last = log.rpartition(b"Traceback (most recent call last)")
    is_launchers = re.search(rb"ChildFailedError|/accelerate/.*\nsubprocess\.Called", last, re.S)
    if not is_launchers:
        return log
    lines = before.rstrip().split(b"\n")
    while lines and re.search(_LAUNCHERS_LINE, lines[-1]):
        lines.pop()
    return b"\n".join(lines) or log


def require_mount(path: str) -> None:
    """From the kernel's table: a look at the path itself would hang with its server."""
    if not path:
        return
    place = node_path(path)
    if not (_is_mount(place.parent.resolve() / place.name) or _is_mount(place.resolve())):
        raise AgentError(f"{path} is not mounted. Run: fab setup-nfs")


def _is_mount(path: Path) -> bool:
    wanted = os.fsencode(path)
    for character in b"\\ \t\n":
        wanted = wanted.replace(bytes([character]), b"\\%03o" % character)
    table = Path("/proc/self/mounts").read_bytes().splitlines()
    return wanted in (line.split(b" ")[1] for line in table)


def refresh(folder: Path) -> None:
    """Make NFS forget what it has cached of the folder, such as that a file was missing."""
    with contextlib.suppress(OSError):
        probe = folder / f".look-{os.urandom(4).hex()}"
        probe.mkdir()
        probe.rmdir()


def make_private(folder: AnyPath) -> None:
    """Create the folder; those that are missing on the way are owner-only too."""
    try:
        os.mkdir(folder, 0o700)
    except FileNotFoundError:
        make_private(os.path.dirname(folder))
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
    except OSError:
        if not os.path.isdir(folder):
            raise


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Keep other processes, and other nodes on the same storage, away from `path`."""
    make_private(path.parent)
    with path.with_name(path.name + ".lock").open("w") as lock:
        while not _try_lock(lock.fileno()):
            # Input now can only be its end. Waiting on would use up one of sshd's few sessions.
            if not wait or select.select([sys.stdin], [], [], 0.05)[0]:
                raise EOFError
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some cluster file systems have no locks; work may then be done twice
    return True
