"""Ask the supervisor on the master, through SSH. None of the user's own keys or logins travel."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from typing import TypeVar

import msgspec

from clustertool.errors import ClusterToolError, InputError, NodeError, UnreachableError
from clustertool.model.node import Node
from clustertool.model.text import moment
from clustertool.nodes.agent import Agent, AgentChannel
from clustertool.nodes.scripts import run_script
from clustertool.providers.aws.api import AwsError
from clustertool.providers.aws.resources.security_groups import admit_this_machine
from clustertool.providers.aws.resources.ssm import DamagedLedgerError
from clustertool.providers.cloud.account import Account
from clustertool.providers.cloud.instance import CloudInstance, node_of
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.budget.spend import Ledger, successor_may_hide_until
from clustertool.providers.cloud.master.failover.election import NOTICE_S
from clustertool.providers.cloud.waiting import rounds
from clustertool.scheduler.wait_reasons import WaitStatus
from clustertool.ssh.commands import remote_path
from clustertool.ssh.pool import Pool
from clustertool.ssh.session import as_socket
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.client import ANSWER_S, NotLaunchedError, read_reply
from clustertool.supervisor.hosting.install import STATE
from clustertool.supervisor.protocol import PROTOCOL, Envelope, GetProgress, Submit
from clustertool.supervisor.versions import OtherVersionError, fingerprint, negotiate
from clustertool.util.trace import follow_supervisor

T = TypeVar("T")

SOCKET = f"{STATE}/socket"
RESTART_S = 30.0
BELIEF_S = 15.0  # how long a failure stands, so that one command does not time out many times
OTHER_VERSION = (
    "The master runs another version of clustertool. To give it this one: fab launch. "
    "Running trials go on meanwhile."
)


class NoMasterError(NotLaunchedError):
    """EC2 says that there is none."""


class NoAnswerError(NotLaunchedError):
    """There may be one, but its supervisor cannot be reached."""


class HandoverError(NoAnswerError):
    """There is none in office, but one is on its way, with no help from here."""

    def __init__(self, stage: str) -> None:
        super().__init__(f"{q.TAKING_OVER}: {stage}.\nSweeps go on by themselves in a few minutes.")
        self.stage = stage


class MasterClient:
    patience_s: float = ANSWER_S

    def __init__(self, account: Account, state: StateFolder, pool: Pool) -> None:
        self._account, self._state, self._pool = account, state, pool
        self._machine: CloudInstance | None = None
        self._channel: AgentChannel | None = None
        self._failure: tuple[float, NotLaunchedError] | None = None
        self._lock = threading.RLock()

    def use(self, machine: CloudInstance | None) -> None:
        """Forget all that was learned. With None, the master is looked for again."""
        with self._lock:
            self._hang_up()
            self._machine, self._failure = machine, None

    def machine(self) -> CloudInstance:
        with self._lock:
            if self._failure and time.monotonic() < self._failure[0]:
                raise self._failure[1]
            self._machine = self._machine or self._find()
            return self._machine

    def node(self, machine: CloudInstance) -> Node:
        account, deployment = self._account, self._state.read()
        assert deployment
        assert account.cache
        target = account.keys().target(machine, account.route)
        return node_of(machine, target, deployment.config, account.cache.spec)

    def tell(self, request: q.Request) -> None:
        self.ask(request, object)

    def ask(self, request: q.Request, answer: type[T]) -> T:
        """Every request is safe to repeat, so one that was dropped is sent again."""
        try:
            return self._ask(request, answer)
        except HandoverError as error:
            if not isinstance(request, GetProgress):
                raise
            # The sweep is not stuck, so whoever follows it goes on waiting.
            progress = WaitStatus("", [f"a new master: {error.stage}"], stuck=False)
            return msgspec.convert(msgspec.to_builtins(progress), answer)

    def line(self) -> socket.socket:
        """Only to a supervisor that has just answered: without one, `fab` logs in itself."""
        with self._lock:
            if not self._channel:
                raise NoAnswerError("The master's supervisor has not answered.")
            return as_socket(self._agent(self.machine()).open("bridge", path=SOCKET))

    def _agent(self, machine: CloudInstance) -> Agent:
        deployment = self._state.read()
        assert deployment
        return Agent(self._pool, deployment, self.node(machine))

    def _ask(self, request: q.Request, answer: type[T]) -> T:
        wanted = (
            fingerprint() if isinstance(request, q.Deploy | q.GetBucketVersion | Submit) else ""
        )
        with self._lock:
            try:
                reply = negotiate(Envelope(PROTOCOL, request, fingerprint=wanted), self._insist)
            except OtherVersionError:
                raise ClusterToolError(OTHER_VERSION) from None
            except NotLaunchedError as error:
                self._hang_up()
                if not self._failure or self._failure[1] is not error:
                    self._machine, self._failure = None, (time.monotonic() + BELIEF_S, error)
                raise
            except BaseException:  # or the next request would get this one's reply
                self._hang_up()
                raise
        try:
            return read_reply(reply, answer)
        except ClusterToolError as error:
            if (stage := str(error).removeprefix(f"{q.TAKING_OVER}: ")) != str(error):
                raise HandoverError(stage.rstrip(".")) from None
            raise (NoAnswerError(str(error)) if str(error) == q.NOT_DEPLOYED else error) from None

    def _insist(self, line: bytes) -> bytes:
        may_retry = self._channel is not None  # a connection that has worked gets a second try
        may_admit = True
        for _ in rounds(RESTART_S, 2):
            machine = self.machine()
            try:
                if reply := self._exchange(machine, line):
                    return reply
                log = self._log_of(machine)
            except NodeError as error:
                self.use(None)
                if isinstance(error, UnreachableError) and not may_retry and may_admit:
                    may_retry, may_admit = self._admit(), False
                if not may_retry and self.machine() == machine:
                    doubt = self._check_succession(machine)
                    raise NoAnswerError(
                        f"The master, {machine.id}, cannot be reached: {error}.{doubt}"
                    ) from None
                may_retry, log = False, str(error)
            if log is None:
                raise NoAnswerError(q.NOT_DEPLOYED)
        raise NoAnswerError(
            f"The master's supervisor does not answer. Try: fab launch\n{log}".strip()
        )

    def _exchange(self, machine: CloudInstance, line: bytes) -> bytes:
        if not self._channel:
            self._channel = self._agent(machine).open("relay", path=SOCKET)
        follow_supervisor(self.line, PROTOCOL)
        self._channel.patience_s = self.patience_s
        self._channel.write(line)
        reply = self._channel.readline()
        if not reply.endswith(b"\n"):
            raise self._channel.failure("the relay stopped")
        return reply.strip()

    def _log_of(self, machine: CloudInstance) -> str | None:
        """None if no supervisor was ever installed."""
        text = (
            f"cd {remote_path(STATE)} && [ -e version ] && echo && tail -n 8 supervisor.log; true"
        )
        return run_script(self._pool.link(self.node(machine).target), text, "read its log") or None

    def _admit(self) -> bool:
        """The commonest cause is that the laptop has moved to another network."""
        account = self._account
        with contextlib.suppress(ClusterToolError):
            return admit_this_machine(account.api, account.identity, account.caller.owner)
        return False

    def _find(self) -> CloudInstance:
        account, name = self._account, self._state.path.name
        if not account.is_launched:
            raise NoMasterError(
                f"`{name}` is not launched. Run: fab launch\n"
                "If it was launched from another machine: fab attach"
            )
        assert account.cache
        try:
            ledger = account.secret_store.ledger()
            machine = account.live_master(ledger)
        except (AwsError, DamagedLedgerError, InputError) as error:
            if account.cache.master:  # SSH needs no AWS credentials, and those expire overnight
                return account.cache.master
            raise NoAnswerError(str(error)) from None
        if machine and machine.succeeds and ledger and ledger.generation < machine.generation:
            raise self._not_in_office(machine)
        if machine:
            return machine
        _check_unlisted(ledger)
        if ledger and ledger.stopped:
            why = f"shut itself down at {moment(ledger.heard_at)}, because {ledger.stopped}"
        elif ledger and ledger.supervised:
            why = f"has lost its master, which was last heard from at {moment(ledger.heard_at)}"
            if ledger.succession:
                why += f", when EC2 was taking it back and {ledger.succession.rstrip('.')}"
        else:
            why = "has no master"
        raise NoMasterError(f"`{name}` {why}. To go on: fab launch. To clear up: fab shutdown")

    def _check_succession(self, silent: CloudInstance) -> str:
        """EC2 lists a master as running for a while after it has gone. Returns any doubt."""
        try:
            ledger = self._account.secret_store.ledger()
        except (AwsError, DamagedLedgerError, InputError) as error:
            return f"\nAnother may have taken over, but AWS cannot be asked: {error}"
        for master in ledger.masters if ledger else ():
            if master.succeeds == silent.id and master.is_live:
                raise self._not_in_office(master)
        _check_unlisted(ledger)
        return ""

    def _not_in_office(self, successor: CloudInstance) -> NoAnswerError:
        deployment = self._state.read()
        assert deployment
        if time.time() - successor.launched < deployment.config.timeouts.launch_s + NOTICE_S:
            return HandoverError(
                f"{successor.id} follows {successor.succeeds}, which EC2 reclaimed"
            )
        return NoAnswerError(
            f"EC2 reclaimed the master, and its successor, {successor.id}, has not taken over "
            "within timeouts.launch. To go on: fab launch"
        )

    def _hang_up(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None


def _check_unlisted(ledger: Ledger | None) -> None:
    if ledger and not ledger.stopped and time.time() < successor_may_hide_until(ledger):
        raise HandoverError("EC2 reclaimed the last one, and does not list its successor yet")
