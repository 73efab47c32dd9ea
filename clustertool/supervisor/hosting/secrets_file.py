"""The cluster's secrets on a master that is one of the user's hosts, kept to outlast a reboot."""

from __future__ import annotations

import contextlib
import os
import shlex
import stat
from collections.abc import Mapping
from pathlib import Path

import msgspec

from clustertool.errors import ClusterToolError
from clustertool.util.files import make_private_folder, write_atomically

_IN_THE_HOME = ".clustertool/secrets"
_OUTSIDE_THE_HOME = "/var/tmp/clustertool-"  # and the uid. Unlike /tmp, a reboot leaves it alone.


class SecretsFile:
    """In the home, unless that place lies in `shared.path`, which people browse and copy."""

    def __init__(self, label: str) -> None:
        folders = (Path.home() / _IN_THE_HOME, Path(f"{_OUTSIDE_THE_HOME}{os.getuid()}"))
        self._places = [folder / f"{label}.json" for folder in folders]

    def read(self) -> dict[str, str]:
        """Empty if it is lost. No node is then set up, and `status` says what to do."""
        for path in self._places:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                if _is_ours(path.parent):
                    return msgspec.json.decode(path.read_bytes(), type=dict[str, str])
        return {}

    def write(self, secrets: Mapping[str, str], shared: str | None) -> str:
        """Returns its path. With no secrets there is no file."""
        chosen = self._place_outside(shared) if secrets else None
        if chosen:
            make_private_folder(chosen.parent)
            if not _is_ours(chosen.parent):
                raise ClusterToolError(
                    f"{chosen.parent} is not a folder of yours, so the secrets are not kept "
                    "there. Have it removed, or name a `shared.path` that is not your home."
                )
            chosen.parent.chmod(0o700)
            write_atomically(chosen, msgspec.json.encode(secrets), mode=0o600)
        for path in self._places:
            if path != chosen and _is_ours(path.parent):
                path.unlink(missing_ok=True)
        return str(chosen or "")

    def delete(self) -> None:
        self.write({}, None)

    def _place_outside(self, shared: str | None) -> Path:
        for path in self._places:
            if not (shared and _lies_in(path, os.path.expanduser(shared))):
                return path
        raise ClusterToolError(
            f"There is no place for the secrets outside `shared.path`, {shared}. "
            "Name a folder within it instead."
        )


def deletion_script(label: str, keep_in_home: bool = False) -> str:
    """For when no supervisor runs that could delete it. Other machines may share the home."""
    name = shlex.quote(f"{label}.json")
    in_home = "" if keep_in_home else f'"$HOME"/{_IN_THE_HOME}'
    return (
        f'for folder in {in_home} {_OUTSIDE_THE_HOME}"$UID"; do\n'
        f'  [ ! -O "$folder" ] || rm -f "$folder"/{name} "$folder"/.{name}.* || exit\n'
        "done\n"
    )


def _is_ours(folder: Path) -> bool:
    """Anyone can make a name in /var/tmp, also a link to a folder of ours."""
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()


def _lies_in(path: Path, folder: str) -> bool:
    """By identity, since a link or a second mount may give the folder another name."""
    for parent in path.resolve().parents:
        with contextlib.suppress(OSError):
            if parent.samefile(folder):
                return True
    return False
