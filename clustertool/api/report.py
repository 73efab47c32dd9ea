"""Collect what a sweep's HTML page shows, and write the page."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from clustertool.errors import ClusterToolError, InputError
from clustertool.model.cost import Cost
from clustertool.model.sweeps import SweepRecord
from clustertool.nodes.trial_files import log_ends
from clustertool.providers.context import Control
from clustertool.report.page import page_of
from clustertool.report.page_data import PageInputs, page_data
from clustertool.report.redaction import secrets_among
from clustertool.report.sweeps import stale_text
from clustertool.results.curves import Curve
from clustertool.results.ranking import Results
from clustertool.util.files import write_atomically
from clustertool.util.trace import masked

FILE_NAME = "report.html"
TAIL_LINES = 20
TAIL_CHARACTERS = 4000
READ_BYTES = 1 << 16  # far more, so that the cut leaves no half of a secret


def target_of(output: str | os.PathLike[str]) -> Path:
    """`output` is the file if it ends in .html, and else its folder."""
    if output == "":
        raise InputError("--output is empty. Name an .html file or a folder, or leave it out.")
    path = Path(output).expanduser()
    if path.suffix.lower() in (".html", ".htm") and not path.is_dir():
        return path
    if path.exists() and not path.is_dir():
        raise InputError(
            f"--output {path} is a file of another kind. Name an .html file or a folder."
        )
    return path / FILE_NAME


def write_page(
    control: Control, sweep: SweepRecord, results: Results, curves: Iterable[Curve], path: Path
) -> None:
    with control.store() as store:
        attempts = store.attempts(sweep.name)
    tailless = {r.trial: r.attempts for r in results if r.attempts and not r.log_tail}
    ends = log_ends(control, [a for a in attempts if tailless.get(a.trial) == a.number], READ_BYTES)
    stale = control.hosting.staleness()
    warnings = [stale_text(stale)] if stale else []
    warnings += [f"The sweep is paused, because {sweep.paused}."] * bool(sweep.paused)
    warnings += [*results.warnings(), *results.notes()]
    inputs = PageInputs(
        cluster=control.config.name,
        provider=control.config.provider,
        sweep=sweep,
        results=results,
        attempts=attempts,
        now=time.time(),
        cost=_cost(control, warnings),
        logs={trial: _tail(end, control.config.secrets) for trial, end in ends.items()},
        warnings=warnings,
        hidden=secrets_among(control.config.env, sweep.plan.env),
    )
    page = page_of(page_data(inputs, curves))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page.encode())
    except OSError as error:
        raise ClusterToolError(f"Cannot write {path}: {error.strerror}.") from None


def _tail(end: bytes, secrets: Collection[str]) -> str:
    """A log holds whatever was printed, and the page is made to be passed on."""
    if unknown := [name for name in secrets if not os.environ.get(name)]:
        return f"Left out: {unknown[0]} is not set here, so its value could not be hidden."
    text = masked(end.decode(errors="replace"), (os.environ[name] for name in secrets))
    return "\n".join(text[-TAIL_CHARACTERS:].rstrip().split("\n")[-TAIL_LINES:])


def _cost(control: Control, warnings: list[str]) -> Cost | None:
    if not control.config.capabilities.rents_nodes:
        return None
    from clustertool.providers.cloud.account import read_cache
    from clustertool.providers.cloud.provider import Operations

    if not control.is_launched:  # `shutdown` left the bill here, so AWS need not be asked
        notes = read_cache(control.state, control.config.provider)
        bill = notes.bill if notes else None
        spent = None if not bill or bill.incomplete else round(bill.usd, 6)
        return Cost(spent, budget_usd=bill.limits.budget_usd if bill else None)
    try:
        return Operations(control).cost()
    except ClusterToolError as error:
        warnings.append(f"The cost is unknown. {error}")
        return Cost(None, None)
