"""`launch` on the EC2 stand-in, with instances that take their time to boot, then `sync` there."""

import contextlib
import os
import threading
import time
from pathlib import Path

from benchmarks.measure import Series, require
from benchmarks.report import figure, say, table
from tests import cloud as stand_in

WORKER = {"clustertool:role": "worker"}
CHANGE_BYTES = 5_000_000


def launch(stage, report):
    nodes, slowest_s = max(2, stage.options.nodes), 3 * stage.options.seconds
    report.section(f"`launch` of {nodes} nodes on the EC2 stand-in")
    reason = stand_in.why_unavailable()
    require(not reason, reason)
    from tests.cloud.server import Server  # moto takes seconds to import

    # One worker is far the slowest, since the others' boots must share this machine's cores.
    delays_s = [slowest_s, *(slowest_s * (1 + n % 3) / 9 for n in range(nodes - 2))]
    with contextlib.closing(Server()) as server:
        with _cluster(stage, server, [0]) as (_, project, _):
            least = project.fab("launch")
        with _cluster(stage, server, delays_s) as (cloud, project, boots):
            sample = project.fab("launch")
            after_s = time.monotonic() - max(boots)
            _check(cloud, nodes, "cluster.yaml")
            (project.folder / "weights").write_bytes(os.urandom(CHANGE_BYTES))
            before = _bytes_sent()
            synced = project.fab("sync")
            uploads = (_bytes_sent() - before) / CHANGE_BYTES
            _check(cloud, nodes, "weights")
            commands = Series()
            for _ in range(stage.options.repeats):
                commands.append(project.fab("run-command", "--command", "echo is {{node}}"))
                answers = commands[-1].text.count("\nis ")
                require(answers == nodes, f"{answers} of {nodes} nodes answered")
    rows = [
        [2, 0, 0, least.seconds, least.lab_cpu_s],
        [nodes, slowest_s, sum(delays_s), sample.seconds, sample.lab_cpu_s],
    ]
    table(
        ["Nodes", "Slowest boot", "All boots, summed", "`launch`", "Lab CPU"],
        [[count, *(f"{figure(seconds)} s" for seconds in rest)] for count, *rest in rows],
    )
    say(
        f"Once each. `launch` ended {figure(after_s)} s after the slowest worker had booted. A "
        f"`sync` of {CHANGE_BYTES / 1e6:g} MB then took {figure(synced.seconds)} s, and "
        f"`run-command` takes {figure(commands.median())} s. Lab CPU leaves out the stand-in's API."
    )
    what = "time against the slowest boot plus a launch of two nodes"
    report.target(what, sample.seconds / (slowest_s + least.seconds), "≤", 1.25)
    report.target("`sync`: bytes that left this machine, against the change", uploads, "<", 1.5)


@contextlib.contextmanager
def _cluster(stage, server, delays_s):
    """Each worker's sshd starts after its delay. Yields the times of those starts, too."""
    import pytest

    from tests.cloud.account import Cloud

    with pytest.MonkeyPatch.context() as patch:
        cloud = Cloud(server, stage.folder / stage.unique("cloud"), patch)
        cloud.caches_pip = False
        cloud.set_quota(10_000)
        cloud.next_boots("hang", len(delays_s), WORKER)
        boots, timers, delays, start = [], [], iter(delays_s), cloud.start

        def release(host):
            boots.append(time.monotonic())
            host.release()

        def start_slowly(instance, call):
            start(instance, call)
            if WORKER.items() <= instance.tags.items():
                timers.append(threading.Timer(next(delays, 0), release, [instance.host]))
                timers[-1].start()

        patch.setattr(cloud, "start", start_slowly)
        aws = {"region": "us-west-2", "image": "ubuntu"}
        project = stage.project(provider="aws", workers={"count": len(delays_s)}, aws=aws)
        try:
            yield cloud, project, boots
        finally:
            for timer in timers:
                timer.cancel()
            cloud.close()
    require(not cloud.problems, "\n".join(cloud.problems))


def _check(cloud, nodes, name):
    have = sum(any(host.home.glob(f".clustertool/*/code/{name}")) for host in cloud.hosts())
    require(have == nodes, f"{have} of {nodes} nodes have {name}")


def _bytes_sent():
    """To all instances. It includes what the stand-in's API tells the master."""
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if "br0:" in line)
    return int(line.partition(":")[2].split()[8])
