"""An attempt on a node that does not lead it. The lead claims it, and tells how it ended."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..attempt.records import AttemptRecord
from ..attempt.runner import Runner
from ..checkpoints.layouts import CHECKPOINT_DIR
from ..checkpoints.resuming import look_afresh, resume
from ..files import make_private, node_path
from ..scope import Scope
from ..trial_folder.contents import borrowed_rows
from ..workspace.build import borrow, command_of, give_back, links_shown_here
from .ranks import Follower
from .rendezvous import Cancelled, RendezvousClient

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, AttemptSpec, GangSpec

_TOLD: AttemptEnd = {"exit": None}  # an end that says nothing


def follow(scope: Scope, spec: AttemptSpec, gang: GangSpec, record: AttemptRecord) -> AttemptEnd:
    """Returns what the supervisor must know, which is only why it never joined."""
    own = node_path(f"{spec['folder']}.node-{gang['rank']}")

    def own_folder() -> Path:
        make_private(own / CHECKPOINT_DIR)
        give_back(own, borrowed_rows(own))
        resume(own, spec["number"], spec["checkpoints"], [], [])  # sets torn ones aside
        borrow(node_path(spec["template"]), own, command_of(spec))
        return own

    try:
        membership, wire, folder = RendezvousClient(scope, spec, record).join(own_folder)
        with contextlib.closing(wire):
            look_afresh(folder)
            role = Follower(spec, membership, folder, wire, is_apart=folder == own)
            start = (gang["invitation"] or {})["checkpoint"]
            checkpoint = folder / os.path.expanduser(start) if start else None
            with links_shown_here(node_path(spec["template"]), folder, command_of(spec)):
                Runner(scope, spec, record, folder, role.log, role).run(checkpoint)
        return _TOLD
    except Cancelled as cancelled:
        return cancelled.end or _TOLD
    finally:
        with contextlib.suppress(OSError):
            give_back(own, borrowed_rows(own))
