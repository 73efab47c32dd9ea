"""The supervisor's process on a node that no cloud manages. systemd keeps it running."""

from __future__ import annotations

import functools
import sys
from pathlib import Path

from clustertool.providers import bucket_version, open_bucket
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.hosting.service import NodeService, Request
from clustertool.supervisor.loop import Supervisor
from clustertool.supervisor.protocol import Envelope
from clustertool.supervisor.server import listen, set_up_process


def main(state: StateFolder) -> None:
    set_up_process()
    service = NodeService(state, functools.partial(Supervisor, state, open_bucket), bucket_version)
    listen(state.socket, Envelope[Request], service.answer, service.dispatch)
    service.run()


if __name__ == "__main__":
    main(StateFolder(Path(sys.argv[1])))
