"""One line of `doctor`."""

from __future__ import annotations

from msgspec import Struct

OK, WARNING, FAILED = "ok", "warning", "failed"


class Check(Struct, frozen=True):
    name: str
    result: str  # ok, warning or failed
    detail: str
    fix: str = ""  # empty if all is well, or if `detail` says it
