"""What hosting needs to be told about the node that runs the supervisor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

from msgspec import Struct

from clustertool.errors import InputError
from clustertool.model.node import Node


class ReplicaStatus(Struct, frozen=True):
    is_complete: bool = False  # it holds all that the last master knew
    edits: int = 0  # one that was written to here cannot be brought up to date, only replaced


class MasterLocator(ABC):
    """A provider's part. For a host that is always there, `find` is all that it takes."""

    @abstractmethod
    def find(self) -> Node:
        """Raises a `NotLaunchedError` that says why there is no master."""

    def forget(self) -> None:  # noqa: B027
        """The master that `find` gave has failed, so the next call is to look again."""

    def explain_silence(self) -> str:
        """What to add about a master that cannot be reached. Raises if another is taking over."""
        return ""

    def is_successor(self) -> bool:
        """Whether the master that `find` gave was started by an earlier one, to follow it."""
        return False

    def open_firewall(self) -> bool:
        """Let this machine's address in. True if that changed anything."""
        return False

    def read_secrets(self) -> dict[str, str]:
        return {}

    def write_secrets(self, secrets: Mapping[str, str]) -> None:
        """To where the supervisor reads them when it is given a deployment."""
        if secrets:
            raise InputError("This cluster's master has no place to keep `secrets`.")

    def replica_status(self) -> ReplicaStatus | None:
        """None if this machine has never been bound to a master."""
        return ReplicaStatus()

    def mark_replica_incomplete(self) -> None:  # noqa: B027
        """The master has just answered, so it may learn more than the replica has."""
