"""What a shutdown keeps on this machine, on any provider: results, logs and the code in use."""

from __future__ import annotations

from pathlib import Path

import msgspec

from clustertool.errors import ClusterToolError
from clustertool.model.node import Node
from clustertool.model.sweeps import SweepRecord
from clustertool.model.text import counted
from clustertool.nodes.trial_files import download_attempts, log_name
from clustertool.providers.context import Context
from clustertool.store.cluster_state import RESULTS_FOLDER, Deployment
from clustertool.store.records import data_in_use, opened
from clustertool.store.result_folders import sweep_folder
from clustertool.store.result_tables import write_tables
from clustertool.util.progress import progress


def save_results(
    context: Context, nodes: list[Node], output: Path, warnings: list[str]
) -> list[Path]:
    saved = []
    with context.store() as store:
        sweeps = [sweep for sweep in store.sweeps() if not sweep.files_deleted]
        tables = [store.ranking(s.name) for s in sweeps]
    for sweep, results in zip(sweeps, tables, strict=True):
        progress.begin(f"saving the results and logs of {sweep.name}")
        try:
            folder = folder_here(context, sweep, output)
            write_tables(results, folder)
        except OSError as error:
            warnings.append(f"Could not write in {output}: {error.strerror}")
            continue
        except ClusterToolError as error:
            warnings.append(str(error))
            continue
        saved.append(folder)
        if results.omitted:
            warnings.append(
                f"{folder} has only partial-results.json and .csv, which lack "
                f"{counted(results.omitted, 'trial')}. "
                f"For all: fab results --name {results.address} --collect"
            )
        problems = _save_logs(context, sweep, nodes, folder) if nodes else {}
        for node, problem in problems.items():
            warnings.append(f"{node}: the logs of {sweep.name} were not saved: {problem}")
    return saved


def folder_here(
    context: Context, sweep: SweepRecord, root: Path = Path(RESULTS_FOLDER), claims: bool = True
) -> Path:
    with context.store() as store:
        return sweep_folder(root, sweep, store.attempts(sweep.name), claims)


def _save_logs(
    context: Context, sweep: SweepRecord, nodes: list[Node], folder: Path
) -> dict[str, str]:
    """Copy the logs and metrics that are not here yet. Returns the problems, by node."""
    with context.store() as store:
        attempts = [a for a in store.attempts(sweep.name) if not store.saved_log(a.key)]
    names = {node.name for node in nodes}
    attempts = [attempt for attempt in attempts if sweep.shared or attempt.node in names]
    fetched = download_attempts(context.node_group(), sweep, attempts, nodes, folder, outputs=False)
    problems = {}
    with context.store() as store:
        for attempt, result in zip(attempts, fetched, strict=True):
            log = result.folder / log_name(attempt)
            if result.error and not result.is_gone:
                problems[attempt.node] = result.error.removeprefix(f"{attempt.node}: ")
            elif log in result.files:
                store.mark_saved(attempt.key, log.absolute())
    return problems


def tidy_state(context: Context, deployment: Deployment, deleted: bool) -> None:
    with opened(context.state.store) as store:
        sweeps = store.sweeps()
        if deleted:
            store.record(msgspec.structs.replace(sweep, files_deleted=True) for sweep in sweeps)
    codes = [sweep.code for sweep in sweeps]
    context.hosting.snapshots.keep_only([*codes, deployment.code] if deployment.code else codes)
    in_use = data_in_use(context.state)
    context.hosting.data_versions.keep_only({data.version for one in in_use for data in one or ()})
