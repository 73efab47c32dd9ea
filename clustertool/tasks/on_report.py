"""The task that writes a sweep's HTML page."""

from __future__ import annotations

from clustertool.tasks.commands.results import collecting
from clustertool.tasks.invocation import Invocation, command


@command(output="An .html file, or its folder. Default: ./clustertool-results/SWEEP/report.html.")
def report(
    run: Invocation, name: str | None = None, output: str | None = None, collect: bool = False
) -> bool:
    """Write one HTML file with a sweep's ranking, curves, timeline and logs. It works offline."""
    with collecting(run, collect, needs_files=False):
        sweep = run.sweep(name)
        sweep.status()  # starts the supervisor if it has died, so that results come in again
    print(sweep.report(output))
    return True
