"""The supervisor's process on a cloud's master. systemd starts it, and starts it again."""

from __future__ import annotations

import sys
from pathlib import Path

from clustertool.errors import ClusterToolError
from clustertool.providers import open_bucket, provider_class
from clustertool.providers.cloud.master.service import MasterService
from clustertool.providers.cloud.provider import CloudProvider
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.server import set_up_process


def main(provider_name: str, state: StateFolder) -> None:
    set_up_process()
    provider = provider_class(provider_name)
    assert issubclass(provider, CloudProvider)
    MasterService(state, provider.cloud_type, open_bucket).run()


if __name__ == "__main__":
    try:
        main(sys.argv[1], StateFolder(Path(sys.argv[2])))
    except ClusterToolError as error:
        sys.exit(str(error))
