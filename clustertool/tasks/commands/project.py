"""Tasks for a new project: write its files, and check them."""

from __future__ import annotations

import os
import shlex

from clustertool.model.text import plain
from clustertool.tasks.decorator import command
from clustertool.tasks.invocation import Invocation
from clustertool.tasks.output import tell
from clustertool.tasks.terminal.ticker import ticking


@command(
    provider="local, ssh, aws or slurm. Default: ssh with --hosts, aws with --region, else local.",
    hosts="Your machines, as in 'gpu[01-04],me@box'; on slurm, the login node.",
    script="The training script. Default: the likeliest one here.",
    region="On aws. Default: that of your AWS configuration, else us-west-2.",
    cluster="The cluster file to write. Default: $CLUSTERTOOL_CLUSTER, else ./cluster.yaml.",
)
def init(
    run: Invocation,
    provider: str | None = None,
    hosts: str | None = None,
    script: str | None = None,
    region: str | None = None,
) -> bool:
    """Write a cluster file, a sweep file and a fabfile to start from. It overwrites nothing."""
    from clustertool.api.init.files import FABFILE, hidden_by, plan_files, write_new
    from clustertool.config.cluster_file import named_cluster_file

    file = named_cluster_file(run.cluster_file)
    start, steps = plan_files(file, provider, hosts, script, region), []
    for path, text in start.files.items():
        name, is_sweep = plain(os.path.relpath(path)), path.name == "grid-search.yaml"
        if stand_in := hidden_by(path):
            print(f"Kept {plain(os.path.relpath(stand_in))}, which {name} would hide.")
        elif write_new(path, text):
            guess = f", for {plain(start.script)}" if start.script else "; no script was found here"
            print(f"Wrote {name}{guess * is_sweep}.")
            if path == file and start.offer:
                print(f"  {start.offer}")
            if keys := start.to_edit.get(path):
                for key, lack in keys.items():
                    tell(plain(f"  `{key}`: {lack}"))
                steps.append(f"edit {' and '.join(f'`{key}`' for key in keys)} in {name}")
        else:
            print(f"Kept {name}, which exists.")
            if text == FABFILE and b"clustertool" not in (
                (path.is_file() and path.read_bytes()) or b""
            ):
                print("  For `fab` to have these commands, add: from clustertool.tasks import *")
            if path == file and (provider or hosts or region):
                print("  For a second cluster beside it, add: --cluster NEW.yaml")
    tell(" ".join(["Next:", *(f"{step}, then" for step in steps), "fab doctor"]))
    return True


@command(
    sweep="The sweep whose script is checked. Default: ./grid-search.yaml, if there is one.",
    notify="Send a test message to each address under `notify`.",
)
def doctor(
    run: Invocation, sweep: str | None = None, notify: bool = False, json: bool = False
) -> bool:
    """Find what would go wrong, and say how to fix it. It starts and rents nothing.

    It checks the files, logins, keys, Python, the script's imports, shared folders and disks.
    On aws it also checks credentials, permissions, quotas, the image and the network.
    """
    from clustertool.report.account import checks_text
    from clustertool.results.export import to_json

    with ticking("checking"):
        checks = run.cluster.doctor(sweep, notify)
    if json:
        print(to_json(checks))
    else:
        tell(checks_text(checks))
    is_well = not any(check.result == "failed" for check in checks)
    if is_well and not json:
        must_launch = run.cluster.capabilities.rents_nodes and not run.cluster.is_launched
        step = "launch --dry-run" if must_launch else "run-grid-search"
        if not must_launch and not any(check.name == "sweep" for check in checks):
            step = "init"  # there is no sweep to run
        elif sweep and not must_launch:
            step += f" --sweep {shlex.quote(sweep)}"
        tell(f"Next: fab {step}")
    return is_well
