"""The Fabric tasks: read flags, call the library, print. A fabfile imports them all.

They import the rest of the package only when they run, which keeps `fab --list` quick.
"""

from clustertool.tasks.commands.account import attach, check_aws, cost, list_clusters
from clustertool.tasks.commands.cluster import clean_launch_and_run, demo, launch, shutdown
from clustertool.tasks.commands.completion import completion
from clustertool.tasks.commands.metrics import metrics
from clustertool.tasks.commands.nodes import (
    forward,
    get,
    get_hosts,
    kill_all_python,
    kill_python,
    put,
    run_command,
    setup_nfs,
    ssh,
    sync,
)
from clustertool.tasks.commands.project import doctor, init
from clustertool.tasks.commands.results import fetch, logs, report, results
from clustertool.tasks.commands.status import list_idle_instances, list_running_instances, status
from clustertool.tasks.commands.sweeps import (
    cancel,
    resume,
    run_distributed,
    run_grid_search,
    run_loss_curve,
)

__all__ = [
    "attach",
    "cancel",
    "check_aws",
    "clean_launch_and_run",
    "completion",
    "cost",
    "demo",
    "doctor",
    "fetch",
    "forward",
    "get",
    "get_hosts",
    "init",
    "kill_all_python",
    "kill_python",
    "launch",
    "list_clusters",
    "list_idle_instances",
    "list_running_instances",
    "logs",
    "metrics",
    "put",
    "report",
    "results",
    "resume",
    "run_command",
    "run_distributed",
    "run_grid_search",
    "run_loss_curve",
    "setup_nfs",
    "shutdown",
    "ssh",
    "status",
    "sync",
]
