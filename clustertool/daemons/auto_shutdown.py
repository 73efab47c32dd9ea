"""`shutdown_when_done` where the supervisor runs beside `fab`.

It is a process of its own, since a shutdown ends the supervisor. The logins come on standard input.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import msgspec

from clustertool.errors import ClusterToolError
from clustertool.ssh.logins import Credentials, Keyring
from clustertool.store.cluster_state import StateFolder
from clustertool.store.origin import project_folder


def start_auto_shutdown(state: StateFolder, credentials: Credentials, output: str) -> None:
    subprocess.run(
        [sys.executable, "-m", __name__, str(state.path), output, os.getcwd()],
        cwd=Path(__file__).parents[2],  # so that it imports this very package
        input=msgspec.json.encode(credentials),
        start_new_session=True,
    )


def main(state: StateFolder, output: Path) -> None:
    from clustertool.providers import provider_for
    from clustertool.providers.hosts.provider import HostsProvider

    keyring = Keyring()
    keyring.refresh(msgspec.json.decode(sys.stdin.buffer.read(), type=Credentials))
    deployment = state.read()
    if not deployment or os.fork():
        return
    if not output.parent.is_dir():  # the project has moved since the sweep was submitted
        output = Path(project_folder(deployment.config), output.name)
    try:
        provider = provider_for(deployment.config, keyring)
        assert isinstance(provider, HostsProvider)
        report = provider.shut_down(False, [], output, only_if_done=True)
    except ClusterToolError as error:
        sys.exit(f"shutdown_when_done: {error}")
    for problem in [*report.warnings, *map(": ".join, report.leftovers.items())]:
        print(f"shutdown_when_done: {problem}", file=sys.stderr)


if __name__ == "__main__":
    os.chdir(sys.argv[3])
    os.environ["CLUSTERTOOL_HOME"] = str(Path(sys.argv[1]).parents[1])
    main(StateFolder(Path(sys.argv[1])), Path(sys.argv[2]))
