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
from clustertool.model.plan import Metric
from clustertool.model.readiness import CONNECTING, SETTING_UP
from clustertool.model.sweeps import TrialState
from clustertool.model.text import indented, moment, plain, without_numbers
from clustertool.report import sweeps as show
from clustertool.report.hints import pasteable
from clustertool.results.status import SweepStatus, SweepUpdate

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


def follow(sweep: Sweep, out: TextIO) -> SweepStatus:
    metric = sweep.metric
    if not _can_redraw(out):
        narrator = _Narrator(metric, lambda line: print(line, file=out, flush=True), live=False)
        for update in sweep.follow():
            narrator.tell(update)
        return update.status

    from rich.live import Live

    from clustertool.api.monitor import ClusterMonitor

    console, lines, redraw_at = _console(out), list[str](), 0.0
    narrator = _Narrator(metric, lines.append, live=True)
    with (
        contextlib.closing(ClusterMonitor(sweep._control)) as monitor,
        Live(console=console, auto_refresh=False, transient=True) as live,
    ):
        for update in sweep.follow():
            narrator.tell(update)
            if lines:  # together, since the view is drawn again after each print
                console.print("\n".join(lines), soft_wrap=True)
                lines.clear()
            if update.status.goes_on and time.monotonic() >= redraw_at:
                rows = min(MAX_FOLLOWING_ROWS, console.height - 1)
                footer = "Ctrl-C stops following; the sweep goes on."
                view = _view(monitor.scene([update.status]), console, rows, footer)
                live.update(view, refresh=True)
                redraw_at = time.monotonic() + REDRAW_S
    return update.status


def watch(cluster: Cluster, name: str | None, out: TextIO) -> None:
    """On a terminal until Ctrl-C; elsewhere until no sweep goes on."""
    from clustertool.api.monitor import ClusterMonitor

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
        scene = monitor.scene(statuses, at_once)
        return replace(scene, problems=problems + scene.problems)

    with contextlib.closing(ClusterMonitor(cluster._control)) as monitor:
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
            live.update(_view(look(), console, console.height, footer), refresh=True)
            time.sleep(_rest_after(time.monotonic() - began))


def _rest_after(look_s: float) -> float:
    """A supervisor that is slow to answer is asked less often."""
    return min(max(WATCH_S, 4 * look_s), MAX_REST_S)


def _log(look: Callable[[bool], ClusterView], out: TextIO) -> None:
    from clustertool.report.live_frame import frame

    told, told_at = None, -math.inf
    while True:
        statuses = [sweep.status for sweep in look(False).sweeps]
        counts, age_s = [status.counts for status in statuses], time.monotonic() - told_at
        if age_s >= LOG_EVERY_S[counts == told] or not any(s.goes_on for s in statuses):
            scene = look(True)
            lines = [moment(time.time()), *(line.plain for line in frame(scene, *LOG_SIZE))]
            print(_encodable("\n".join(lines), out.encoding), end="\n\n", file=out, flush=True)
            told, told_at = counts, time.monotonic()
            if not any(sweep.status.goes_on for sweep in scene.sweeps):
                return
        time.sleep(WATCH_S)


def _can_redraw(out: TextIO) -> bool:
    return out.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")


def _console(out: TextIO) -> Console:
    from rich.console import Console

    return Console(file=out, markup=False, emoji=False, highlight=False)  # it heeds NO_COLOR


def _view(scene: ClusterView, console: Console, rows: int, footer: str) -> Text:
    from rich.text import Text

    from clustertool.report.live_frame import frame

    view = Text("\n", no_wrap=True, overflow="crop").join(frame(scene, console.width, rows, footer))
    view.plain = _encodable(view.plain, console.encoding)
    return view


def _encodable(text: str, encoding: str) -> str:
    """With as many characters as before."""
    from clustertool.report.live_frame import FOR_ASCII

    if encoding.lower().startswith("utf"):
        return text
    return text.translate(FOR_ASCII).encode(encoding, "replace").decode(encoding)


class _Narrator:
    """Says each thing once: one error that fifty trials share is shown for the first only."""

    def __init__(self, metric: Metric | None, say: Callable[[str], None], live: bool) -> None:
        self._metric = metric
        self._say: Callable[[str], None] = lambda text: say(pasteable(text))
        self._live = live
        self._errors: set[str] = set()
        self._causes = {CONNECTING, SETTING_UP}  # these pass by themselves

    def tell(self, update: SweepUpdate) -> None:
        for note, result in update.changes:
            if note.reason or not (self._live and note.state is TrialState.RUNNING):
                self._say(show.change_line(note, result, self._metric))
            error = without_numbers(result.log_tail.rpartition("\n")[2])
            if note.state is TrialState.FAILED and error not in self._errors:
                self._errors.add(error)
                self._say(show.failure_detail(update.status.address, result))
        for warning in update.warnings:
            self._say(plain(f"Warning: {warning}"))
        for job in () if self._live else filter(None, (one.job for one in update.status.running)):
            if job.note and job.note not in self._causes:
                self._causes.add(job.note)
                self._say(plain(f"{f'job {job.id}' if job.id else 'a job'} waits: {job.note}"))
        # When it is stuck, the closing words give the causes.
        for obstacle in () if update.status.stuck else update.status.waiting_for:
            cause = obstacle.partition(": ")[2].partition("\n")[0]
            if cause not in self._causes and (not self._live or "\n" in obstacle):
                self._causes.add(cause)
                self._say(indented(f"waiting for {obstacle}").lstrip())
