"""The demo's cluster: local, its own, and gone afterwards."""

from __future__ import annotations

import contextlib
import importlib.util
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from clustertool.api.cluster import Cluster
from clustertool.bundled import bundled
from clustertool.config.cluster_file import built_in_cluster
from clustertool.errors import ClusterToolError
from clustertool.store.cluster_state import RESULTS_FOLDER, StateFolder

OUTPUT = Path(RESULTS_FOLDER, "demo")


def sweep_file(name: str) -> Path:
    return bundled("configs") / name


@contextlib.contextmanager
def demo_cluster() -> Iterator[Cluster]:
    if not all(map(importlib.util.find_spec, ("torch", "sklearn"))):
        raise ClusterToolError("The demo needs two more packages: pip install torch scikit-learn")
    with tempfile.TemporaryDirectory() as workdir:
        shutil.copytree(bundled("remote") / "examples", Path(workdir, "remote", "examples"))
        config = msgspec.structs.replace(built_in_cluster("demo", Path.cwd()), workdir=workdir)

        def remove() -> None:
            report = Cluster(config).shutdown(delete_storage=True, output=OUTPUT)
            if not report.ok:
                problems = [*report.warnings, *map(": ".join, report.leftovers.items())]
                raise ClusterToolError("The demo's cluster is not gone. " + " ".join(problems))
            shutil.rmtree(StateFolder.of(config.name).path, ignore_errors=True)

        remove()  # what a demo that was killed has left
        try:
            with Cluster(config) as cluster:
                yield cluster
        finally:
            remove()
