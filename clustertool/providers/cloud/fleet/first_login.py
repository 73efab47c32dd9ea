"""From a running instance to one that can be trusted: booted, and with a host key of its own."""

from __future__ import annotations

import logging
import shlex
import threading
import time
from collections.abc import Callable

from clustertool.errors import HostKeyChangedError, LoginError, NodeError
from clustertool.model.ssh_target import Target
from clustertool.nodes.scripts import run_script, script
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.keys import Keys, Route
from clustertool.providers.cloud.terms import Terms
from clustertool.ssh.pool import Pool
from clustertool.util.fanout import interrupt_on

RETRY_S = 1.0
CONSOLE_EVERY_S = 20.0
TAIL_LINES = 15
_FAILED = "clustertool: the boot script failed"
_LOOK = f"""\
outcome=$(cat /run/clustertool-boot 2>/dev/null)
echo "$outcome"
[ "$outcome" != failed ] || as_root tail -n {TAIL_LINES} /var/log/cloud-init-output.log
true"""

log = logging.getLogger(__name__)


class FirstLogin:
    """Tries in a thread of its own, until it is through, has failed or is called off."""

    def __init__(
        self,
        cloud: Cloud,
        pool: Pool,
        keys: Keys,
        route: Route,
        machine: CloudInstance,
        on_end: Callable[[], None],
    ) -> None:
        self.is_through = False
        self.failure = ""
        self.obstacle = "no answer yet"
        self.address = keys.target(machine, route).host
        self.called_off, self.ended = threading.Event(), threading.Event()
        self._cloud, self._pool, self._keys, self._machine = cloud, pool, keys, machine
        self._own = keys.target(machine, route)
        self._booting = keys.target(machine, route, booting=True)
        self._on_end = on_end
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        interrupt_on(self.called_off)
        console_at = time.monotonic() + CONSOLE_EVERY_S
        # Its own key first: one that is past its first login is not taken back to the boot key.
        target = self._own
        while not (self.is_through or self.failure or self.called_off.is_set()):
            try:
                if self._has_booted(target):
                    if target is self._own:
                        self.is_through = True
                        break
                    self._replace_host_key()
                    target = self._own
                    continue
            except LoginError as error:  # until our script has run, the key is the image's
                self.obstacle = (
                    error.summary if isinstance(error, HostKeyChangedError) else str(error)
                )
                target = self._booting
            except NodeError as error:
                self.obstacle = str(error)
            except Exception as error:
                log.exception("%s", self._machine.name)
                self.failure = f"its first login failed: {error!r}"
            if time.monotonic() > console_at:
                console_at = time.monotonic() + CONSOLE_EVERY_S
                if _FAILED in (console := self._cloud.console(self._machine.id)):
                    said = tail(console[: console.rindex(_FAILED)], self._cloud.terms)
                    self.failure = f"its boot failed. The end of its console:\n{said}"
            self.called_off.wait(RETRY_S)
        self._pool.drop(self._booting)
        self.ended.set()
        self._on_end()

    def _has_booted(self, target: Target) -> bool:
        said = run_script(self._pool.link(target), script("system.sh") + _LOOK, "look at its boot")
        outcome, _, rest = said.partition("\n")
        if outcome == "failed":
            self.failure = f"its boot failed. The end of its cloud-init log:\n{rest}".rstrip()
        self.obstacle = "its boot script has not ended"
        return outcome == "ok"

    def _replace_host_key(self) -> None:
        key = self._keys.host_key(self._machine)
        text = script("host_key.sh", new_key=key) + 'install_host_key "$new_key"'
        # printf is built in, so the key is on no command line.
        as_root = f"printf '%s\\n' {shlex.quote(text)} | as_root bash"
        run_script(
            self._pool.link(self._booting), script("system.sh") + as_root, "set its host key"
        )


def tail(console: str, terms: Terms) -> str:
    lines = console.strip().splitlines()[-TAIL_LINES:]
    return "\n".join(lines) or f"({terms.cloud} has none of it yet)"
