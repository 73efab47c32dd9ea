"""A parallel SSH cluster manager for ML researchers. See docs/automate.md."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from clustertool.errors import ClusterToolError, InputError

if TYPE_CHECKING:
    from clustertool.api.check_aws import AwsCheck
    from clustertool.api.cluster import Cluster
    from clustertool.api.sweep import Sweep
    from clustertool.model.plan import Metric
    from clustertool.model.sweeps import TrialState

__all__ = ["AwsCheck", "Cluster", "ClusterToolError", "InputError", "Metric", "Sweep", "TrialState"]

# Imported on first use, so that `fab --list` and `--help` stay as quick as Fabric itself.
_HOMES = {
    "AwsCheck": "api.check_aws",
    "Cluster": "api.cluster",
    "Metric": "model.plan",
    "Sweep": "api.sweep",
    "TrialState": "model.sweeps",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'clustertool' has no attribute {name!r}")
    return getattr(importlib.import_module(f"clustertool.{_HOMES[name]}"), name)
