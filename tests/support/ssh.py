"""An ssh-agent, and commands' output."""

import os
import subprocess

import pytest

from tests.support.helpers import wait_until


def outputs(results):
    return [result.error or result.stdout.strip() for result in results]


@pytest.fixture
def agent(tmp_path_factory):
    socket = tmp_path_factory.mktemp("a") / "s"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as process:
        wait_until(socket.exists)
        yield socket
        process.terminate()


def add_to_agent(socket, key):
    subprocess.run(
        ["ssh-add", "-q", key], env=os.environ | {"SSH_AUTH_SOCK": str(socket)}, check=True
    )
