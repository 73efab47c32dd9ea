"""A folder of `data` is one link for all trials. If they save in it, each gets a folder."""

from __future__ import annotations

import os
from pathlib import Path

from ..checkpoints.layouts import is_checkpoint_file
from .likely_writes import WriteGuess
from .link_views import ViewEntry, ViewPlanner, watched_in
from .outside_links import View, is_real_folder, missing_from
from .shared_saves import notes_of, times_of_sharing


def open_data(
    storage: Path, folder: Path, targets: dict[str, str], guess: WriteGuess
) -> list[View]:
    """A target may be the node's link to its copy, and is never resolved: a gang's nodes differ."""
    written = notes_of(storage, "written")
    planner, views = ViewPlanner(guess, written), []
    for path, target in targets.items():
        place, name = f"{folder}/{path}", os.path.basename(path)
        has_own_files = is_real_folder(place)
        if os.path.lexists(place) and not has_own_files:
            continue  # the script put something else there
        shown = None
        if has_own_files or target in written or guess.saves_below(name):
            shown = planner.plan(target, "data", has_own_files).shown
        if shown is None:
            views += [] if has_own_files else [View(path, target, "", [], watched_in(target))]
        else:
            os.makedirs(place, exist_ok=True)
            shown = _uploaded(shown, times_of_sharing(storage, target))
            views.append(View(path, target, place, missing_from(place, shown), []))
    return views


def _uploaded(shown: list[ViewEntry], spans: list[range]) -> list[ViewEntry]:
    """Without what other trials saved there while they shared it, or this one would resume it."""

    def is_anothers(one: ViewEntry) -> bool:
        is_within = one.status and any(one.status.st_mtime_ns in span for span in spans)
        return bool(is_within) and is_checkpoint_file(f"/{one.path}") is not False

    return [one for one in shown if not is_anothers(one)]
