"""The context of a cluster whose supervisor may run here or on its first host."""

from __future__ import annotations

import contextlib
from pathlib import Path

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import DamagedStateError
from clustertool.model.node import Node
from clustertool.model.sweeps import SweepRecord
from clustertool.nodes.ship.data_versions import version_of_source
from clustertool.providers.context import Context, OpenBucket, open_pool
from clustertool.providers.save_results import save_results
from clustertool.ssh.logins import Keyring
from clustertool.store.cluster_state import RESULTS_FOLDER, StateFolder
from clustertool.store.origin import project_folder
from clustertool.supervisor.hosting.base import Hosting
from clustertool.supervisor.hosting.here import HostedHere
from clustertool.supervisor.hosting.on_host import HostedOnHost


class HostsContext(Context):
    def __init__(self, config: ClusterConfig, keyring: Keyring, open_bucket: OpenBucket) -> None:
        state, pool = StateFolder.of(config.name), open_pool(config, keyring)
        self.on_master = HostedOnHost(config, state, pool, open_bucket, self._save_tables)
        self.notes: list[str] = []  # for the user, on what was last installed
        here = HostedHere(config, state, keyring, lambda url: version_of_source(open_bucket(url)))
        super().__init__(here, pool)

    @property
    def hosting(self) -> Hosting:
        """As it was launched, whatever the file says. Another command may change that."""
        return self.on_master if self.master else self._here

    @hosting.setter
    def hosting(self, here: Hosting) -> None:
        self._here = here

    @property
    def master(self) -> Node | None:
        """The node on which the supervisor runs, if it does not run here."""
        with contextlib.suppress(DamagedStateError):  # whoever needs the state will say so
            known = self.state.read() if self.config.capabilities.uses_own_logins else None
            return known.hosted_on if known else None
        return None

    def _save_tables(self, asking: SweepRecord) -> None:
        """As `shutdown_when_done` does here. The logs may be large, so they wait for `shutdown`."""
        output = Path(asking.output)
        if not (asking.output and output.parent.is_dir()):  # it came from another machine
            output = Path(project_folder(self.config), RESULTS_FOLDER)
        save_results(self, [], output, warnings=[])
