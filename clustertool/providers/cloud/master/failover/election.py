"""Which of several masters may act. No I/O, no clock."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from clustertool.providers.cloud.instance import CloudInstance

NOTICE_S = 135.0  # a notice gives two minutes


class Election(Struct, frozen=True):
    obstacle: str = ""  # why it may not act yet
    to_end: tuple[str, ...] = ()


def precedence(master: CloudInstance) -> tuple[int, str]:
    """The least wins. It is the same for every observer, whatever they have seen before."""
    return -master.generation, master.id


def masters_in(machines: Iterable[CloudInstance]) -> tuple[CloudInstance, ...]:
    """Those that could still act, the winner first. One that is shutting down can."""
    masters = (m for m in machines if not m.rank and m.state != "terminated")
    return tuple(sorted(masters, key=precedence))


def next_generation(last: int, machines: Iterable[CloudInstance]) -> int:
    return max([last, *(machine.generation for machine in machines)]) + 1


def is_handing_over(loser: CloudInstance, winner: CloudInstance, now: float) -> bool:
    """The rest of its notice is its own, for its trials to save and for its last backup."""
    is_older = loser.generation < winner.generation
    return bool(winner.succeeds) and is_older and now < winner.launched + NOTICE_S


def elect(me: CloudInstance, machines: Iterable[CloudInstance], now: float) -> Election:
    """For a master that has not acted yet. One that has goes on until the winner ends it."""
    others = [master for master in masters_in(machines) if master.id != me.id]
    if better := [m for m in others if m.is_live and precedence(m) < precedence(me)]:
        return Election(f"{better[0].id} is to be the master instead")
    if not others:
        return Election()
    spared = {m.id for m in others if m.is_ending or (m.is_live and is_handing_over(m, me, now))}
    return Election(
        f"it waits for the end of {', '.join(m.id for m in others)}",
        tuple(m.id for m in others if m.id not in spared),
    )
