"""`resume`: queue a sweep's unsuccessful trials again, with its own code or with today's."""

from __future__ import annotations

import functools

from msgspec import Struct
from msgspec.structs import replace

from clustertool.api.lookup import count_trials, sweep_record
from clustertool.api.status import sweep_status
from clustertool.api.versions import freeze
from clustertool.model.sweep_versions import code_changes, with_added_data, with_known_version
from clustertool.model.sweeps import (
    FINAL,
    RESUMABLE,
    UNFINISHED,
)
from clustertool.providers.base import Provider
from clustertool.supervisor import protocol as r


class Resumed(Struct, frozen=True):
    trials: int
    journal_start: int  # where the journal was before any of them began
    keeps_older_code: bool


def resume(
    provider: Provider, name: str, chosen: str | None, new_code: bool, rerun_old_code: bool
) -> Resumed | None:
    """None if there is nothing to do."""
    context = provider.context
    count = count_trials(context, name, chosen, *RESUMABLE)
    status = sweep_status(context, name, history=False)
    has_work = count or status.unfinished or status.finishing or status.hook_failures
    if not (has_work or rerun_old_code):
        return None
    files = provider.check_inputs()
    with context.state.locked():
        context.hosting.refresh()  # whoever held the lock may have given it new code
        record = sweep_record(context, name)
        with context.store() as store:
            settings = [*record.plan.method.bases, *store.settings(name).values()]
        frozen = freeze(provider, files, record.plan, settings)
        file_changes = functools.cache(lambda old: context.hosting.differences(old, frozen))
        today = with_known_version(frozen, [record], file_changes)
        code = today if new_code else with_added_data(record.code, today.data or ())
        with context.store() as store:
            journal_start = store.journal_end()
            ended = store.results(name, chosen) if rerun_old_code else []
        old = [t for t in ended if t.all_code not in ("", code.version)]
        afresh = [t.trial for t in old if t.state not in UNFINISHED]
        changed = code if new_code or code != record.code else None
        request = r.Resume(name, [chosen] if chosen else None, changed, afresh)
        context.hosting.client.ask(request)
    is_older = not new_code and bool(code_changes(replace(record, code=code), today, file_changes))
    provider.log_in_where_needed()
    return Resumed(count + sum(t.state in FINAL for t in old), journal_start, is_older)
