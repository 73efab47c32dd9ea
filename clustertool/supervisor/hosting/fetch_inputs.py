"""Bring here the code and data that another of the user's machines gave to a master.

Whichever supervisor comes next gets them from here. Each file is checked against its name.
"""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path

import msgspec

from clustertool.errors import NodeError
from clustertool.model.sweeps import DataEntry
from clustertool.nodes.scripts import run_script
from clustertool.nodes.ship.checked_snapshots import CheckedSnapshots
from clustertool.nodes.ship.data_versions import DataVersions
from clustertool.nodes.ship.snapshots import Snapshots, digest
from clustertool.nodes.ship.workdir import Entry
from clustertool.ssh import transfer
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.records import data_in_use, opened


def fetch_inputs(link: Link, deployment: Deployment, state: StateFolder) -> None:
    """What the master lacks too, or holds damaged, is passed over. A broken connection raises."""
    _fetch_code(link, deployment, state)
    versions = DataVersions(state.data)
    for data in {one for pinned in data_in_use(state) for one in pinned or ()}:
        # On shared storage every node has it already.
        if data.version and not (deployment.config.shared or versions.has(data.version)):
            _fetch_data(link, deployment, state, data)


def _fetch_code(link: Link, deployment: Deployment, state: StateFolder) -> None:
    ours, folder = Snapshots(state.snapshots), f"{deployment.supervisor_folder}/snapshots"
    with opened(state.store) as store:
        codes = [sweep.code for sweep in store.sweeps() if not sweep.files_deleted]
    missing = [code for code in [*codes, deployment.code] if code and not ours.is_whole(code)]
    if not (missing and _exists(link, folder)):
        return
    state.snapshots.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=state.path) as place:
        transfer.get(link, folder, Path(place))
        theirs = CheckedSnapshots(Path(place, "snapshots"), state.snapshots / "blobs")
        for code in missing:
            with contextlib.suppress(NodeError):
                for entry in theirs.read(code).entries:
                    if entry.kind == "file":
                        theirs.content(entry)  # which keeps a copy
                listing = Path(place, "snapshots", f"{code.snapshot}.json")
                ours.add_listing(code, listing.read_bytes())


def _fetch_data(link: Link, deployment: Deployment, state: StateFolder, data: DataEntry) -> None:
    """Only one that is as small as those of which this machine keeps copies anyway."""
    name = f"{digest(data.path)}-{data.version}"
    listing = remote_path(f"{deployment.supervisor_folder}/uploaded/{name}.json")
    text = run_script(link, f"cat {listing} 2>/dev/null; true", "list its data")
    try:
        entries, file = msgspec.json.decode(text, type=tuple[list[Entry], str])
    except msgspec.DecodeError:
        return
    folder = f"{deployment.storage}/data/{name}"
    is_small = sum(entry.size for entry in entries) <= deployment.config.max_workdir_mb * 1_000_000
    if is_small and not data.is_in_s3 and _exists(link, folder):
        with tempfile.TemporaryDirectory(dir=state.path) as place:
            transfer.get(link, folder, Path(place))
            DataVersions(state.data).add(data.version, entries, file, Path(place, name))


def _exists(link: Link, folder: str) -> bool:
    return bool(run_script(link, f"[ ! -d {remote_path(folder)} ] || echo yes", "look for it"))
