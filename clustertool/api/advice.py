"""Advice for a sweep's failed trials, from their logs and a look at the user's files."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.config.script import find_script, python_call, source_files
from clustertool.config.script_options import interface_of
from clustertool.errors import InputError
from clustertool.model.plan import SweepPlan
from clustertool.model.sweeps import AttemptEnd
from clustertool.model.text import without_numbers
from clustertool.nodes.ship.workdir import list_workdir
from clustertool.results.advice import Advice, Adviser, from_the_workdir
from clustertool.results.failure_causes import FailureCause, FailureKind, cause_of
from clustertool.results.trial_result import TrialResult

MAX_CAUSES = 3


def advise(
    config: ClusterConfig, plan: SweepPlan, failed: Iterable[tuple[TrialResult, AttemptEnd]]
) -> list[Advice]:
    """One for each of the commonest causes, the commonest first."""
    alike: dict[object, list[tuple[FailureCause, TrialResult]]] = {}
    for trial, end in failed:
        cause = cause_of(trial.log_tail, None if end.error else end.exit)
        if (
            end.error and cause.kind is FailureKind.UNKNOWN
        ):  # that error is ours, and says what to do
            continue
        key = cause.kind, without_numbers(from_the_workdir(cause.subject)).partition("=")[0]
        alike.setdefault(key, []).append((cause, trial))
    adviser = Adviser(config, plan, _Project(config, plan))
    found: dict[Advice, list[str]] = {}
    for group in sorted(alike.values(), key=len, reverse=True)[:MAX_CAUSES]:
        found.setdefault(adviser.advice(*group[0]), []).extend(trial.trial for _, trial in group)
    return [replace(advice, trials=tuple(trials)) for advice, trials in found.items()]


class _Project:
    """Read only when a cause asks for it."""

    def __init__(self, config: ClusterConfig, plan: SweepPlan) -> None:
        self._config, self._plan, self._root = config, plan, Path(config.workdir)

    @functools.cached_property
    def shipped(self) -> set[str]:
        try:
            return {entry.path for entry in list_workdir(self._config)}
        except InputError:  # which the next `resume` reports
            return set()

    @functools.cached_property
    def options(self) -> list[str]:
        call = python_call(self._plan.command.text.replace("uv run ", ""))
        files = source_files(self._root) if call and call.script else []
        script = find_script(call, files) if call else None
        return (
            [one.flag for one in interface_of(script, self._root, files).options] if script else []
        )

    def exists(self, path: str) -> bool:
        return os.path.exists(self._root / path)
