# clustertool
"""Add and remove one cluster's lines in ~/.ssh/authorized_keys, and change no other byte.

Our lines go first, so the file's last line needs no newline. Each ends in a comment such as
`clustertool:LABEL file=ID made=folder`: the id tells which nodes share this file, and `made` what
to delete with the last line. Many nodes and clusters may edit one file at once.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import random
import re
import signal
import stat
import sys
import time
from typing import Any, Iterator, NamedTuple

LOCK_WAIT_S = 120
STALE_LOCK_S = 20
ABANDONED_PROBE_S = 3600
LATE_WRITE_S = 0.05
TRIES = 20
_ADVICE = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Make room in that home"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Make it writable for your user"),
}
_OURS = re.compile(
    rb" clustertool:(\S+) file=(\w+)(?: probe=(\d+_\w+))?(?: made=(file|folder))?[ \t\r]*\n?\Z"
)


class Line(NamedTuple):
    text: bytes
    label: str = ""  # empty in a line that is not ours
    file_id: str = ""
    probe: str = ""
    made: str = ""

    def is_abandoned(self, now: float) -> bool:
        return bool(self.probe) and now - int(self.probe.partition("_")[0]) > ABANDONED_PROBE_S


def parse(content: bytes) -> list[Line]:
    lines = []
    for text in re.findall(rb"[^\n]*\n|[^\n]+", content):
        match = _OURS.search(text)
        lines.append(Line(text, *map(os.fsdecode, match.groups(b"") if match else ())))
    return lines


def edited(lines: list[Line], request: dict[str, Any], made: str) -> tuple[bytes, str]:
    """The new content, and the file's id."""
    label, action, probe = request["label"], request["action"], request.get("probe", "")
    lines = [line for line in lines if not line.is_abandoned(request["now"])]
    own = [line for line in lines if line.label == label]
    file_id = own[0].file_id if own else request.get("new_id", "")
    if action == "replace":
        removed, new = own, request["lines"].get(file_id)
    elif action == "remove_probe":
        removed, new = [line for line in own if line.probe == probe], None
    else:
        removed, new = [], None if any(line.probe == probe for line in own) else request["line"]
    kept = [line.text for line in lines if line not in removed]
    if new:
        fields = {"file": file_id, "probe": probe, "made": made}
        comment = "".join(f" {name}={value}" for name, value in fields.items() if value)
        text = os.fsencode(f"{new} clustertool:{label}{comment}\n")
        if [line.text for line in removed] == [text]:
            return b"".join(line.text for line in lines), file_id
        kept.insert(0, text)
    return b"".join(kept), file_id


def apply(path: str, request: dict[str, Any]) -> str:
    """Returns the file's id. The user's editor takes no lock, so a change meanwhile starts over."""
    folder = os.path.dirname(path)
    made = "" if os.path.exists(folder) else "folder"
    for _ in range(TRIES):
        old = _read(path)
        lines = parse(old or b"")
        made = made or ("file" if old is None else max([line.made for line in lines] or [""]))
        new, file_id = edited(lines, request, made)
        if new == (old or b""):
            return file_id
        if not new and made:
            os.unlink(path)
        elif not _store(path, old, new, made):
            continue
        if made == "folder" and not new:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        return file_id
    raise OSError(errno.EBUSY, "another program keeps changing it")


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


def _store(path: str, old: bytes | None, new: bytes, made: str) -> bool:
    """False if the file is no longer as it was read."""
    if old is not None:
        if os.stat(path).st_nlink == 1:
            with contextlib.suppress(OSError):  # no room, another's file, or a mounted one
                return _replace(path, old, new)
        return _overwrite(path, old, new)
    folder = os.path.dirname(path)
    os.makedirs(folder, 0o700, exist_ok=True)
    try:
        return _replace(path, None, new)
    except OSError:
        if made == "folder":
            os.rmdir(folder)
        raise


def _replace(path: str, old: bytes | None, new: bytes) -> bool:
    """In one step, so that sshd never reads half of it."""
    draft = f"{path}.clustertool-{os.urandom(4).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(new)
            file.flush()
            os.fsync(file.fileno())
        if old is not None:
            _copy_attributes(path, draft)
            return _swap(path, draft, old)
        if os.path.exists(path):
            return False
        os.rename(draft, path)
        return True
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _swap(path: str, draft: str, old: bytes) -> bool:
    """Whoever has just opened the file, as `>>` does, still writes to the one that is replaced."""
    with open(path, "rb", buffering=0) as replaced:
        if replaced.readall() != old:
            return False
        os.rename(draft, path)
        time.sleep(LATE_WRITE_S)
        replaced.seek(0)
        late = replaced.readall()
    if late == old:
        return True
    is_appended = late.startswith(old)
    with open(path, "ab" if is_appended else "wb") as file:
        file.write(late[len(old) :] if is_appended else late)
    return is_appended


def _copy_attributes(path: str, draft: str) -> None:
    status, own = os.stat(path), os.stat(draft)
    if (status.st_uid, status.st_gid) != (own.st_uid, own.st_gid):
        os.chown(draft, status.st_uid, status.st_gid)
    names: list[str] = []
    with contextlib.suppress(AttributeError, OSError):  # a system or a disk that has none
        names = os.listxattr(path)
    for name in names:  # access lists, and SELinux's label
        os.setxattr(draft, name, os.getxattr(path, name))
    os.chmod(draft, stat.S_IMODE(status.st_mode))


def _overwrite(path: str, old: bytes, new: bytes) -> bool:
    """The room is taken first, so that a full disk fails before any of the user's bytes moves."""
    with open(path, "r+b", buffering=0) as file:
        if file.readall() != old:
            return False
        try:
            _write_at(file.fileno(), b"\n" * (len(new) - len(old)), len(old))
        except OSError:
            file.truncate(len(old))
            raise
        # A crash before the cut then leaves blank lines, and no piece of a key.
        _write_at(file.fileno(), new.ljust(len(old), b"\n"), 0)
        file.truncate(len(new))
    return True


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
    os.fsync(descriptor)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """By a symbolic link, made in one step on any network disk. flock may not span hosts."""
    folder = os.path.dirname(path)
    if os.path.basename(folder) == ".ssh":  # which may not exist yet
        folder = os.path.dirname(folder)
    lock, token = os.path.join(folder, ".clustertool-keys.lock"), os.urandom(8).hex()
    _take(lock, token)
    try:
        yield
    finally:
        _release(lock, token)


def _take(lock: str, token: str) -> None:
    """Staleness goes by our own clock, since the hosts' clocks may differ."""
    holder, since = "", time.monotonic()
    give_up = since + LOCK_WAIT_S
    while time.monotonic() < give_up:
        try:
            return os.symlink(token, lock)
        except FileExistsError:
            now_held_by = _holder(lock)
        except OSError:  # on a full disk, our line must still come out
            return None
        if now_held_by != holder:
            holder, since = now_held_by, time.monotonic()
        elif time.monotonic() - since > STALE_LOCK_S:
            _release(lock, holder)
        time.sleep(random.uniform(0.005, 0.05))
    raise OSError(errno.EBUSY, f"{lock} stays taken")


def _holder(lock: str) -> str:
    try:
        return os.readlink(lock)
    except OSError:
        return ""


def _release(lock: str, token: str) -> None:
    if _holder(lock) == token:
        with contextlib.suppress(OSError):
            os.unlink(lock)


def open_to_others(*paths: str) -> list[str]:
    return [path for path in paths if os.path.exists(path) and os.stat(path).st_mode & 0o022]


def main(request: dict[str, Any]) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    home = os.path.expanduser("~")
    path = os.path.realpath(os.path.join(home, ".ssh", "authorized_keys"))
    try:
        with locked(path):
            file_id = apply(path, request)
    except OSError as error:
        sys.exit(f"{error.strerror}. {_ADVICE.get(error.errno or 0, '')}".strip(". "))
    opened = open_to_others(home, os.path.dirname(path), path)
    print(json.dumps({"id": file_id, "open_to_others": opened}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
