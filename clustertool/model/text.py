"""Small pieces of text. What came from a user or a node stays text: no escape codes."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clustertool.model.space import Value


_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def indented(text: str, last_lines: int = 20) -> str:
    """Lines of a log, without their colours."""
    lines = _COLOUR.sub("", text).expandtabs().splitlines()[-last_lines:]
    return "\n".join(f"  {plain(line)}" for line in lines)


def log_text(text: str) -> str:
    """A log as a terminal leaves it: no colours, and only the last drawing of a progress bar."""
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in _COLOUR.sub("", text).split("\n"))
    return "\n".join(plain(line.expandtabs()) for line in lines).rstrip()


def problem(node: str, text: str) -> str:
    return f"{node}: {paragraph(text)}"


def paragraph(text: str) -> str:
    first, _, rest = text.partition("\n")
    return f"{plain(first)}\n{indented(rest)}".rstrip()


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}"


def short(value: float) -> str:
    """Four digits, but a count such as a step is never rounded."""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e10 else f"{value:.4g}"


def value_text(value: Value) -> str:
    """As it was written, unless that is a drawn number's 17 digits."""
    is_long = isinstance(value.typed, float) and len(value.text) > 10
    return f"{value.typed:.4g}" if is_long else value.text


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m".removesuffix("00m")
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def dollars(amount: float | None) -> str:
    """To the cent, and finer under a dollar, where prices by the hour are."""
    if amount is None:
        return "unknown"
    return f"${amount:,.2f}" if amount >= 1 or round(amount, 2) == amount else f"${amount:.3f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000 or unit == "GB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def without_numbers(line: str) -> str:
    """Without the numbers and trial ids that set two reports of one error apart."""
    return re.sub(r"[0-9a-f]{12}|[0-9][0-9.e-]*", "#", line)
