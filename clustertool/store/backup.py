"""A spare copy of the store, beside it. It is taken whenever the user has changed a sweep.

What the trials have done since then is in the nodes' records.
"""

from __future__ import annotations

import contextlib
import secrets
import shutil
import sqlite3

from clustertool.errors import ClusterToolError
from clustertool.store.cluster_state import StateFolder
from clustertool.store.records import opened
from clustertool.store.schema import mark_created


def back_up(state: StateFolder) -> None:
    """A store that is damaged, or a disk that is full, leaves the last copy as it is."""
    draft = state.backup.with_name(f".{state.backup.name}.{secrets.token_hex(4)}")
    with contextlib.suppress(ClusterToolError, OSError, sqlite3.Error):
        try:
            with opened(state.store) as store:
                store.copy_to(draft)
            with opened(draft) as copy:
                copy.verify()
                has_sweeps = bool(copy.sweeps())
            if has_sweeps:
                draft.replace(state.backup)
        finally:
            draft.unlink(missing_ok=True)


def restore(state: StateFolder) -> bool:
    """Put it where the store was. False if there is none that is whole."""
    if not (state.backup.is_file() and state.backup.stat().st_size):
        return False
    try:
        with opened(state.backup) as copy:
            copy.verify()
            copy.scheduler_state(0)
    except ClusterToolError:
        return False
    draft = state.store.with_name(f".{state.store.name}.{secrets.token_hex(4)}")
    shutil.copy(state.backup, draft)
    draft.replace(state.store)
    mark_created(state.store)
    return True
