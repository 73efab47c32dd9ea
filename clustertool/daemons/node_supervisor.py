"""The supervisor's process on one of the user's own hosts. A watchdog keeps it running."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NoReturn

from clustertool.config.cluster_file import Timeouts
from clustertool.errors import DamagedStoreError, NodeError
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.store import schema
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.hosting.own_shutdown import clean_up
from clustertool.supervisor.hosting.secrets_file import SecretsFile
from clustertool.supervisor.hosting.service import NodeService, OnDone, Request
from clustertool.supervisor.hosting.store_transfer import RESTORED
from clustertool.supervisor.loop import Supervisor
from clustertool.supervisor.protocol import Envelope
from clustertool.supervisor.server import listen, set_up_process


def main(state: StateFolder) -> None:
    set_up_process()
    label = state.path.parent.name

    def make_loop(on_done: OnDone) -> Supervisor:
        schema.check_not_lost(state.store)
        # The loop gives it the deployment's time-outs before it connects.
        pool = Pool(Keyring(cluster=label), Timeouts().connect_s, Timeouts().silence_s)
        is_restored = (state.path / RESTORED).exists()
        return Supervisor(state, _no_bucket, is_restored=is_restored, on_done=on_done, pool=pool)

    service = NodeService(state, SecretsFile(label), make_loop)
    listen(state.path / "socket", Envelope[Request], service.answer, service.dispatch)
    try:
        with schema.explained(state.store):
            service.run()
    except DamagedStoreError as error:
        # The next one then waits for a store, and `launch` gives it the replica.
        sys.exit(f"{error.summary} It is kept as {schema.set_aside(state.store)}")
    clean_up(state)


def _no_bucket(url: str) -> NoReturn:
    raise NodeError(f"{url} is read on the user's machine. Run: fab launch")


if __name__ == "__main__":
    main(StateFolder(Path(sys.argv[1])))
