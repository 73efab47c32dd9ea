"""Follow a sweep, or watch a cluster: a live view on a terminal, plain lines elsewhere."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TextIO

from msgspec.structs import replace

from clustertool.api.sweep import Sweep
from clustertool.errors import ClusterToolError
from clustertool.model.text import moment
from clustertool.report.hints import pasteable
from clustertool.report.sweep_events import EventLog
from clustertool.results.status import SweepStatus

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

    from clustertool.api.cluster import Cluster
    from clustertool.results.status import ClusterView

REDRAW_S = 0.5
WATCH_S = 1.0
MAX_REST_S = 10.0  # or one look that waits for a vanished master freezes the view for minutes
MAX_FOLLOWING_ROWS = 22  # so that a tall terminal keeps the lines above the view in sight
LOG_SIZE = (100, 40)  # of a frame that goes to a file or a pipe
LOG_EVERY_S = (5.0, 60.0)  # at most, and at least


def follow(cluster: Cluster, sweep: Sweep, out: TextIO) -> SweepStatus:
    events = EventLog(sweep.metric, has_live_view=_can_redraw(out))
    if not _can_redraw(out):
        for update in sweep.follow():
            for line in events.lines(update):
                print(pasteable(line), file=out, flush=True)
        return update.status

    from rich.live import Live

    console, redraw_at = _console(out), 0.0
    with (
        contextlib.closing(cluster.monitor()) as monitor,
        Live(console=console, auto_refresh=False, transient=True) as live,
    ):
        for update in sweep.follow():
            if lines := [pasteable(line) for line in events.lines(update)]:
                # Together, since the view is drawn again after each print.
                console.print("\n".join(lines), soft_wrap=True)
            if update.status.goes_on and time.monotonic() >= redraw_at:
                rows = min(MAX_FOLLOWING_ROWS, console.height - 1)
                footer = "Ctrl-C stops following; the sweep goes on."
                text = _rendered(monitor.view([update.status]), console, rows, footer)
                live.update(text, refresh=True)
                redraw_at = time.monotonic() + REDRAW_S
    return update.status


def watch(cluster: Cluster, name: str | None, out: TextIO) -> None:
    """On a terminal until Ctrl-C; elsewhere until no sweep goes on."""

    if cluster.capabilities.uses_own_logins and not cluster.is_launched:
        cluster.nodes()  # there is no supervisor, so any passphrase is asked for now
    watched = {name} if name else set()

    def look(at_once: bool = False) -> ClusterView:
        """A sweep that ends stays in the view. Trouble, such as a new master, may pass."""
        try:
            stale, sweeps = cluster.stale(), cluster.sweeps()
            if not name:
                watched.update(cluster.unfinished(), (sweep.name for sweep in sweeps[-1:]))
            statuses = [sweep.status() for sweep in sweeps if sweep.name in watched]
            problems = [f"Stale: {stale.cause}"] if stale else []
        except ClusterToolError as error:
            if not _can_redraw(out):
                raise
            statuses, problems = [], [str(error)]
        statuses.sort(key=lambda status: bool(status.unfinished))
        view = monitor.view(statuses, at_once)
        return replace(view, problems=problems + view.problems)

    with contextlib.closing(cluster.monitor()) as monitor:
        if _can_redraw(out):
            _redraw(look, out)
        else:
            monitor.wait_for_a_first_look()
            _log(look, out)


def _redraw(look: Callable[[], ClusterView], out: TextIO) -> None:
    from rich.live import Live

    console = _console(out)
    with Live(console=console, auto_refresh=False, screen=True) as live:
        while True:
            began = time.monotonic()
            footer = f"{time.strftime('%H:%M:%S')}  Ctrl-C stops watching; sweeps go on."
            live.update(_rendered(look(), console, console.height, footer), refresh=True)
            time.sleep(_rest_after(time.monotonic() - began))


def _rest_after(look_s: float) -> float:
    """A supervisor that is slow to answer is asked less often."""
    return min(max(WATCH_S, 4 * look_s), MAX_REST_S)


def _log(look: Callable[[bool], ClusterView], out: TextIO) -> None:
    from clustertool.report.live_frame import frame

    printed, printed_at = None, -math.inf
    while True:
        statuses = [sweep.status for sweep in look(False).sweeps]
        counts, age_s = [status.counts for status in statuses], time.monotonic() - printed_at
        if age_s >= LOG_EVERY_S[counts == printed] or not any(s.goes_on for s in statuses):
            view = look(True)
            lines = [moment(time.time()), *(line.plain for line in frame(view, *LOG_SIZE))]
            print(_encodable("\n".join(lines), out.encoding), end="\n\n", file=out, flush=True)
            printed, printed_at = counts, time.monotonic()
            if not any(sweep.status.goes_on for sweep in view.sweeps):
                return
        time.sleep(WATCH_S)


def _can_redraw(out: TextIO) -> bool:
    return out.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")


def _console(out: TextIO) -> Console:
    from rich.console import Console

    return Console(file=out, markup=False, emoji=False, highlight=False)  # it respects NO_COLOR


def _rendered(view: ClusterView, console: Console, rows: int, footer: str) -> Text:
    from rich.text import Text

    from clustertool.report.live_frame import frame

    text = Text("\n", no_wrap=True, overflow="crop").join(frame(view, console.width, rows, footer))
    text.plain = _encodable(text.plain, console.encoding)
    return text


def _encodable(text: str, encoding: str) -> str:
    """With as many characters as before."""
    from clustertool.report.live_frame import FOR_ASCII

    if encoding.lower().startswith("utf"):
        return text
    return text.translate(FOR_ASCII).encode(encoding, "replace").decode(encoding)
