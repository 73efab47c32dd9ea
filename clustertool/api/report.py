"""Collect what a sweep's HTML page shows, and write the page."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from clustertool.api.trial_files import log_ends
from clustertool.errors import ClusterToolError, InputError
from clustertool.model.cost import Cost
from clustertool.model.sweeps import SweepRecord
from clustertool.providers.base import Provider
from clustertool.report.page import page_of
from clustertool.report.page_data import PageInputs, page_data
from clustertool.report.sweeps import stale_text
from clustertool.results.curves import Curve
from clustertool.results.ranking import Results
from clustertool.util.files import write_atomically
from clustertool.util.masking import masked
from clustertool.util.redaction import secrets_among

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
    provider: Provider, sweep: SweepRecord, results: Results, curves: Iterable[Curve], path: Path
) -> None:
    context = provider.context
    with context.store() as store:
        attempts = store.attempts(sweep.name)
    tailless = {r.trial: r.attempts for r in results if r.attempts and not r.log_tail}
    ends = log_ends(
        provider, [a for a in attempts if tailless.get(a.trial) == a.number], READ_BYTES
    )
    stale = context.hosting.staleness()
    warnings = [stale_text(stale)] if stale else []
    warnings += [f"The sweep is paused, because {sweep.paused}."] * bool(sweep.paused)
    warnings += [*results.warnings(), *results.notes()]
    inputs = PageInputs(
        cluster=context.config.name,
        provider=context.config.provider,
        sweep=sweep,
        results=results,
        attempts=attempts,
        now=time.time(),
        cost=_cost(provider, warnings),
        logs={trial: _tail(end, context.config.secrets) for trial, end in ends.items()},
        warnings=warnings,
        hidden=[
            *secrets_among(context.config.env, sweep.plan.env),
            *context.config.notify.addresses_here().values(),  # a node's .bashrc may export one
        ],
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


def _cost(provider: Provider, warnings: list[str]) -> Cost | None:
    if not provider.context.config.capabilities.rents_nodes:
        return None
    if not provider.context.is_launched:
        return provider.last_bill()
    try:
        return provider.cost()
    except ClusterToolError as error:
        warnings.append(f"The cost is unknown. {error}")
        return Cost(None, None)
