"""What a shutdown keeps on this machine, on any provider: results, logs and the code in use."""

from __future__ import annotations

from pathlib import Path

import msgspec

from clustertool.errors import ClusterToolError
from clustertool.model.node import Node
from clustertool.nodes.trial_files import folder_here, save_records
from clustertool.providers.context import Control
from clustertool.store.cluster_state import Deployment
from clustertool.store.records import data_in_use
from clustertool.store.result_tables import write_tables
from clustertool.util.progress import progress


def save_results(
    control: Control, nodes: list[Node], output: Path, warnings: list[str]
) -> list[Path]:
    saved = []
    with control.store() as store:
        sweeps = [sweep for sweep in store.sweeps() if not sweep.files_deleted]
        tables = [store.ranking(s.name) for s in sweeps]
    for sweep, results in zip(sweeps, tables, strict=True):
        progress.begin(f"saving the results and logs of {sweep.name}")
        try:
            folder = folder_here(control, sweep, output)
            write_tables(results, folder)
        except OSError as error:
            warnings.append(f"Could not write in {output}: {error.strerror}")
            continue
        except ClusterToolError as error:
            warnings.append(str(error))
            continue
        saved.append(folder)
        problems = save_records(control, sweep, nodes, folder) if nodes else {}
        for node, problem in problems.items():
            warnings.append(f"{node}: the logs of {sweep.name} were not saved: {problem}")
    return saved


def tidy_state(control: Control, deployment: Deployment, deleted: bool) -> None:
    with control.store() as store:
        sweeps = store.sweeps()
        if deleted:
            store.record(msgspec.structs.replace(sweep, files_deleted=True) for sweep in sweeps)
    codes = [sweep.code for sweep in sweeps]
    control.hosting.snapshots.keep_only([*codes, deployment.code] if deployment.code else codes)
    in_use = data_in_use(control.state)
    control.hosting.data_versions.keep_only({data.version for one in in_use for data in one or ()})
