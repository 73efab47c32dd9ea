"""The supervisor's process, where `fab` ran.

It can be killed at any instant, so it needs no orderly exit.
"""

from __future__ import annotations

import functools
import sys
from pathlib import Path

from clustertool.daemons.auto_shutdown import start_auto_shutdown
from clustertool.errors import ClusterToolError
from clustertool.providers import open_bucket
from clustertool.store.cluster_state import StateFolder
from clustertool.store.schema import check_not_lost, explained
from clustertool.supervisor.client import supervisor_daemon
from clustertool.supervisor.loop import Supervisor
from clustertool.supervisor.protocol import Envelope, Request
from clustertool.supervisor.server import listen, set_up_process


def main(state: StateFolder) -> None:
    daemon = supervisor_daemon(state)
    daemon.become()
    set_up_process()
    check_not_lost(state.store)
    with explained(state.store):
        supervisor = Supervisor(
            state, open_bucket, on_done=functools.partial(start_auto_shutdown, state)
        )
        listen(state.socket, Envelope[Request], supervisor.handle, supervisor.dispatch)
        daemon.announce_ready()
        supervisor.run(should_end=daemon.is_orphaned)


if __name__ == "__main__":
    try:
        main(StateFolder(Path(sys.argv[1])))
    except ClusterToolError as error:
        sys.exit(str(error))
