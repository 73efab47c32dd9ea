"""The version of code and data that a sweep would run now, and how it differs from another's."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from clustertool.model.plan import SweepPlan
from clustertool.model.space import Setting
from clustertool.model.sweep_names import data_changes
from clustertool.model.sweeps import Code, SweepRecord
from clustertool.nodes.ship.snapshots import digest
from clustertool.nodes.ship.workdir import Entry
from clustertool.providers.context import Control


def take(
    control: Control,
    files: list[Entry],
    plan: SweepPlan,
    settings: Iterable[Setting],
    *apart: str | Path | None,
) -> Code:
    """Freeze the workdir, for `hand_over`. `apart` are the sweep's own files."""
    values = {value.text for setting in settings for value in setting.values()}
    lines = (line.text for line in (plan.command, *plan.before, *control.config.setup))
    command = "\n".join([*lines, *plan.env.values(), *values])
    return control.hosting.snapshots.take(control.config, files, *apart, command=command)


def hand_over(control: Control, code: Code, kin: Iterable[SweepRecord]) -> Code:
    """Give it to the supervisor, with today's data. Returns it as a sweep's record has it."""
    data = control.hand_over(code)
    version = digest([code.version, sorted(one.identity for one in data)]) if data else code.version
    code = replace(control.with_commit(code), version=version, data=data)
    # The same files have had another hash if what counts as code was different then.
    kin = sorted(kin, key=lambda sweep: (sweep.code.version != version, -sweep.submitted))
    same = (sweep.code.version for sweep in kin if not changes(control, sweep, code))
    return replace(code, version=next(same, version))


def changes(control: Control, sweep: SweepRecord, code: Code) -> list[str]:
    if sweep.code.version == code.version:
        return []
    return data_changes(sweep, code.data or ()) + control.hosting.differences(sweep.code, code)
