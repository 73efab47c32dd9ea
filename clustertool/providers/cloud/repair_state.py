"""Set aside what is damaged in a cluster's folder here. The cloud has all of it again."""

from __future__ import annotations

import contextlib
import json
import re
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from clustertool.errors import ClusterToolError, DamagedStoreError
from clustertool.providers.cloud.account import cache_file, read_cache
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.fleet.instances import read_instances
from clustertool.providers.cloud.fleet.launcher import REQUEST_FILE
from clustertool.providers.cloud.keys import Keys
from clustertool.store.cluster_state import FORMAT, StateFolder
from clustertool.store.records import opened
from clustertool.store.schema import set_aside
from clustertool.util.files import damaged_copy_path, make_private_folder, write_atomically

ROOM_BYTES = 1 << 20


def repair_state(state: StateFolder, cloud_type: type[Cloud]) -> list[str]:
    """Returns the names of what was set aside. It raises if the folder cannot be written in."""
    make_private_folder(state.path)
    with tempfile.TemporaryFile(dir=state.path, buffering=0) as probe:
        probe.write(bytes(ROOM_BYTES))
        probe.write(b".")  # the write that fills a disk is only cut short
    folder = state.path / cloud_type.name
    files = [*state.path.glob("*.*"), *folder.glob("*.json"), *folder.glob("keys/*")]
    damaged = [path for path in files if _is_no_file(path) and ".damaged-" not in path.name]
    for path in damaged:  # first, since reading a pipe would never end
        path.rename(damaged_copy_path(path))
    order = folder / REQUEST_FILE
    readers: dict[Path, Callable[[], object]] = {
        state.path / "cluster.json": state.read,
        cache_file(state, cloud_type.name): lambda: read_cache(state, cloud_type.name),
        folder / "instances.json": lambda: read_instances(folder),
        order: lambda: json.loads(order.read_bytes())[cloud_type.token_key],
        folder / "keys/key": lambda: Keys(folder / "keys"),
    }
    for path, read in readers.items():
        if path.exists() and not _is_readable(path, read):
            path.rename(damaged_copy_path(path))
            damaged.append(path)
    if not is_sound(state.store):
        set_aside(state.store)
        damaged.append(state.store)
    if damaged:
        for known_hosts in folder.glob("keys/*"):  # they follow from the key
            if re.match(cloud_type.terms.instance_id, known_hosts.name):
                known_hosts.unlink()
        if cache := read_cache(state, cloud_type.name):
            behind = msgspec.structs.replace(cache, is_current=False)
            write_atomically(cache_file(state, cloud_type.name), msgspec.json.encode(behind))
    return [str(path.relative_to(state.path)) for path in dict.fromkeys(damaged)]


def is_sound(store: Path) -> bool:
    """It raises for one that is only busy, or on a full disk."""
    try:
        with opened(store) as opened_store:
            opened_store.verify()
            opened_store.scheduler_state(0)
    except (DamagedStoreError, UnicodeDecodeError):
        return False
    return True


def _is_no_file(path: Path) -> bool:
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:  # another command's draft
        return False


def _is_readable(path: Path, read: Callable[[], object]) -> bool:
    try:
        read()
    except (ClusterToolError, OSError, ValueError, LookupError, TypeError):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return bool(json.loads(path.read_bytes())["format"] > FORMAT)  # newer is not damaged
        return False
    return True
