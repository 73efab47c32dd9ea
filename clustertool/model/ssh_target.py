"""A host as `ssh` is told of it: name, user, port, key and jump host."""

from __future__ import annotations

import os
import re
import shlex

from msgspec import Struct

from clustertool.errors import LoginError


class Target(Struct, frozen=True):
    host: str
    user: str | None = None
    port: int | None = None
    key: str | None = None
    config: str | None = None
    jump: str | None = None
    # For nodes that we create: their keys are known in advance and belong to a name of ours,
    # not to an address that may be recycled. The user's configuration is then not read.
    known_hosts: str | None = None
    host_key_alias: str | None = None

    def is_same_host(self, other: Target) -> bool:
        """A node of ours has one name for its key, by whichever address it is reached."""
        return self == other or bool(
            self.host_key_alias and self.host_key_alias == other.host_key_alias
        )

    def arguments(self) -> list[str]:
        """The options that make `ssh` mean this target."""
        config = os.devnull if self.known_hosts else self.config
        options = {"-F": config, "-l": self.user, "-p": self.port, "-i": self.key}
        words = [word for flag, v in options.items() if v for word in (flag, str(v))]
        if self.known_hosts and (bastion := self.bastion(self.jump)):
            # -J would reach the bastion without the user's configuration too.
            hop = shlex.join(bastion.arguments()).replace("%", "%%")
            words += ["-o", f"ProxyCommand=ssh {hop} -W %h:%p -- {shlex.quote(bastion.host)}"]
        elif self.jump:
            words += ["-J", self.jump]
        if self.known_hosts:
            words += ["-o", f'UserKnownHostsFile="{self.known_hosts}"']
            words += ["-o", f"HostKeyAlias={self.host_key_alias}"]
            words += ["-o", "StrictHostKeyChecking=yes", "-o", "IdentitiesOnly=yes"]
        return words

    def bastion(self, jumps: str | None) -> Target | None:
        """The last hop of a ProxyJump; the hops before it are that one's own ProxyJump."""
        if not jumps:
            return None
        earlier, _, last = jumps.rpartition(",")
        match = re.fullmatch(r"(?:ssh://)?(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::(\d+))?", last)
        if not match:
            raise LoginError(f"cannot read `ProxyJump {jumps}` in the SSH configuration")
        user, bracketed, host, port = match.groups()
        return Target(
            bracketed or host,
            user,
            int(port) if port else None,
            config=self.config,
            jump=earlier or None,
        )
