"""Run a command under torchrun, once for each GPU."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import read_bytes, tail_of, write_bytes
from ..scope import ENGINE, PART, PROGRAM
from .membership import GangMembership, log_name

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, AttemptSpec

REPORT_BYTES = 1 << 16
_FAILED = re.compile(rb"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")

# torchrun's own words go to a file, or its report of a failure would be read as metrics.
_START = """\
clustertool_python={python}
if [ -n "$clustertool_python" ]; then set -- "$clustertool_python" -m torch.distributed.run
elif command -v torchrun >/dev/null; then set -- torchrun
else set -- python3 -m torch.distributed.run; fi
exec env {part}={engine} "$@" --nnodes {nodes} --nproc_per_node {processes} --node_rank {rank} \
--master_addr {address} --master_port {port} --max_restarts 0 --no_python \
env {part}={program} bash --noprofile --norc -c {each} 2>>"$CLUSTERTOOL_TRIAL_DIR"/{own_log}"""

# Once one rank fails, torchrun gives the rest 30 s. A rank that we stop must not look like that,
# or another's last save would be cut short.
_EACH_RANK = """\
[ "$LOCAL_RANK" = 0 ] || exec >>"$CLUSTERTOOL_TRIAL_DIR/attempt-{number}.rank-$RANK.log"
exec 2>&1
export CLUSTERTOOL_RANK=$RANK
trap {on_signal} {signal}
{script}"""


def wrap(script: str, membership: GangMembership, spec: AttemptSpec, python: str) -> str:
    each = _EACH_RANK.format(
        number=spec["number"],
        on_signal=shlex.quote(f"[ -e {shlex.quote(membership.folder)}/stop ] && exit 0; exit 143"),
        signal="TERM" if spec["stop_signal"] == "KILL" else f"TERM {spec['stop_signal']}",
        script=script,
    )
    return _START.format(
        python=python,
        part=PART,
        engine=ENGINE,
        program=PROGRAM,
        nodes=len(membership.names),
        processes=membership.processes[membership.rank],
        rank=membership.rank,
        address=membership.addresses[0],
        port=membership.port,
        each=shlex.quote(each),
        own_log=_own_log(spec["number"], membership),
    )


def failure(folder: Path, membership: GangMembership, number: int) -> AttemptEnd:
    """Which of this node's ranks failed, and how. torchrun itself exits with 1 for all."""
    own_log, first = folder / _own_log(number, membership), membership.first_rank(membership.rank)
    try:
        report = read_bytes(own_log, last=REPORT_BYTES)
        if found := _FAILED.search(report):
            status, rank = int(found[1]), first + int(found[2])
            tail = tail_of(folder / log_name(number, rank))
            return {"exit": status if status > 0 else 128 - status, "rank": rank, "tail": tail}
        log = folder / log_name(number, first)
        write_bytes(log, report, os.O_APPEND)  # the failure is torchrun's own
        return {"tail": tail_of(log)}
    except OSError:
        return {}


def _own_log(number: int, membership: GangMembership) -> str:
    return f"attempt-{number}.torchrun-{membership.rank}.log"
