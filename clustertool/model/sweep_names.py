"""Which version of a sweep a name such as `b`, `b@1` or `b-2` means."""

from __future__ import annotations

from clustertool.model.sweeps import SweepRecord


def versions_of(family: str, known: list[SweepRecord]) -> list[SweepRecord]:
    """The first one first."""
    versions = (sweep for sweep in known if sweep.family == family)
    return sorted(versions, key=lambda sweep: (len(sweep.name), sweep.name))


def find_sweep(name: str, known: list[SweepRecord]) -> SweepRecord | None:
    """`b` is the version that was submitted last, `b@1` the first, and `b-2` the one so named."""
    family, at, number = name.partition("@")
    versions = versions_of(family, known)
    if at:
        return {str(place): sweep for place, sweep in enumerate(versions, 1)}.get(number)
    numbered = (sweep for sweep in known if sweep.name == name and sweep.family != name)
    return next(numbered, None) or max(versions, key=lambda sweep: sweep.submitted, default=None)


def address_of(name: str, known: list[SweepRecord]) -> str:
    """What `--name` must be to mean the sweep that is stored under this name, and no other."""
    versions = versions_of(name, known)
    return f"{name}@1" if versions[1:] and versions[0].name == name else name
