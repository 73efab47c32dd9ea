"""Do things on many nodes at once, each with a result of its own."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from clustertool.config.item import MAX_VARIABLE_BYTES
from clustertool.errors import NodeError
from clustertool.model.command.template import Command
from clustertool.model.node import Inspection, Node
from clustertool.model.node_results import CommandResult, NodeResult, StoppedProcess
from clustertool.nodes.agent import PATIENCE_S, Agent
from clustertool.nodes.exec import ExecClient, ExecEvent, ExecRequest, exec_request
from clustertool.nodes.protocol import (
    VISITED,
    AgentRequest,
    Call,
    Caller,
    Clean,
    InspectNode,
    KillPython,
    Purge,
    RunCommand,
    answer_type,
)
from clustertool.ssh.commands import remote_path, run_command
from clustertool.ssh.link import Link
from clustertool.ssh.pool import Pool
from clustertool.ssh.session import START_S
from clustertool.store.cluster_state import Deployment
from clustertool.util.fanout import fan_out

T = TypeVar("T")

KEPT_OUTPUT_BYTES = 256 << 20
KEPT_STREAMED_BYTES = 64 << 10
WINDOWS_BYTES = 8 << 20  # the output that the supervisor may hold for a slow reader
LEAST_WINDOW_BYTES = 1 << 20
LEAST_ANSWER_S = 2.0

OnOutput = Callable[[str, str, bytes], None]  # the node, "stdout" or "stderr", and the bytes


class _Output:
    """What one node's command has printed, less the start if it is too long."""

    def __init__(
        self,
        node: str,
        reporting: threading.Lock,
        on_output: OnOutput | None,
        on_result: Callable[[CommandResult], None] | None,
    ) -> None:
        self.result: CommandResult | None = None
        self._node, self._on_output, self._on_result = node, on_output, on_result
        self._limit = KEPT_STREAMED_BYTES if on_output else KEPT_OUTPUT_BYTES
        self._kept = {"stdout": io.BytesIO(), "stderr": io.BytesIO()}
        self._truncated = False
        self._reporting = reporting

    def keep(self, stream: str, data: bytes) -> None:
        self._kept[stream].write(data)
        self._trim(stream, self._limit * 5 // 4)
        if self._on_output:
            with self._reporting:
                self._on_output(self._node, stream, data)

    def end(self, status: int | None, error: str | None = None) -> None:
        for stream in self._kept:
            self._trim(stream, self._limit)
        stdout, stderr = (kept.getvalue() for kept in self._kept.values())  # which copies nothing
        self.result = CommandResult(self._node, status, stdout, stderr, error, self._truncated)
        if self._on_result:
            with self._reporting:
                self._on_result(self.result)

    def _trim(self, stream: str, beyond: int) -> None:
        kept = self._kept[stream]
        if kept.tell() > beyond:
            with kept.getbuffer() as view:
                view[: self._limit] = view[-self._limit :]
            kept.truncate(kept.seek(self._limit))
            self._truncated = True


class NodeGroup:
    def __init__(
        self,
        pool: Pool,
        deployment: Deployment,
        exec_client: Callable[[ExecRequest], ExecClient] | None = None,
    ) -> None:
        self._exec_client = exec_client
        self._pool = pool
        self._deployment = deployment
        self._config = deployment.config

    @property
    def knows_secrets(self) -> bool:
        return self._pool.keyring.secrets.keys() >= set(self._config.secrets)

    def agent(self, node: Node) -> Agent:
        return Agent(self._pool, self._deployment, node)

    def link(self, node: Node) -> Link:
        return self._pool.link(node.target)

    def each(self, nodes: list[Node], work: Callable[[Node], T]) -> list[NodeResult[T]]:
        outcomes = fan_out(work, nodes, self._config.ssh.parallel)
        return [
            NodeResult(node.name, error=str(outcome))
            if isinstance(outcome, NodeError)
            else NodeResult(node.name, outcome)
            for node, outcome in zip(nodes, outcomes, strict=True)
        ]

    def run(
        self,
        nodes: list[Node],
        command: Command,
        environment: Callable[[Node], Mapping[str, str]],
        timeout_s: float | None,
        on_output: OnOutput | None,
        on_result: Callable[[CommandResult], None] | None,
    ) -> list[CommandResult]:
        # A failed `activate` is shown but is not fatal: the command may be what repairs it.
        activate = f"{{ {self._config.activate}\n}}; " if self._config.activate else ""
        visited = f'{remote_path(self._deployment.home)}/nodes/"$CLUSTERTOOL_NODE"/{VISITED}'
        script = (
            f"[ ! -w {visited} ] || : >{visited}; "
            f"export CLUSTERTOOL_WORKDIR={remote_path(self._deployment.workdir)}\n"
            f'cd "$CLUSTERTOOL_WORKDIR" 2>/dev/null; {activate}cd "$HOME"\n{command.script({})[0]}'
        )
        reporting = threading.Lock()
        outputs = {node.name: _Output(node.name, reporting, on_output, on_result) for node in nodes}

        def run_on(node: Node) -> None:
            output = outputs[node.name]
            try:
                env = environment(node)
                output.end(run_command(self.link(node), script, env, output.keep, timeout_s))
            except NodeError as failure:
                output.end(None, str(failure))

        def take(event: ExecEvent) -> bool:
            output = outputs[event.node]
            if event.kind in ("stdout", "stderr"):
                output.keep(event.kind, event.value)
            elif event.kind == "done":
                output.end(event.value)
            elif event.kind != "unserved":
                is_late = event.kind == "timeout"
                output.end(None, f"timed out after {timeout_s:g}s" if is_late else event.value)
            return event.kind != "unserved"

        if self._exec_client and nodes and len(os.fsencode(script)) < MAX_VARIABLE_BYTES:
            envs = {node.name: environment(node) for node in nodes}
            common = dict(envs[nodes[0].name])
            own = {name: dict(env.items() - common.items()) for name, env in envs.items()}
            window = max(LEAST_WINDOW_BYTES, WINDOWS_BYTES // len(nodes))
            request = self._request(RunCommand(script, common, window), nodes, START_S, timeout_s)
            request.env = own
            self._send(request, nodes, take, run_on)
        else:
            self.each(nodes, run_on)
        return [output.result for output in outputs.values() if output.result]

    def inspect_one(self, node: Node, addresses: bool = False) -> Inspection:
        return self.agent(node).call(self._inspection(addresses))

    def inspect(
        self,
        nodes: list[Node],
        addresses: bool = False,
        directly: Callable[[Node], Inspection] | None = None,
    ) -> list[tuple[Node, Inspection | Exception]]:
        """`directly` is for the nodes that no supervisor reaches, in place of `inspect_one`."""
        directly = directly or (lambda node: self.inspect_one(node, addresses))
        results = self.ask_each(nodes, self._inspection(addresses), directly)
        return [
            (node, NodeError(result.error) if result.value is None else result.value)
            for node, result in zip(nodes, results, strict=True)
        ]

    def _inspection(self, addresses: bool) -> InspectNode:
        is_login = self._config.capabilities.queues_jobs
        return InspectNode(self._config.idle, this_process(), addresses, is_login)

    def ask_each(
        self,
        nodes: list[Node],
        call: Call[T] | Call[T | None],
        directly: Callable[[Node], T],
        patience_s: float = PATIENCE_S,
    ) -> list[NodeResult[T]]:
        """Through the resident agents, or `directly` where one gives no result.

        They take `InspectNode`, `ApplyPatch` and `CopySnapshot`, which are safe to repeat.
        """
        if not self._exec_client:
            return self.each(nodes, directly)
        results: dict[str, NodeResult[T]] = {}

        def work(node: Node) -> None:
            try:
                results[node.name] = NodeResult(node.name, directly(node))
            except NodeError as error:
                results[node.name] = NodeResult(node.name, error=str(error))

        def take(event: ExecEvent) -> bool:
            if event.kind == "done" and event.value is not None:
                results[event.node] = NodeResult(
                    event.node, msgspec.convert(event.value, answer_type(type(call)))
                )
            return event.node in results

        answer_s = max(LEAST_ANSWER_S, self._config.timeouts.connect_s / 2)
        self._send(self._request(call, nodes, answer_s, patience_s), nodes, take, work)
        return [results[node.name] for node in nodes]

    def _request(
        self,
        call: RunCommand | AgentRequest,
        nodes: list[Node],
        answer_s: float,
        timeout_s: float | None,
    ) -> ExecRequest:
        request = exec_request(call, {node.name: node.target for node in nodes})
        request.parallel = self._config.ssh.parallel
        request.answer_s, request.timeout_s = answer_s, timeout_s
        return request

    def _send(
        self,
        request: ExecRequest,
        nodes: list[Node],
        take: Callable[[ExecEvent], bool],
        directly: Callable[[Node], None],
    ) -> None:
        """Through the supervisor, and `directly` for each node whose event `take` declines."""
        assert self._exec_client
        by_name = {node.name: node for node in nodes}
        with contextlib.closing(self._exec_client(request)) as client:
            try:
                declined = (by_name[event.node] for event in client.events() if not take(event))
                fan_out(directly, declined, self._config.ssh.parallel)
            except BaseException:
                client.stop()
                raise

    def kill_python(
        self, nodes: list[Node], trials_only: bool, dry_run: bool, grace_s: float, spares: bool
    ) -> list[NodeResult[list[StoppedProcess]]]:
        call = KillPython(trials_only, dry_run, spares, grace_s, this_process())
        return self.each(nodes, lambda node: self.agent(node).call(call, 2 * grace_s + PATIENCE_S))

    def clean(
        self, nodes: list[Node], delete: list[str], grace_s: float = 5
    ) -> list[NodeResult[list[StoppedProcess]]]:
        """Stop all that the cluster started on these nodes, and delete the named folders."""
        patience_s = self._config.timeouts.launch_s

        def delete_behind_links(node: Node) -> list[StoppedProcess]:
            self.agent(node).call(Purge(delete), patience_s)
            return []

        # First on every node: the storage, which they may share, has the only list of those.
        purged = self.each(nodes, delete_behind_links) if delete else []
        if any(result.error for result in purged):
            return purged
        call = Clean(delete, grace_s, this_process())
        return self.each(nodes, lambda node: self.agent(node).call(call, 2 * grace_s + patience_s))


def this_process() -> list[Caller]:
    """This process as an agent would identify it, so that a node that is this machine spares it."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        started = Path("/proc/self/stat").read_text().rpartition(") ")[2].split()[19]
        return [(os.getpid(), f"{boot}/{started}")]
    return []
