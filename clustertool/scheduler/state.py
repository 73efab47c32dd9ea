"""The scheduler's state: sweeps, nodes and open attempts, indexed for its decisions."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from clustertool.model.plan import Gang
from clustertool.model.slots import Slot
from clustertool.model.sweeps import RAN_WELL, Attempt, SweepRecord, SweepStage, Trial, TrialState

INSPECTION_VALID_S = 7.0  # nothing starts on the strength of an older one
CORDONED = "is being given back"


@dataclass
class SweepState:
    record: SweepRecord
    trials: dict[str, Trial] = field(default_factory=dict)
    queue: OrderedDict[str, None] = field(default_factory=OrderedDict)
    running: dict[str, Attempt] = field(default_factory=dict)  # by trial
    next_position: int = 0
    proven: set[str] = field(default_factory=set)  # nodes on which a trial has run well
    reserved: set[tuple[str, int]] = field(default_factory=set)  # trials to come: node, first slot
    last_turn: int = 0
    came_at_turn: int = 0
    reserved_nodes: tuple[str, ...] = ()  # for its next gang
    lacks_setting: bool = False  # they are all free
    # Any success may have reached the target, and so may one from before this supervisor.
    successes: int = 1
    checked_successes: int = 0  # of those
    takes_jobs: bool = False  # Slurm finds a trial's GPUs and nodes, so it takes one slot here

    @property
    def undrawn(self) -> int:
        return 0 if self.record.search.withheld else self.record.search.undrawn

    @property
    def waiting(self) -> int:
        return len(self.queue) + self.undrawn

    @property
    def is_unfinished(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def width(self) -> int:
        """The slots that a trial takes."""
        return 1 if self.takes_jobs else max(1, self.record.plan.gpus)

    @property
    def gang(self) -> Gang | None:
        return None if self.takes_jobs else self.record.plan.gang

    @property
    def slots_held(self) -> int:
        if not self.gang:
            return (len(self.running) + len(self.reserved)) * self.width
        return sum(len(place.slots) for one in self.running.values() for place in one.places)

    @property
    def waits_since(self) -> int:
        return max(self.last_turn, self.came_at_turn)

    @property
    def awaits_target_check(self) -> bool:
        metric = self.record.plan.metric
        return (
            bool(metric and metric.target is not None) and self.checked_successes < self.successes
        )

    @property
    def is_at_limit(self) -> bool:
        return 0 < self.record.plan.max_parallel <= len(self.running)

    @property
    def draws_wanted(self) -> int:
        """Trials for which slots are standing free."""
        if self.gang:
            return min(self.undrawn, self.lacks_setting and not self.queue)
        ready = len(self.queue) if self.awaits_target_check or self.width > 1 else 0
        return max(0, min(self.undrawn, len(self.reserved) - ready))

    @property
    def fails_from_the_start(self) -> bool:
        """Its first trials failed alike. Nothing more starts until the running ones tell."""
        failures = self.record.early_failures or {}
        return 0 < self.record.plan.pause_after <= len(failures)

    def has_set_aside(self, node: str) -> bool:
        return node in self.record.streaks and self.record.streaks[node].aside_at is not None

    def allows(self, node: str) -> bool:
        record = self.record
        return (record.hosts is None or node in record.hosts) and node not in record.held

    def wants(self, node: str) -> bool:
        is_open = not self.record.paused and not self.fails_from_the_start
        return bool(self.waiting) and self.allows(node) and is_open


class NodePhase(Enum):
    """The first two pass by themselves. Each value is what the user reads of it."""

    CONNECTING = "connecting"
    SETTING_UP = "setting up"
    SETTLED = ""  # it is ready, or has a problem


@dataclass
class NodeState:
    name: str
    silent_since: float | None
    phase: NodePhase = NodePhase.CONNECTING
    problem: str = phase.value  # why it takes no trials; empty when it does
    needs_user: bool = False  # the problem will not go away by itself
    removed: bool = False
    awaited: bool = False  # its machine is still to come, which may take any time
    is_released: bool = False  # it is awaited, and gets a machine only once trials need it
    is_cordoned: bool = False  # it takes no trials, since it is about to be released
    expected: tuple[Slot, ...] = ()  # going by its instance type, where nodes are released
    uses: int = 0  # how many attempts it has been given
    has_gpus: bool = False
    is_spare: bool = False
    is_master: bool = False
    is_own_machine: bool = False
    notice: str = ""  # EC2 is about to take it
    hung: str = ""
    hung_since: float | None = None  # its shared storage does not answer
    strays: set[str] = field(default_factory=set)  # attempts that are being discarded
    finishing: set[str] = field(default_factory=set)  # sweeps whose hooks it was asked to run
    slots: list[Slot] | None = None
    inspected_at: float = -math.inf
    inspecting: bool = False
    attempts: dict[str, Attempt] = field(default_factory=dict)  # open ones, abandoned too
    prepared: dict[str, str | None] = field(default_factory=dict)  # problem; None if under way
    reserved: list[tuple[str, int]] = field(
        default_factory=list
    )  # as in a sweep's: sweep, first slot

    def enter(self, phase: NodePhase, problem: str = "") -> None:
        self.phase, self.problem = phase, problem or phase.value

    @property
    def connected(self) -> bool:
        return self.silent_since is None

    @property
    def is_coming_up(self) -> bool:
        """Its obstacle is only that it is being reached or set up."""
        is_hung = self.connected and self.hung_since is not None
        return self.phase is not NodePhase.SETTLED and not is_hung

    @property
    def obstacle(self) -> str:
        """Why it takes no new work of any sweep."""
        if self.connected and self.hung_since is not None:
            return self.hung
        clearing = "stopping attempts that are no longer wanted" if self.strays else ""
        noticed = self.notice and f"got a spot notice: {self.notice}"
        return self.problem or noticed or clearing or CORDONED * self.is_cordoned

    @property
    def likely_slots(self) -> Sequence[Slot]:
        return self.expected if self.slots is None else self.slots

    def expect(self, slots: tuple[Slot, ...]) -> None:
        """So that trials wait for the GPUs of a node that has no machine now."""
        self.expected = slots
        if self.awaited:
            self.has_gpus = any(slot.gpu is not None for slot in slots)

    def has_room(self) -> bool:
        """Now, or once one of our trials ends."""
        return bool(self.attempts) or any(not slot.blocker for slot in self.slots or ())

    def gpu_count(self) -> int:
        return len({slot.gpu for slot in self.likely_slots} - {None})

    def is_too_small(self, sweep: SweepState) -> bool:
        if self.slots is None and not self.awaited:  # its first inspection will tell
            return False
        if sweep.width == 1 or not self.likely_slots or (sweep.gang and sweep.gang.is_served):
            return False
        may_hide_gpus = any(slot.gpu is None and slot.blocker for slot in self.likely_slots)
        return self.gpu_count() < sweep.width and not may_hide_gpus

    def used_slots(self) -> set[int]:
        places = (p for a in self.attempts.values() for p in a.places if p.node == self.name)
        return {slot for place in places for slot in place.slots}

    def unused_slots(self) -> list[int]:
        used = self.used_slots()
        return [index for index in range(len(self.slots or ())) if index not in used]

    def unblocked_slots(self) -> list[int]:
        return [index for index, slot in enumerate(self.slots or ()) if not slot.blocker]

    def free_slots(self, now: float) -> list[int]:
        known = self.slots if now - self.inspected_at <= INSPECTION_VALID_S else None
        free = [slot for slot in self.unused_slots() if known and not known[slot].blocker]
        return [slot for slot in free if known and not self.needs_inspection(known[slot])]

    def needs_inspection(self, slot: Slot) -> bool:
        """Its GPU's use was taken for an attempt's that has since ended. It may be another's."""
        return any(key not in self.attempts for key in slot.presumes)


class SchedulerState:
    def __init__(
        self,
        sweeps: Iterable[SweepRecord] = (),
        trials: Iterable[Trial] = (),
        open_attempts: Iterable[Attempt] = (),
        now: float = 0,
    ) -> None:
        self.node_lost_s = math.inf
        self.is_retired = False  # another supervisor is about to take over
        self.is_reconciling = False  # the store may be behind, and not every node has reported
        self.takes_jobs = False
        self.turns = 0
        self.sweeps = {record.name: SweepState(record) for record in sweeps}
        self.nodes: dict[str, NodeState] = {}
        self.attempts: dict[str, Attempt] = {}
        for trial in sorted(trials, key=lambda trial: trial.position):
            sweep = self.sweeps[trial.sweep]
            sweep.trials[trial.id] = trial
            sweep.next_position = trial.position + 1
            if trial.state is TrialState.QUEUED:
                sweep.queue[trial.id] = None
            elif trial.state in RAN_WELL and sweep.record.early_failures is None:
                sweep.proven.add(trial.last_node)
        for attempt in open_attempts:
            for name in attempt.nodes:
                self.nodes.setdefault(name, NodeState(name, silent_since=now))
            self.add(attempt)

    def add(self, attempt: Attempt) -> None:
        self.attempts[attempt.key] = attempt
        for place, name in enumerate(attempt.nodes):
            if attempt.holds(place):
                self.nodes[name].attempts[attempt.key] = attempt
                self.nodes[name].uses += 1
        if not attempt.is_over:
            self.sweeps[attempt.sweep].running[attempt.trial] = attempt

    def vacate(self, attempt: Attempt) -> list[int]:
        """Take it off the nodes that it holds no longer. Returns their places."""
        if not attempt.is_open:
            self.attempts.pop(attempt.key, None)
        booked = [
            p for p, name in enumerate(attempt.nodes) if attempt.key in self.nodes[name].attempts
        ]
        left = [place for place in booked if not attempt.holds(place)]
        for place in left:
            del self.nodes[attempt.places[place].node].attempts[attempt.key]
        return left

    def yields_to_gpu_nodes(self, node: NodeState, sweep: SweepState, or_may: bool = False) -> bool:
        """A spare node leaves the trials to nodes with GPUs, or to those that `or_may` have any.

        So does any node without one, for a gang whose nodes must be alike. Ray takes any node,
        but not in place of a worker that was given back.
        """
        gang = sweep.gang
        is_odd = node.is_spare or bool(gang and sweep.record.plan.gpus and not node.has_gpus)
        if not is_odd:
            return False
        if gang and gang.is_served:
            planned = [
                other
                for other in (self.nodes.values() if node.is_spare else ())
                if other.has_gpus and other.expected and sweep.allows(other.name)
                if not (other.removed or other.needs_user)
            ]
            return len(planned) >= gang.nodes and any(other.obstacle for other in planned)
        return any(
            (other.has_gpus and not (gang and other.slots == []))
            or (or_may and other.phase is NodePhase.CONNECTING)
            for other in self.nodes.values()
            if not other.removed and other.name in (sweep.record.hosts or self.nodes)
        )

    def can_serve(self, node: NodeState, sweep: SweepState) -> bool:
        return not node.obstacle and self._is_fit(node, sweep)

    def may_serve_soon(self, node: NodeState, sweep: SweepState, now: float) -> bool:
        """It serves the sweep, or is only away for a moment."""
        is_gone = node.awaited or node.needs_user or node.notice or self.is_lost(node, now)
        return not is_gone and self._is_fit(node, sweep)

    def _is_fit(self, node: NodeState, sweep: SweepState) -> bool:
        is_barred = sweep.has_set_aside(node.name) or node.prepared.get(sweep.record.name)
        has_slots = node.slots != [] and not self.yields_to_gpu_nodes(node, sweep, or_may=True)
        is_out = node.removed or is_barred or node.is_too_small(sweep)
        return sweep.allows(node.name) and has_slots and not is_out

    def master(self) -> NodeState | None:
        return next((n for n in self.nodes.values() if n.is_master and not n.removed), None)

    def network_works(self) -> bool:
        """Some answer shows that our own network works."""
        nodes = [node for node in self.nodes.values() if not (node.removed or node.awaited)]
        remote = [node for node in nodes if not node.is_own_machine]
        return any(node.connected for node in (remote if len(remote) > 1 else self.nodes.values()))

    def has_storage(self) -> bool:
        return any(node.connected and node.hung_since is None for node in self.nodes.values())

    def is_hung(self, node: NodeState, now: float) -> bool:
        hung_s = 0 if node.hung_since is None else now - node.hung_since
        return node.connected and hung_s >= self.node_lost_s

    def is_done(self) -> bool:
        """A sweep has asked for a shutdown, and no sweep has anything left to do."""
        sweeps = self.sweeps.values()
        is_busy = any(s.is_unfinished or s.record.ending.stage != SweepStage.OVER for s in sweeps)
        return not is_busy and any(sweep.record.ending.shuts_down for sweep in sweeps)

    def is_lost(self, node: NodeState, now: float) -> bool:
        silent_s = 0 if node.silent_since is None else now - node.silent_since
        return not (node.needs_user or node.awaited) and silent_s >= self.node_lost_s
