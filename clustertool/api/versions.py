"""Freeze today's code and data, for a sweep that is submitted or resumed."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from clustertool.model.plan import SweepPlan
from clustertool.model.space import Setting
from clustertool.model.sweeps import Code
from clustertool.nodes.ship.revision import commit_of
from clustertool.nodes.ship.snapshots import digest
from clustertool.nodes.ship.workdir import Entry
from clustertool.providers.base import Provider


def freeze(
    provider: Provider,
    files: list[Entry],
    plan: SweepPlan,
    settings: Iterable[Setting],
    *sweep_files: str | Path | None,
) -> Code:
    """Snapshot the workdir, and give it and today's data to the supervisor.

    The caller holds the lock. `sweep_files` are shipped, but do not count as code.
    """
    config = provider.context.config
    values = {value.text for setting in settings for value in setting.values()}
    lines = (line.text for line in (plan.command, *plan.before, *config.setup))
    command = "\n".join([*lines, *plan.env.values(), *values])
    code = provider.context.hosting.snapshots.take(config, files, *sweep_files, command=command)
    data = provider.prepare_for_work(code).data or ()
    version = digest([code.version, sorted(one.identity for one in data)]) if data else code.version
    commit = commit_of(config.workdir, provider.context.hosting.snapshots.read(code))
    return replace(code, version=version, commit=commit, data=data)
