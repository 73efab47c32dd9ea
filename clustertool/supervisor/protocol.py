"""What `fab` asks of the supervisor: one JSON line each way, on an owner-only Unix socket."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct, field

from clustertool.errors import ClusterToolError
from clustertool.model.cluster_events import ClusterEvent
from clustertool.model.node import Node
from clustertool.model.plan import Metric, SweepPlan
from clustertool.model.readiness import Readiness
from clustertool.model.space import Setting
from clustertool.model.sweeps import Code, StopReason
from clustertool.nodes.protocol import Caller, answer_type
from clustertool.nodes.set_up_outcomes import SetUpFailure
from clustertool.scheduler.events import NodePlan
from clustertool.scheduler.wait_reasons import WaitStatus
from clustertool.ssh.logins import Credentials
from clustertool.store.cluster_state import Deployment

T = TypeVar("T")

PROTOCOL = 3  # raised when an older `fab` or supervisor would misread the other; see `versions`


class Message(Struct, Generic[T], tag=True):
    """A request whose reply holds a T. Its class's name is its tag, which other releases read."""


class Submitted(Struct):
    name: str
    added: int
    warning: str = ""


class Configure(Message[None]):
    """Read the deployment again, then connect to each node and set it up."""

    # On a master: the one to take, less its nodes, which only the master knows.
    deployment: Deployment | None = None
    keeps_agents: bool = False  # on nodes that are ready, unless the cluster file has changed


class Membership(Message[None]):
    """Where nodes come and go by themselves: the ones there are now."""

    nodes: list[Node]
    leaving: list[Node]  # their trials are to be stopped, and moved
    awaited: dict[str, tuple[str, bool]]  # why each is missing, and whether the user must act
    dead: frozenset[str]  # the instances that are confirmed to have ended
    reclaimed: frozenset[str] = frozenset()  # those that EC2 took back
    plans: dict[str, NodePlan] = {}  # where workers follow the queue


class Retire(Message[None]):
    """Start nothing more: another supervisor is about to take over."""


class Submit(Message[Submitted]):
    family: str
    plan: SweepPlan
    code: Code
    settings: dict[str, Setting]
    hosts: tuple[str, ...] | None
    replace: bool
    output: str = ""


class Cancel(Message[None]):
    sweep: str | None
    trials: list[str] | None = None
    reason: StopReason = StopReason.CANCELLED


class Resume(Message[None]):
    sweep: str
    trials: list[str] | None
    code: Code | None
    afresh: list[str] = []


class ReadAgain(Message[None]):
    """Make this the sweep's metric, and take what some attempts' logs say of it."""

    sweep: str
    metric: Metric | None
    rows: dict[str, str]  # by attempt, in JSON that may hold NaN


class Kill(Message[None]):
    nodes: list[str]
    signalled: bool


class GetProgress(Message[WaitStatus]):
    sweep: str


class GetNodes(Message[list[Readiness]]):
    pass


class Announce(Message[bool]):
    """Record events that only others know of. True while a shutdown should wait for messages."""

    events: list[ClusterEvent]


class SendTest(Message[dict[str, str]]):
    """Answered with each address's problem, by its name; empty for one that took the message."""

    addresses: dict[str, str]


Request = (
    Configure
    | Membership
    | Retire
    | Submit
    | Cancel
    | Resume
    | ReadAgain
    | Kill
    | GetProgress
    | GetNodes
    | Announce
    | SendTest
)


class Envelope(Struct, Generic[T]):
    protocol: int
    request: T
    credentials: Credentials = field(default_factory=Credentials)
    secrets: dict[str, str] = {}
    callers: list[Caller] = []
    fingerprint: str = ""  # of the code that the supervisor must have, if that matters


class Reply(Struct):
    value: Any = None  # with an error, any detail that its code calls for
    error: str = ""  # for the user
    code: str = ""  # of a ClusterToolError. The first release sent none.


def answer(request: Message[T], value: T) -> Reply:
    """The `request` is for mypy, which checks that this is the kind of value it asks for."""
    return Reply(value)


def refusal(error: ClusterToolError, detail: str | None = None) -> Reply:
    return Reply(detail, str(error), error.code)


def read_reply(request: Message[T], reply: Reply) -> T:
    if reply.error:
        raise ClusterToolError(reply.error)
    kind: type[T] = answer_type(type(request))
    return msgspec.convert(reply.value, kind)


class CannotWriteError(ClusterToolError):
    code = "cannot_write"

    def __init__(self, cause: str) -> None:
        super().__init__(f"Nothing was changed, because {cannot_write_text(cause)}")


def cannot_write_text(cause: str) -> str:
    return f"{cause}. Running trials go on, and the rest will once there is room."


class Workload(Struct, frozen=True):
    """What the loop tells the threads that start and end machines."""

    busy: frozenset[str] = frozenset()  # the nodes that run trials
    active_at: float = 0  # when it last had trials or set-up under way, by the monotonic clock
    staged: bool = False  # the storage and the data are there for new nodes
    all_ready: bool = False
    grace_s: float = 0
    doomed: frozenset[str] = frozenset()  # the instances that have had a spot notice
    is_done: bool = False  # `shutdown_when_done` is due
    set_up_failures: dict[str, SetUpFailure] = {}  # by instance
    proven_types: frozenset[str] = frozenset()  # a worker of each has been set up
    # Where workers follow the queue, by node:
    needed: dict[str, str] = {}  # the sweep whose waiting trials can use it
    occupied: frozenset[str] = frozenset()  # it has attempts, also ones that are being cleared up
    setting_up: frozenset[str] = frozenset()
    uses: dict[str, int] = {}  # grows with each attempt, however short
    messages_sent: int = 0  # through `notify`, by this process
    has_last_messages: bool = False  # a shutdown has been announced, and should wait for them
