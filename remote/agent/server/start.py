"""How the resident agent starts on a node, in place of any earlier one."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
from typing import TYPE_CHECKING

from .. import AgentError
from ..attempt.records import all_records
from ..files import make_private, read_json, send_message, write_json
from ..node.origins import record_origin, refuse_a_second
from ..processes.table import boot_id, identity, is_alive
from ..scope import Scope
from ..spot_notice import endpoint_in, notice_of
from .loop import AgentServer

if TYPE_CHECKING:
    from ..protocol import Serve

HAND_OVER_S = 1.0


def serve(scope: Scope, request: Serve) -> None:
    origin, metadata = request["origin"], request["metadata"]
    if origin:
        refuse_a_second(scope, origin)
        record_origin(scope, origin)
    _admit(scope, request["generation"])
    _replace_earlier_agent(scope)
    tickets = {record.key: record.ticket() for record in all_records(scope)}
    machine = (socket.gethostname(), boot_id())
    notice = "" if metadata is None else notice_of(scope)
    send_message({"tickets": tickets, "machine": machine, "notice": notice})
    if request["slurm_poll_s"]:
        from .slurm import SlurmAgentServer

        agent: AgentServer = SlurmAgentServer(scope, request["slurm_poll_s"])
    else:
        agent = AgentServer(scope)
    if request["storage"]:
        agent.watch_storage(request["storage"], request["hung_s"])
    if endpoint := metadata is not None and endpoint_in({**os.environ, **metadata}):
        agent.watch_notices(endpoint)
    agent.run()


def _admit(scope: Scope, generation: int) -> None:
    make_private(scope.folder)
    highest = read_json(scope.folder / "generation") or 0
    if generation < highest:
        raise AgentError(f"it works for a newer master (generation {highest}, not {generation})")
    if generation > highest:
        write_json(scope.folder / "generation", generation)


def _replace_earlier_agent(scope: Scope) -> None:
    """An agent whose connection was cut without a word would wait for ever."""
    earlier = read_json(scope.folder / "agent")
    for number in (signal.SIGTERM, signal.SIGKILL):  # on the first, it lets its commands go on
        if earlier and is_alive(**earlier):
            with contextlib.suppress(ProcessLookupError):
                os.kill(earlier["pid"], number)
            give_up = time.monotonic() + HAND_OVER_S
            while is_alive(**earlier) and time.monotonic() < give_up:
                time.sleep(0.005)
    with contextlib.suppress(OSError):
        write_json(scope.folder / "agent", identity(os.getpid()))
