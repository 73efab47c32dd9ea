"""Errors whose text is written for the user."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class ClusterToolError(Exception):
    """Something went wrong while working. The command line exits with 1."""

    code = "failed"  # for programs, which must not read the text


class InputError(ClusterToolError):
    """A file, flag or argument is wrong, and nothing was changed. The command line exits with 2."""

    code = "bad_input"


class DamagedStateError(ClusterToolError):
    """A file in the cluster's state folder cannot be read. `attach` is the way back."""

    code = "damaged_state"

    def __init__(self, path: object, fault: object) -> None:
        super().__init__(
            f"{path} is damaged: {fault}. The trials' files are not affected.\n"
            "To rebuild it: fab attach\n"
            "To stop the cluster: fab shutdown"
        )
        self.summary = f"{path} is damaged: {fault}."


class DamagedStoreError(DamagedStateError):
    pass


class NodeError(ClusterToolError):
    """One node failed; the others' results stand."""

    code = "node_failed"


class AgentError(NodeError):
    """The node's agent could not do what it was asked."""

    def __init__(self, text: str, code: str) -> None:
        super().__init__(text)
        self.code = code


class NeedsLaunchError(NodeError):
    """Its text ends by telling the user to run `launch`."""

    code = "needs_launch"


class UnreachableError(NodeError):
    """The node did not answer, which does not mean that it is dead."""

    code = "unreachable"


class LoginError(NodeError):
    """The node answered, but refused our login, or we refused its host key."""

    code = "needs_login"


class HostKeyChangedError(LoginError):
    code = "host_key_changed"

    def __init__(self, summary: str, rest: str) -> None:
        super().__init__(f"{summary} {rest}")
        self.summary = summary


def nearest(wrong: str, choices: list[str]) -> str | None:
    near = difflib.get_close_matches(wrong, choices)
    # Swapped letters are the likeliest slip, and difflib rates them poorly.
    return min(near, key=lambda choice: sorted(choice) != sorted(wrong), default=None)


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    known = list(choices)
    if near := nearest(wrong, known):
        return f"Did you mean `{near}`?"
    if not known:
        return "There are none."
    return "Choose from: " + ", ".join(known[:24]) + (", …" if len(known) > 24 else ".")
