"""Commands that the master took while its backup failed. The ledger keeps them for the next one."""

from __future__ import annotations

import base64
import time
from collections.abc import Iterable

import msgspec

from clustertool.scheduler import events as e
from clustertool.scheduler.step import step
from clustertool.store.records import Store
from clustertool.supervisor import protocol as r

MAX_CHARACTERS = 2000  # of all together, so that the ledger stays within a secret store's free size

Command = r.Cancel | r.Kill | r.ReadAgain


def encode(command: Command) -> str:
    if isinstance(command, r.ReadAgain):  # the logs can be read once more
        command = r.ReadAgain(command.sweep, command.metric, {})
    return base64.b64encode(
        msgspec.json.encode(command)
    ).decode()  # a secret store may refuse {{ }}


def replay(store: Store, commands: Iterable[str]) -> None:
    """While no supervisor runs. Each is safe to repeat."""
    now = time.time()
    for text in commands:
        command = msgspec.json.decode(base64.b64decode(text), type=Command)
        scheduler = store.scheduler_state(now)
        scheduler.is_retired = True
        sweep = scheduler.sweeps.get(getattr(command, "sweep", None) or "")
        event: e.Event
        if isinstance(command, r.Kill):
            event = e.NodesKilled(command.nodes, command.signalled)
        elif isinstance(command, r.Cancel) and not command.sweep:
            event = e.SweepCancelled(None, reason=command.reason)
        elif not sweep:
            continue
        elif isinstance(command, r.Cancel):
            trials = command.trials and [one for one in command.trials if one in sweep.trials]
            event = e.SweepCancelled(command.sweep, trials, command.reason)
        else:
            store.read_again(sweep.record, command.metric, {})
            event = e.Remeasured(command.sweep)
        store.record(step(scheduler, event, now).changes)
