"""From a running instance to one that can be trusted: booted, and with a host key of its own."""

from __future__ import annotations

import shlex

from msgspec.structs import replace

from clustertool.errors import HostKeyChangedError, LoginError, NodeError
from clustertool.nodes.scripts import run_script, script
from clustertool.providers.cloud.fleet.actions import FirstLogin
from clustertool.providers.cloud.fleet.health import TAIL_LINES
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.keys import Keys, Route
from clustertool.ssh.link import Link
from clustertool.ssh.pool import Pool

_LOOK = f"""\
outcome=$(cat /run/clustertool-boot 2>/dev/null)
echo "$outcome"
[ "$outcome" != failed ] || as_root tail -n {TAIL_LINES} /var/log/cloud-init-output.log
true"""


def try_login(
    pool: Pool, keys: Keys, route: Route, machine: CloudInstance, needs_boot_key: bool
) -> FirstLogin:
    """Its own key first: one that is past its first login is not taken back to the boot key."""
    booting, takes_boot_key = keys.target(machine, route, booting=True), needs_boot_key
    try:
        if takes_boot_key:
            login = _look_at_boot(pool.link(booting))
            if login.is_through:
                _replace_host_key(pool.link(booting), keys.host_key(machine))
                takes_boot_key = False
        if not takes_boot_key:
            login = _look_at_boot(pool.link(keys.target(machine, route)))
    except LoginError as error:
        if not needs_boot_key:
            return try_login(pool, keys, route, machine, needs_boot_key=True)
        # Until our script has run, the key is the image's.
        obstacle = error.summary if isinstance(error, HostKeyChangedError) else str(error)
        return FirstLogin(obstacle=obstacle, needs_boot_key=True)
    except NodeError as error:
        login = FirstLogin(obstacle=str(error))
    if login.failure or not takes_boot_key:
        pool.drop(booting)
    return replace(login, needs_boot_key=takes_boot_key)


def _look_at_boot(link: Link) -> FirstLogin:
    said = run_script(link, script("system.sh") + _LOOK, "look at its boot")
    outcome, _, rest = said.partition("\n")
    if outcome == "failed":
        return FirstLogin(
            failure=f"its boot failed. The end of its cloud-init log:\n{rest}".rstrip()
        )
    return FirstLogin(is_through=outcome == "ok", obstacle="its boot script has not ended")


def _replace_host_key(link: Link, key: str) -> None:
    text = script("host_key.sh", new_key=key) + 'install_host_key "$new_key"'
    # printf is built in, so the key is on no command line.
    as_root = f"printf '%s\\n' {shlex.quote(text)} | as_root bash"
    run_script(link, script("system.sh") + as_root, "set its host key")
