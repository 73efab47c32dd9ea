"""Tell of a shutdown that the user has asked for."""

from __future__ import annotations

import time

from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting.base import Hosting
from clustertool.supervisor.notify.events import shutdown_events
from clustertool.util.deadline import attempt
from clustertool.util.progress import progress

LIMIT_S = 6.0
POLL_S = 0.2


def announce_shutdown(hosting: Hosting) -> None:
    """And wait a moment for the last messages to go out. Whatever fails, it only returns."""
    give_up = time.monotonic() + LIMIT_S
    request = r.Announce(shutdown_events("fab shutdown was run", time.time()))

    def announce() -> None:
        # As it was launched: a supervisor of the first release would not know the request.
        known = hosting.state.read()
        if known and known.launched and known.config.notify.names:
            progress.begin("sending the last messages")
            while time.monotonic() < give_up and hosting.client.ask(request):
                time.sleep(POLL_S)

    attempt(LIMIT_S, announce)
