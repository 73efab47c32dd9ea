"""The cluster's own SSH key, and the host keys that follow from it.

Each host key is derived from the cluster's key, so whoever may log in also knows it before the
first login, and no list of keys has to travel. An instance boots with a key that belongs to its
launch request. That one can be read in the user data, so the first login replaces it with a key
that belongs to the instance id.
"""

from __future__ import annotations

import hmac
from pathlib import Path

from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Struct

from clustertool.model.ssh_target import Target
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.util.files import write_atomically


def new_key() -> str:
    return _private_text(Ed25519PrivateKey.generate())


class Keys:
    def __init__(self, folder: Path, private_text: str | None = None) -> None:
        """Without `private_text`, the key that was last kept in `folder`."""
        self._folder = folder
        self._file = folder / "key"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if private_text and not (self._file.exists() and self._file.read_text() == private_text):
            write_atomically(self._file, private_text.encode(), mode=0o600)
        key = formats.load_ssh_private_key(self._file.read_bytes(), None)
        assert isinstance(key, Ed25519PrivateKey)
        self._secret = key.private_bytes_raw()
        self.public = _public_text(key)

    @staticmethod
    def are_in(folder: Path) -> bool:
        return (folder / "key").exists()

    @property
    def signing_key(self) -> Ed25519PrivateKey:
        return self._derived("backup")

    def boot_key(self, token: str) -> str:
        return _private_text(self._derived(f"boot {token}"))

    def host_key(self, machine: CloudInstance) -> str:
        return _private_text(self._derived(f"host {machine.id}"))

    def target(self, machine: CloudInstance, route: Route, booting: bool = False) -> Target:
        """Only a `booting` target accepts the key from the user data."""
        purposes = [f"host {machine.id}", *[f"boot {machine.token}"] * booting]
        known_hosts = self._folder / f"{machine.id}{'.boot' * booting}"
        if not known_hosts.exists():
            lines = (f"{machine.id} {_public_text(self._derived(p))}\n" for p in purposes)
            write_atomically(known_hosts, "".join(lines).encode())
        return Target(
            machine.private if route.is_private else machine.public or machine.private,
            machine.user,
            key=str(self._file),
            config=route.ssh_config,
            jump=route.bastion,
            known_hosts=str(known_hosts),
            host_key_alias=machine.id,
        )

    def _derived(self, purpose: str) -> Ed25519PrivateKey:
        seed = hmac.digest(self._secret, purpose.encode(), "sha256")
        return Ed25519PrivateKey.from_private_bytes(seed)


class Route(Struct, frozen=True):
    """How instances are reached from here."""

    is_private: bool
    bastion: str | None = None
    ssh_config: str | None = None


INSIDE = Route(is_private=True)


def _private_text(key: Ed25519PrivateKey) -> str:
    form = (formats.Encoding.PEM, formats.PrivateFormat.OpenSSH, formats.NoEncryption())
    return key.private_bytes(*form).decode()


def _public_text(key: Ed25519PrivateKey) -> str:
    form = (formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    return key.public_key().public_bytes(*form).decode()
