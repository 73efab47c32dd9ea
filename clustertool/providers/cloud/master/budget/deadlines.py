"""Move the time at which nodes power themselves off."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

from clustertool.model.ssh_target import Target
from clustertool.nodes.scripts import run_script, script
from clustertool.providers.cloud.master.budget.spend import is_renewal_due
from clustertool.ssh.pool import Pool
from clustertool.util.fanout import fan_out

THREADS = 64


class Deadlines:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._set: dict[Target, float] = {}

    def renew(
        self,
        targets: Iterable[Target],
        deadline: float,
        orphan_after_s: float,
        is_retiring: bool = False,
    ) -> None:
        self._set = {target: self._set.get(target, math.inf) for target in targets}
        now = time.time()
        due = [
            t
            for t, at in self._set.items()
            if is_renewal_due(at, deadline, orphan_after_s, now, is_retiring)
        ]
        text = script("system.sh") + f"as_root /usr/local/sbin/clustertool-deadline {int(deadline)}"

        def renew(target: Target) -> None:
            run_script(self._pool.link(target), text, "move its deadline", 30)
            self._set[target] = deadline

        fan_out(renew, due, THREADS)
