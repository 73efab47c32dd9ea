"""Save and load everything that a run needs in order to go on."""

from __future__ import annotations

import operator
import os
import sys
from pathlib import Path
from typing import Any

from . import encoding
from .capture import access_to, random_state, restore_random_state
from .folder import (
    checkpoints_in,
    default_folder,
    may_be_stray,
    path_of,
    prune,
    publishing,
    resume_point,
    trial_mark,
)
from .ranks import branch_off, origin

FORMAT = 1
_OWN_KEY = "trialkit"


class CheckpointError(Exception):
    """A checkpoint cannot be written or used. The message says why."""


class State:
    """The objects of a run, by name: `State(model=model, optimizer=optimizer)`.

    The global random state of Python, numpy, torch and CUDA is always part of it.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, keep: int | None = 2, **objects: Any
    ) -> None:
        if keep is not None and keep < 1:
            raise ValueError("`keep` is at least 1, or None to keep every checkpoint.")
        _refuse_taken(objects, {"step", _OWN_KEY})
        self.folder = Path(folder or default_folder()).absolute()
        self._keep = keep
        self._objects = {name: access_to(name, thing) for name, thing in objects.items()}
        self._has_saved = False
        self._origin = origin()

    def save(self, step: int, **values: Any) -> Path:
        """Write `step-N.pt` with the objects' state and these plain values, whole or not at all."""
        step = operator.index(step)
        if step < 0:
            raise ValueError(f"`step` counts from 0, and {step} was given.")
        _refuse_taken(values, {*self._objects, _OWN_KEY})
        own = {"format": FORMAT, "values": ["step", *values], "random": random_state()}
        own.update(trial=trial_mark(), origin=self._origin)
        states = {name: access.get() for name, access in self._objects.items()}
        content = {**states, **values, "step": step, _OWN_KEY: own}
        path = path_of(self.folder, step)
        with publishing(path) as draft:
            try:
                encoding.write(content, draft)
                encoding.check(draft)  # now, and not on the night that it is needed
            except Exception as error:
                raise CheckpointError(f"{path} was not saved: {_cause(content, error)}") from error
        prune(self.folder, step, self._keep)
        if not self._has_saved:
            self._has_saved = True
            self._warn_of_later(step)
        return path

    def load(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """Restore the objects, and return `step` and the saved values; `{}` on a fresh start.

        `path` is a checkpoint, or a folder for its newest. The default is the checkpoint that
        clustertool gave this attempt, if any.
        """
        source = resume_point(Path(path).absolute() if path else None, self.folder)
        if source is None:
            return {}
        if not path and may_be_stray(source) and not self._is_for_us(source):
            print(f"trialkit: {self.folder} has no checkpoint. Starting afresh.", file=sys.stderr)
            return {}
        content = _read(source)
        own = content[_OWN_KEY]
        saved = [name for name in content if name not in (_OWN_KEY, *own["values"])]
        if missing := [name for name in self._objects if name not in saved]:
            raise CheckpointError(
                f"{source} has no state for `{missing[0]}`, only for: {', '.join(saved) or 'none'}"
            )
        for name, access in self._objects.items():
            try:
                access.put(content[name])
            except Exception as error:
                raise CheckpointError(f"`{name}` does not fit {source}: {error}") from error
        restore_random_state(own["random"])
        branch_off(own.get("origin", self._origin), self._origin, content["step"])
        return {name: content[name] for name in own["values"]}

    def _is_for_us(self, offered: Path) -> bool:
        """Ours, or a `resume_from`. What this trial saved elsewhere is another State's."""
        if not encoding.mentions(offered, _OWN_KEY):
            return False
        is_here = offered.parent.resolve() == self.folder.resolve()
        return is_here or not encoding.mentions(offered, trial_mark())

    def _warn_of_later(self, step: int) -> None:
        if later := [path for number, path in checkpoints_in(self.folder) if number > step]:
            print(
                f"trialkit: {later[-1]} is from another run and counts as newer than this one's. "
                "Move it away before you resume from that folder.",
                file=sys.stderr,
            )


def _read(path: Path) -> dict[str, Any]:
    try:
        content = encoding.read(path)
    except Exception as error:
        raise CheckpointError(f"{path} cannot be loaded: {error}") from error
    if not (isinstance(content, dict) and _OWN_KEY in content):
        raise CheckpointError(f"{path} was not saved by trialkit. Load it with torch.load.")
    if content[_OWN_KEY]["format"] > FORMAT:
        raise CheckpointError(f"{path} was saved by a newer trialkit. Upgrade clustertool.")
    return content


def _cause(content: dict[str, Any], error: Exception) -> str:
    # torch hides a failed write behind a complaint of its zip writer.
    for failure in (error, error.__context__):
        if isinstance(failure, OSError):
            return failure.strerror or str(failure)
    for name, value in content.items():
        if found := encoding.find_unloadable(value, name):
            return (
                f"`{found[0]}` is a {type(found[1]).__name__}, which could not be loaded back "
                "without running code. Use numbers, text, tensors, arrays, lists and dicts."
            )
    return str(error)


def _refuse_taken(named: dict[str, Any], taken: set[str]) -> None:
    if clashes := sorted(taken & set(named)):
        raise ValueError(f"The name `{clashes[0]}` is taken in this checkpoint. Choose another.")
