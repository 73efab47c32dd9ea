"""Keys, agents and passwords. Only a keyring that was given a way to ask ever prompts."""

from __future__ import annotations

import base64
import contextlib
import io
import os
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from msgspec import Struct
from paramiko.agent import AgentSSH

from clustertool.errors import LoginError
from clustertool.ssh.certificates import SUFFIX, is_for, read_certificates, with_certificates
from clustertool.ssh.penalties import penalises
from clustertool.ssh.settings import Settings
from clustertool.util.trace import hide_secrets_of

AGENT_TIMEOUT_S = 60  # an agent may ask the user to confirm
PROMPT_TRIES = 3

Ask = Callable[[str], str]


class Credentials(Struct):
    """What a foreground process hands to the supervisor. It is never written to disk."""

    agent_socket: str = ""
    passphrases: dict[str, str] = {}  # by key file
    passwords: dict[str, str] = {}  # by account


class RefusedError(LoginError):
    def __init__(
        self, message: str, takes_password: bool = False, openssh_may_help: bool = False
    ) -> None:
        super().__init__(message)
        self.openssh_may_help = openssh_may_help
        self.takes_password = takes_password


class Keyring:
    def __init__(self, ask: Ask | None = None, cluster: str = "") -> None:
        """`cluster` is a label. On that cluster's master, its key and routes are the only ones."""
        self.cluster = cluster
        self.credentials = Credentials("" if cluster else os.environ.get("SSH_AUTH_SOCK", ""))
        self.secrets: dict[str, str] = {}  # the cluster file's, for the nodes' programs
        self._ask = ask
        self._lock = threading.Lock()  # one prompt at a time, and one for all hosts
        self._keys: dict[tuple[str, int], paramiko.PKey] = {}
        self._prompts: dict[str, int] = {}
        hide_secrets_of(self)

    def secret_values(self) -> list[str]:
        held = (self.secrets, self.credentials.passphrases, self.credentials.passwords)
        return [value for values in held for value in list(values.values())]

    @property
    def can_ask(self) -> bool:
        return self._ask is not None

    def refresh(self, newer: Credentials) -> None:
        self.credentials.agent_socket = newer.agent_socket or self.credentials.agent_socket
        self.credentials.passphrases |= newer.passphrases
        self.credentials.passwords |= newer.passwords

    def key(self, file: str, may_ask: bool) -> paramiko.PKey | None:
        """None if the file is missing, locked or of a kind that only OpenSSH reads."""
        with self._lock:
            try:
                version = (file, os.stat(file).st_mtime_ns)
                while version not in self._keys:
                    try:
                        self._keys[version] = _load_key(
                            file, self.credentials.passphrases.get(file)
                        )
                    except paramiko.PasswordRequiredException:
                        answer = may_ask and self._prompt(f"Passphrase for {file}: ")
                        if not answer:
                            return None
                        self.credentials.passphrases[file] = answer
            except (OSError, ValueError, UnsupportedAlgorithm, paramiko.SSHException):
                return None
            return self._keys[version]

    def replace_password(self, account: str, refused: str | None) -> bool:
        """Ask for the account's password, unless another host's login has just done so."""
        with self._lock:
            if self.credentials.passwords.get(account) != refused:
                return True
            answer = self._prompt(f"Password for {account}: ")
            if answer:
                self.credentials.passwords[account] = answer
            return bool(answer)

    def _prompt(self, question: str) -> str:
        asked = self._prompts.get(question, 0)
        answer = self._ask(question) if self._ask and asked < PROMPT_TRIES else ""
        self._prompts[question] = asked + 1 if answer else PROMPT_TRIES
        return answer


class Login:
    """paramiko's `auth_strategy`. It offers the agent's keys and key files, then a password."""

    def __init__(
        self, settings: Settings, keyring: Keyring, account: str, may_try_openssh: bool
    ) -> None:
        self._settings = settings
        self._keyring = keyring
        self._account = account
        self._may_try_openssh = may_try_openssh
        self.password = keyring.credentials.passwords.get(account)
        self._unusable: list[str] = []

    def authenticate(self, transport: paramiko.Transport) -> None:
        methods = self._offer_keys(transport)
        if transport.is_authenticated():
            return
        with contextlib.suppress(paramiko.SSHException, EOFError):
            if methods == ["publickey"] and self.password:
                methods = ["password"]  # without asking, which would use up one of our few tries
            elif methods == ["publickey"] and transport.is_active():
                try:
                    transport.auth_none(self._settings.user)
                except paramiko.BadAuthenticationType as refusal:
                    methods = refusal.allowed_types
        takes_password = bool({"password", "keyboard-interactive"} & set(methods))
        # A second failure would double the penalty, so there must be something left to try.
        openssh_may_help = self._may_try_openssh and bool(
            not (penalises(transport.remote_version) and transport.is_active())
            or self._unusable
            or set(self._settings.other_methods) & set(methods)
        )
        if takes_password:
            self._offer_passwords(transport, may_ask=not openssh_may_help)
        if not transport.is_authenticated():
            raise RefusedError(self._refusal(), takes_password, openssh_may_help)

    def _offer_keys(self, transport: paramiko.Transport) -> list[str]:
        """Returns the methods that the server takes, as far as that has shown."""
        certificates = read_certificates(self._settings)
        with contextlib.closing(_Agent(self._agent_socket())) as agent:
            for key in self._keys(agent):
                for offer in with_certificates(key, certificates):
                    try:
                        return transport.auth_publickey(self._settings.user, offer)
                    except paramiko.BadAuthenticationType as refusal:
                        return refusal.allowed_types
                    except (paramiko.SSHException, EOFError):
                        if not transport.is_active():
                            return ["publickey"]
        return ["publickey"]

    def _offer_passwords(self, transport: paramiko.Transport, may_ask: bool) -> None:
        """Within this connection, since one that ends without a login is penalised."""
        while transport.is_active():
            if self.password:
                with contextlib.suppress(paramiko.SSHException, EOFError):
                    transport.auth_password(self._settings.user, self.password)
            if transport.is_authenticated() or not (may_ask and transport.is_active()):
                return
            if not self._keyring.replace_password(self._account, self.password):
                return
            if transport.is_active():  # else the next connection offers it
                self.password = self._keyring.credentials.passwords.get(self._account)

    def _agent_socket(self) -> str:
        chosen = self._settings.agent
        return self._keyring.credentials.agent_socket if chosen is None else chosen

    def _keys(self, agent: _Agent) -> Iterator[paramiko.PKey]:
        files = self._settings.identity_files
        public = {file: _public_half(file) for file in files}
        held = {base64.b64encode(key.blob).decode(): key for key in agent.get_keys()}
        certified = [
            half
            for half, key in held.items()
            if key.name.endswith(SUFFIX)
            and any(is_for(key.blob, base64.b64decode(own)) for own in public.values())
        ]
        named = dict.fromkeys([*certified, *public.values()])
        yield from (held[half] for half in named if half in held)
        # Keys named in the configuration go before the agent's others: a server allows few tries.
        files = tuple(file for file in files if public[file] not in held and os.path.exists(file))
        unlocked = {file: self._keyring.key(file, may_ask=False) for file in files}
        yield from filter(None, unlocked.values())
        if not self._settings.identities_only:
            yield from (key for half, key in held.items() if half not in named)
        for file in [file for file in files if not unlocked[file]]:
            if key := self._keyring.key(file, may_ask=True):
                yield key
            else:
                self._unusable.append(file)

    def _refusal(self) -> str:
        target = self._settings.target
        advice = f"Check that `ssh {target.host}` works without a prompt"
        if self._unusable:
            advice = f"{self._unusable[0]} is locked or unreadable: ssh-add it, or use a terminal"
        return f"needs login: {self._settings.user} was refused. {advice}"


class _Agent(AgentSSH):
    """paramiko's own agent class takes its socket only from the environment."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(AGENT_TIMEOUT_S)
        if path:
            with contextlib.suppress(OSError, paramiko.SSHException):
                self._socket.connect(path)
                self._connect(self._socket)  # type: ignore[attr-defined]

    def close(self) -> None:
        self._socket.close()


def _public_half(file: str) -> str:
    with contextlib.suppress(OSError, IndexError, ValueError):
        half = Path(file.removesuffix(".pub") + ".pub").read_text().split()[1]
        return base64.b64encode(base64.b64decode(half)).decode()  # which fails if it is no key
    return ""


def _load_key(file: str, passphrase: str | None) -> paramiko.PKey:
    """Through cryptography, which also reads the PKCS#8 files that paramiko cannot."""
    data = Path(file).read_bytes()
    is_openssh = b"BEGIN OPENSSH PRIVATE KEY" in data
    load = serialization.load_ssh_private_key if is_openssh else serialization.load_pem_private_key
    try:
        key = load(data, passphrase.encode() if passphrase else None)
    except (TypeError, ValueError) as error:
        if passphrase or "password" in str(error).lower():
            raise paramiko.PasswordRequiredException(file) from None
        raise ValueError(file) from None
    text = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.OpenSSH,
        serialization.NoEncryption(),
    ).decode()
    public = key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    for kind in paramiko.key_classes:
        if public.split()[0].decode() in kind.identifiers():
            return kind.from_private_key(io.StringIO(text))
    raise ValueError(file)
