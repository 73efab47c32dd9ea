"""Carry the whole store to a master of the user's own, and back, while no supervisor uses it."""

from __future__ import annotations

import contextlib
import secrets
import sqlite3
import tempfile
from pathlib import Path

import msgspec

from clustertool.errors import ClusterToolError, DamagedStoreError, NodeError
from clustertool.nodes.scripts import run_script
from clustertool.ssh import transfer
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.ssh.session import Session
from clustertool.store import replica
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.records import opened
from clustertool.store.schema import explained

CLOSING = "closing"  # the supervisor has begun to shut the cluster down
RESTORED = "restored"  # the store began as a replica, so the nodes may know more


class DamagedThereError(NodeError):
    pass


def deployed_there(link: Link, ours: Deployment) -> Deployment | None:
    """From the master's disk. None unless its supervisor has had a deployment, and has a store."""
    text = (
        f"cd {remote_path(ours.supervisor_folder)} 2>/dev/null || exit 0\n"
        "[ -s store.sqlite ] && [ -f cluster.json ] || exit 0\n"
        "if [ -e stopped ]; then echo stopped; else echo; fi; cat cluster.json"
    )
    stopped, _, encoded = run_script(link, text, "read the supervisor's state").partition("\n")
    try:
        theirs = msgspec.json.decode(encoded, type=Deployment)
    except msgspec.DecodeError:
        return None
    theirs.launched &= not stopped
    return theirs


def loss_there(link: Link, ours: Deployment) -> str:
    """What has become of a store that the master was given. Empty if there is no sign of that."""
    folder = ours.supervisor_folder
    text = (
        f"cd {remote_path(folder)} 2>/dev/null || {{ echo gone; exit; }}\n"
        "[ -f cluster.json ] && [ ! -e store.sqlite ] || exit 0\n"
        "if compgen -G 'store.sqlite*damaged*' >/dev/null; then echo damaged; else echo gone; fi"
    )
    fate = run_script(link, text, "look for the supervisor's store").strip()
    return fate and f"The master's store in {folder} is {fate}"


def mark_stopped_there(link: Link, ours: Deployment) -> None:
    """So that the user's other machines learn of the shutdown, and take the final store."""
    folder = remote_path(ours.supervisor_folder)
    text = f"[ ! -e {folder}/cluster.json ] || touch {folder}/stopped"
    run_script(link, text, "record the shutdown")


def clear_there(link: Link, ours: Deployment) -> None:
    """All but the code and the lists of data, which the store that comes next may name."""
    text = (
        f"cd {remote_path(ours.supervisor_folder)} 2>/dev/null || exit 0\n"
        f"rm -f cluster.json stopped {CLOSING} {RESTORED} store.lock store.sqlite store.sqlite-*"
    )
    run_script(link, text, "clear the supervisor's state")


def upload_store(link: Link, ours: Deployment, state: StateFolder, is_replica: bool) -> None:
    folder = remote_path(ours.supervisor_folder)
    with tempfile.TemporaryDirectory(dir=state.path) as place, explained(state.store):
        copy = Path(place, state.store.name)
        replica.copy_whole(state.store, copy)
        _set_mark(copy, secrets.randbelow(1 << 31))  # a new epoch: every replica starts anew
        run_script(link, f"umask 077; mkdir -p {folder}", "make the supervisor's folder")
        transfer.put(link, copy, f"{ours.supervisor_folder}/")
    # The lock file is how the supervisor tells a store that was emptied from a new one.
    text = f"cd {folder} && echo created >store.lock" + f" && touch {RESTORED}" * is_replica
    run_script(link, text, "put the store in place")


def download_store(link: Link, ours: Deployment, state: StateFolder) -> None:
    """It takes the place of the one here, which keeps what only this machine knows."""
    text = (
        f"cd {remote_path(ours.supervisor_folder)} && shopt -s nullglob && "
        "exec tar -cf - store.sqlite store.sqlite-wa[l] store.sqlite-journa[l]"
    )
    with tempfile.TemporaryDirectory(dir=state.path) as place:
        with Session(link, text) as session:
            session.patience_s = transfer.PATIENCE_S
            transfer.unpack(session, Path(place))
            session.finish("read the supervisor's store")
        copy = Path(place, state.store.name)
        try:
            with opened(copy) as theirs:
                theirs.verify()
                reached = theirs.reached() & {node.name for node in ours.nodes}
        except DamagedStoreError:
            raise DamagedThereError(f"its store in {ours.supervisor_folder} is damaged") from None
        except ClusterToolError as error:
            raise NodeError(str(error)) from None
        with explained(state.store):
            source = secrets.token_hex(8)  # unlike any before it, so that nothing old is kept
            replica.catch_up(state.store, source, lambda after: replica.page_after(copy, after))
    with opened(state.store) as store:
        for name in reached:
            store.mark_reached(name)


def distrust_replica(state: StateFolder) -> None:
    """It may have been written to here, so the next refresh is to replace it."""
    if state.store.exists():
        with explained(state.store):
            _set_mark(state.store, 0)


def _set_mark(path: Path, mark: int) -> None:
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA application_id = {mark}")
