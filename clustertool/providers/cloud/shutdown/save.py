"""What `shutdown` saves on a cloud. Each step has a deadline, and none raises."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.model.node import Node
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.shutdown.locate import ShutdownTarget
from clustertool.providers.save_results import save_results
from clustertool.store.records import opened
from clustertool.supervisor.hosting.protocol import NoMasterError, NotDeployedError
from clustertool.supervisor.notify.shutdown import announce_shutdown
from clustertool.supervisor.offline import cancel_the_rest
from clustertool.util.deadline import BestEffort, attempt
from clustertool.util.progress import progress
from clustertool.util.waiting import rounds

T = TypeVar("T")

ANSWER_S = 60.0
STOP_MARGIN_S = 60.0
_NO_GRACE = "The trials get no grace period, since the master cannot stop them"


class ResultSaver(BestEffort):
    def __init__(self, context: CloudContext, target: ShutdownTarget) -> None:
        super().__init__()
        self.context = context
        self.machines: list[CloudInstance] = []  # some may be too new for the listings
        self.master: Node | None = None  # once it has answered
        self.cancelled = 0
        self.saved: list[Path] = []
        self.is_stale = True  # the store here may lack what the last master knew
        self.is_ranking_final = False  # even so
        self.has_failed = False  # to save some of what the store has
        self.has_sweeps = False
        self._target = target
        self._is_bound = False
        self._is_master_behind = False
        timeouts = context.config.timeouts
        self._limit_s = timeouts.launch_s
        self._silence_s = 2 * timeouts.silence_s + timeouts.connect_s

    def prepare(self, is_behind: bool) -> None:
        """`is_behind`: the store that it works with is not the one that was kept here."""
        account, identity = self.context.account, self._target.identity
        assert identity

        def bind() -> bool:
            account.cloud = self._target.cloud
            if not (account.is_launched and account.identity == identity):
                account.bind(identity, launched=True)
            if is_behind:
                account.update_cache(is_current=False)
            return True

        def settle() -> None:
            tracker = account.tracker()
            try:
                tracker.settle()
            except ClusterToolError:  # what it has started, if anything, is looked for by its tags
                pass
            finally:
                self.machines += tracker.machines()

        self._is_bound = bool(self._try("Nothing can be saved", bind))
        self.has_failed = not self._is_bound
        attempt(self._silence_s, settle)

    def stop_the_trials(self, master: CloudInstance | None) -> None:
        """`master` is given where it cannot be looked up in the usual way."""
        self.context.use_master(master)
        self.context.hosting.client.patience_s = ANSWER_S
        progress.begin("stopping the trials")
        if not self._is_bound or not self._try(_NO_GRACE, self._greet):
            return
        announce_shutdown(self.context.hosting)  # first, so that the last backup has it as sent
        counted, _ = attempt(self._limit_s, self._count, self._silence_s)
        self.cancelled, grace_s = counted or (0, 0)
        patience_s = 2 * grace_s + STOP_MARGIN_S
        answer = self.within(patience_s + ANSWER_S, _NO_GRACE, lambda: self._close(patience_s))
        if not answer:
            return
        closed, self.master = answer
        self.machines += closed.machines
        if closed.problem:
            self._is_master_behind = True
            self.warnings.append(f"{_NO_GRACE}: {closed.problem.rstrip('.')}.")

    def save(self, output: Path) -> None:
        """From here on, the cluster does not count as launched."""
        context, account = self.context, self.context.account
        if not self._is_bound:
            return

        def copy() -> None:
            if failure := context.hosting.refresh():
                raise failure
            account.update_cache(is_current=not self._is_master_behind)

        def close_the_store() -> tuple[bool, bool]:
            cache = account.cache
            assert cache
            account.update_cache(edits=cache.edits + 1)
            context.state.write(replace(context.deployment(), launched=False))
            with opened(context.state.store) as store:
                cancel_the_rest(store)
                return not cache.is_current, any(not s.files_deleted for s in store.sweeps())

        def bring() -> tuple[list[Path], list[str]]:
            unsaved: list[str] = []
            nodes = [self.master] if self.master else []
            self.is_ranking_final = context.master.final.is_current
            return save_results(context, nodes, output, unsaved), unsaved

        if self.master:
            self._try("The master's last results were not copied", copy)
        facts = self._try("The results were not saved", close_the_store)
        brought = facts and self._try(f"The results were not all saved in {output}", bring)
        self.is_stale, self.has_sweeps = facts or (True, True)
        self.saved, unsaved = brought or ([], [])
        self.has_failed = not brought or bool(unsaved)
        self.warnings += unsaved

    def _greet(self) -> bool:
        try:
            self.context.survey()
        except msgspec.ValidationError:  # the first release's answer when its disk is full
            pass
        except (NoMasterError, NotDeployedError):
            return False
        return True

    def _count(self) -> tuple[int, float]:
        self.context.hosting.refresh()
        with self.context.store() as store:
            grace_s = max((sweep.plan.stop_grace_s for sweep in store.sweeps()), default=0)
            return sum(store.unfinished().values()), grace_s

    def _close(self, patience_s: float) -> tuple[q.Closed, Node]:
        client = self.context.hosting.client
        for _ in rounds(patience_s, longest_pause_s=1):
            closed = client.ask(q.Close())
            if closed.is_quiet or closed.problem:
                break
        return closed, client.master()

    def _try(self, consequence: str, work: Callable[[], T]) -> T | None:
        return self.within(self._limit_s, consequence, work, self._silence_s)
