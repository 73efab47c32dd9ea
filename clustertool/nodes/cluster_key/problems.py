"""Why a master cannot log in to a node, and the fix. No I/O."""

from __future__ import annotations

import shlex

from clustertool.errors import LoginError, NodeError, UnreachableError
from clustertool.model.check import FAILED, Check
from clustertool.nodes.cluster_key.lines import KeysFile
from clustertool.nodes.cluster_key.probe import Probe

NAME = "reach"
_OR_HERE = "or set `supervisor: here`."


def no_route(probes: list[Probe], keys_file: KeysFile) -> Check:
    refusal = next((probe for probe in probes if probe.is_refused), None)
    if not refusal:
        tried = "; ".join(f"{p.route.host} port {p.route.port}: {_reason(p)}" for p in probes)
        fix = (
            "Open its SSH port to the master, which cannot use your ProxyJump or VPN. "
            f"Or put first under `hosts` one that reaches all the others, {_OR_HERE}"
        )
        return Check(NAME, FAILED, f"the master cannot reach it ({tried})", fix)
    fix = (
        "Its sshd may ignore ~/.ssh/authorized_keys, ask for a second factor or limit where logins "
        f"come from. Ask its administrator to accept keys from the master, {_OR_HERE}"
    )
    if keys_file.open_to_others:
        command = shlex.join(["chmod", "go-w", *keys_file.open_to_others])
        fix = f"sshd ignores keys that others can change. There, run: {command}\nOtherwise: {fix}"
    methods = refusal.complaint.partition("Permission denied (")[2].partition(")")[0]
    return Check(NAME, FAILED, f"it refuses the master's key (it asks for: {methods})", fix)


def not_authorized(error: NodeError) -> Check:
    """It failed over the user's own connection."""
    fix = f"Run `fab launch` once that is fixed, {_OR_HERE}"
    if isinstance(error, UnreachableError | LoginError):
        fix = "Once `ssh` reaches it from this machine, run: fab launch"
    return Check(NAME, FAILED, f"the master's key could not be put there: {error}", fix)


def out_of_date(probe: Probe | None, source: str) -> Check:
    """The master could log in, but not as the last launch left things."""
    if not probe:
        detail = "the master has no route to it yet"
    elif probe.route.source != source:
        detail = f"the master's address has changed, from {probe.route.source} to {source}"
    else:
        detail = f"the master can no longer log in: {_reason(probe)}"
    return Check(NAME, FAILED, detail, "Run: fab launch")


def _reason(probe: Probe) -> str:
    if probe.source:
        return "another machine answers"
    if "Host key verification failed" in probe.complaint:
        return "not the host key that you verified"
    return (
        probe.complaint.rpartition(": ")[2].rstrip(".")
        if probe.complaint.startswith("ssh: ")
        else probe.complaint
    )
