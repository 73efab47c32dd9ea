"""Run a command beside a Ray cluster of its own."""

from __future__ import annotations

import shlex

from .meeting import Meeting
from .scope import ENGINE, PART, PROGRAM


def wrap(script: str, meeting: Meeting) -> str:
    head = f"{meeting.addresses[0]}:{meeting.port}"
    start = f"{PART}={ENGINE} ray start --node-ip-address {meeting.address}"
    if meeting.rank:
        return f"{start} --address {head} --block"
    driver = f"RAY_ADDRESS={head} {PART}={PROGRAM} bash --noprofile --norc -c {shlex.quote(script)}"
    return f"{start} --head --port {meeting.port} && {driver}"
