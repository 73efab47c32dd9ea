"""What an operation on many nodes returns for each of them."""

from __future__ import annotations

from typing import Generic, TypeVar

from msgspec import Struct

T = TypeVar("T")


class NodeResult(Struct, Generic[T], frozen=True):
    node: str
    value: T | None = None
    error: str | None = None


class CommandResult(Struct, frozen=True):
    node: str
    exit: int | None  # None if it never ran, or never ended
    stdout_bytes: bytes
    stderr_bytes: bytes
    error: str | None = None
    truncated: bool = False  # only the end of the output was kept

    @property
    def ok(self) -> bool:
        return self.exit == 0

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class StoppedProcess(Struct, frozen=True):
    pid: int
    user: str
    command: str
    fate: str  # terminated, killed, survived, spared or "would be stopped"
    attempt: str = ""
    kind: str = ""  # of one that is spared: what it is, such as "notebook kernel"
    gpus: tuple[int, ...] = ()  # that a spared one holds


def problem_of(result: NodeResult[list[StoppedProcess]]) -> str | None:
    survivors = [str(process.pid) for process in result.value or () if process.fate == "survived"]
    return result.error or (f"survived KILL: pid {', '.join(survivors)}" if survivors else None)


class Mount(Struct, frozen=True):
    was_mounted: bool
    hides_files: bool  # they lie under the mount point, untouched


class Shipped(Struct, frozen=True):
    files: int
    bytes: int
    removed: int
