"""`doctor`: find what would go wrong before time or money is spent."""

from __future__ import annotations

from msgspec import Struct

from clustertool.control import Control
from clustertool.errors import ClusterToolError
from clustertool.launching import check_inputs
from clustertool.nodes.workdir import size_text
from clustertool.providers.slurm import try_a_job
from clustertool.report.text import counted

OK, WARNING, FAILED = "ok", "warning", "failed"


class Check(Struct, frozen=True):
    name: str
    result: str  # ok, warning or failed
    detail: str


def check_files(control: Control) -> Check:
    try:
        files = [entry for entry in check_inputs(control) if entry.kind != "folder"]
    except ClusterToolError as error:
        return Check("files", FAILED, str(error))
    size = size_text(sum(entry.size for entry in files))
    return Check("files", OK, f"the workdir is {counted(len(files), 'file')}, {size}")


def check_nodes(control: Control) -> list[Check]:
    try:
        nodes = control.statuses(control.nodes())
    except ClusterToolError as error:
        return [Check("nodes", FAILED, str(error))]
    failed = [Check(node.name, FAILED, node.error) for node in nodes if node.error]
    well = len(nodes) - len(failed)
    checks = [*[Check("nodes", OK, f"{well} of {len(nodes)} answer")] * bool(well), *failed]
    if control.config.slurm and well:
        is_taken, words = try_a_job(control.config, control.fleet(), control.nodes()[0])
        checks.append(Check("slurm", OK if is_taken else FAILED, words))
    return checks
