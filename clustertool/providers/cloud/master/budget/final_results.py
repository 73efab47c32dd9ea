"""How long a master that is shutting down may take over its final results. No I/O, no clock."""

from __future__ import annotations

from clustertool.providers.cloud.calls import Wait
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.state import MasterState

LIMIT_S = 45.0


def begin_saving(master: MasterState) -> Wait | None:
    """None if there are none: a supervisor that has not stopped the trials may lack their ends."""
    budget = master.budget
    if not (master.shutdown and master.shutdown.can_stop_trials):
        return None
    left_s = min(budget.cut_off, spend.last_moment(budget.ledger)) - master.now
    limit_s, tags = min(LIMIT_S, left_s / 2), master.fleet.spec.tags
    action = a.SaveFinalResults(master.me.generation, tags, master.secrets, limit_s)
    return master.calls.make(action, limit_s)
