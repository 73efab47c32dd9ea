"""`launcher: ray`: the shell around a driver. Ray itself is kept by raynode/keep.py."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shlex
import shutil
from pathlib import Path

from ..files import write_bytes
from ..scope import ENGINE, PART, PROGRAM
from .membership import GangMembership

RAY_NODE = Path(__file__).parents[2] / "raynode" / "keep.py"
SCRATCH_LINK = "ray-scratch"

# With clusters "off", a Ray process that has not joined yet takes loopback for its address,
# and does not look for a route to 8.8.8.8. Only `ray start` would refuse to join.
# Ray's folding of lines that differ only in their numbers would swallow metrics.
# Without SPT_NOENV, a worker that renames itself may wipe our marks from its environment.
# Its Prometheus metrics would be served to anyone, with no token.
_EVERY_NODE = """\
unset RAY_AUTH_TOKEN RAY_REDIS_ADDRESS
export RAY_ADDRESS={head} RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH={token}
export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
export RAY_DEDUP_LOGS="${{RAY_DEDUP_LOGS:-0}}" SPT_NOENV=1
export RAY_enable_metrics_collection="${{RAY_enable_metrics_collection:-0}}"
for clustertool_python in {python} python python3 ''; do
  "$clustertool_python" {ray_node} 2>/dev/null && break
done
if [ -z "$clustertool_python" ]; then
  echo {missing} >&2; exit 1
fi
clustertool_ray() {{ {engine} exec "$clustertool_python" {ray_node} {settings}; }}
"""
_WORKER = "clustertool_ray >/dev/null"
# keep.py writes a line once all have joined, and the pipe ends when Ray is gone.
_HEAD = """\
exec 9< <(clustertool_ray)
read -r clustertool_ray_node <&9 || exit 1
({program}; eval {script}) 9<&-
clustertool_status=$?
set +e
kill "$clustertool_ray_node" 2>/dev/null
read -r _ <&9
exit $clustertool_status"""


def wrap(
    script: str, membership: GangMembership, python: str = "", needs_token: bool = True
) -> str:
    """`python` is shell for the interpreter, if the command names it by its path."""
    token = f"{membership.folder}/ray-token"  # in a file, since `ps` shows the script to everyone
    write_bytes(token, membership.secret.encode())
    os.chmod(token, 0o600)
    head = membership.addresses[0]
    settings = {
        "rank": membership.rank,
        "names": membership.names,
        "addresses": membership.addresses,
        "port": membership.port,
        "gpus": membership.gpus,
        "timeout_s": membership.join_timeout_s,
        "name": hashlib.sha256(membership.secret.encode()).hexdigest()[:12],
        "scratch_link": f"{membership.folder}/{SCRATCH_LINK}",
        "needs_token": needs_token,
    }
    node = membership.names[membership.rank]
    missing = (
        f"clustertool: neither `python` nor `python3` has Ray on {node}. "
        "Add `pip install ray` under `setup:` in the cluster file, or name its environment "
        "in `activate:`."
    )
    start = _EVERY_NODE.format(
        head=shlex.quote(
            f"[{head}]:{membership.port}" if ":" in head else f"{head}:{membership.port}"
        ),
        token=shlex.quote(token),
        ray_node=shlex.quote(str(RAY_NODE)),
        python=python,
        engine=f"{PART}={ENGINE}",
        missing=shlex.quote(missing),
        settings=shlex.quote(json.dumps(settings)),
    )
    if membership.rank:
        return start + _WORKER
    # Without a command after it, `eval` would hide a crash in the script's last pipeline.
    whole = shlex.quote(f"{script}\nexit")
    return start + _HEAD.format(program=f"export {PART}={PROGRAM}", script=whole)


def remove_scratch(folder: str) -> None:
    """keep.py could not, if it was killed. `folder` is the gang's, and its processes are gone."""
    link = f"{folder}/{SCRATCH_LINK}"
    with contextlib.suppress(OSError):  # most attempts have none
        shutil.rmtree(os.readlink(link), ignore_errors=True)
