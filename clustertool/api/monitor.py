"""What the live view shows beside the sweeps' status, kept fresh at little cost to anyone."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from clustertool.errors import ClusterToolError, LoginError, NodeError
from clustertool.model.cost import Cost
from clustertool.model.node import Inspection, Node, NodeStatus
from clustertool.model.slots import statuses
from clustertool.model.sweeps import UNFINISHED, TrialState
from clustertool.nodes.group import NodeGroup
from clustertool.providers.base import Provider
from clustertool.results.eta import Forecast, forecast_of
from clustertool.results.ranking import Results
from clustertool.results.status import ClusterView, SweepStatus, SweepView
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.store.records import opened
from clustertool.util.fanout import interrupt_on

T = TypeVar("T")

NODES_EVERY_S = 3.0
NODES_A_SECOND = 10  # so 200 nodes are looked at every 20 s
RETRY_NODE_S = 60.0
COST_EVERY_S = 60.0
FORECAST_EVERY_S = 0.5
FORECAST_CPU_SHARE = 0.05  # of one core, however many trials have ended
_UNCOUNTED = (*UNFINISHED, TrialState.CANCELLED, TrialState.KILLED)  # in a forecast


class ClusterMonitor:
    """Each slow thing has a thread of its own, so a dead node never holds up the view."""

    def __init__(self, provider: Provider) -> None:
        context = provider.context
        self._provider, self._context = provider, context
        self._closed = threading.Event()
        keyring = Keyring()  # which never prompts, as that would tear the view
        keyring.refresh(context.pool.keyring.credentials)
        self._pool = Pool(keyring, context.pool.connect_s, context.pool.silence_s)
        self._resting: dict[str, tuple[float, NodeError]] = {}
        self._at_rest: list[Node] | None = None  # as at the last look, if no trial ran then
        self._wanted: list[str] = []
        self._known: dict[str, tuple[object, Forecast]] = {}
        self._can = context.config.capabilities
        # Last, since their threads begin at once.
        self._nodes = _Poller(self._look_at_nodes, self._closed)
        self._forecasts = _Poller(self._read_forecasts, self._closed)
        self._cost = _Poller(self._ask_cost, self._closed) if self._can.rents_nodes else None

    def close(self) -> None:
        self._closed.set()
        self._pool.close()

    def wait_for_a_first_look(self) -> None:
        self._nodes.has_value.wait()
        if self._cost:
            self._cost.has_value.wait()

    def view(self, sweeps: list[SweepStatus], at_once: bool = False) -> ClusterView:
        """`at_once` reads the best so far now, for a view that is drawn seldom."""
        self._wanted = [sweep.name for sweep in sweeps]
        # A sweep that has ended names its winner, which must not be that of a moment ago.
        due = [sweep.name for sweep in sweeps if at_once or not sweep.unfinished]
        forecasts = (self._forecasts.value or {}) | self._forecasts_of(due)
        with opened(self._context.state.store) as store:  # asking for `sweeps` made it current
            metrics = {record.name: record.plan.metric for record in store.sweeps()}
            started = {(a.sweep, a.trial): a.started for a in store.running()}
        now = time.time()

        def view_of(status: SweepStatus) -> SweepView:
            elapsed = {
                result.trial: max(0, now - started.get((status.name, result.trial), now))
                + sum(attempt.seconds or 0 for attempt in result.history)
                for result in status.running
                if not result.is_waiting
            }
            forecast = forecasts.get(status.name, Forecast())
            return SweepView(status, metrics.get(status.name), forecast, elapsed)

        config, cost = self._context.config, self._cost
        return ClusterView(
            config.name,
            config.provider,
            [view_of(status) for status in sweeps],
            self._nodes.value,
            cost.value if cost else None,
            [f.problem for f in (self._nodes, self._forecasts, cost) if f and f.problem],
            bool(self._at_rest),
        )

    def _look_at_nodes(self) -> tuple[list[NodeStatus], float]:
        context = self._context
        if not (nodes := self._provider.nodes()):
            return [], NODES_EVERY_S
        # A look is a login, and logins hold off `idle_shutdown`: a view left open would bill.
        with opened(context.state.store) as store:
            at_rest = nodes if self._can.rents_nodes and not store.running() else None
        if at_rest and at_rest == self._at_rest and self._nodes.value:
            return self._nodes.value, NODES_EVERY_S
        self._at_rest = None
        own = NodeGroup(self._pool, context.deployment())  # for nodes that no supervisor reaches

        def directly(node: Node) -> Inspection:
            until, failure = self._resting.get(node.name, (0, None))
            if failure and time.monotonic() < until:
                raise NodeError(str(failure))
            try:
                return own.inspect_one(node)
            except NodeError as error:
                # Refused logins, over and over, get an account locked.
                is_refusal = isinstance(error, LoginError) and self._can.uses_own_logins
                rest_s = math.inf if is_refusal else RETRY_NODE_S
                self._resting[node.name] = (time.monotonic() + rest_s, error)
                raise

        seen = context.node_group().inspect(nodes, directly=directly)
        self._at_rest = at_rest
        return statuses(seen), max(NODES_EVERY_S, len(nodes) / NODES_A_SECOND)

    def _read_forecasts(self) -> tuple[dict[str, Forecast], float]:
        began = time.monotonic()
        forecasts = self._forecasts_of(self._wanted)
        return forecasts, max(FORECAST_EVERY_S, (time.monotonic() - began) / FORECAST_CPU_SHARE)

    def _forecasts_of(self, wanted: list[str]) -> dict[str, Forecast]:
        forecasts = {}
        with opened(self._context.state.store) as store:
            for record in (record for record in store.sweeps() if record.name in wanted):
                name, plan = record.name, record.plan
                counts = {s: n for s, n in store.counts(name).items() if s not in _UNCOUNTED}
                version, forecast = self._known.get(name, (None, Forecast()))
                if version != (counts, plan):
                    ended = [one for state in counts for one in store.results(name, state=state)]
                    forecast = forecast_of(Results(name, plan.metric, ended, plan.repeat_over))
                    self._known[name] = ((counts, plan), forecast)
                forecasts[name] = forecast
        return forecasts

    def _ask_cost(self) -> tuple[Cost | None, float]:
        if not self._context.is_launched:
            return None, NODES_EVERY_S
        try:
            return self._provider.cost(), COST_EVERY_S
        except ClusterToolError:  # credentials expire, while all that goes over SSH still works
            return Cost(None, None), COST_EVERY_S


class _Poller(Generic[T]):
    """The latest that `read` gave. It also says how long to rest before the next."""

    def __init__(self, read: Callable[[], tuple[T, float]], closed: threading.Event) -> None:
        self.value: T | None = None
        self.problem = ""
        self.has_value = threading.Event()
        threading.Thread(target=self._poll, args=(read, closed), daemon=True).start()

    def _poll(self, read: Callable[[], tuple[T, float]], closed: threading.Event) -> None:
        interrupt_on(closed)
        rest_s = 0.0
        try:
            while not closed.wait(rest_s):
                try:
                    (self.value, rest_s), self.problem = read(), ""
                except (ClusterToolError, OSError) as error:
                    self.value, rest_s, self.problem = None, NODES_EVERY_S, str(error)
                self.has_value.set()
        except Exception:
            if not closed.is_set():  # else its connections were closed under it
                raise
        finally:
            self.has_value.set()  # so that nobody waits for a thread that has died
