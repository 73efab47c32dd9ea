"""The supervisor and the agents with a long queue, under a flood of output, and at rest."""

import contextlib
import itertools
import json
import statistics
import threading
import time

from benchmarks.measure import Series, cpu_s, lab_cpu_s, megabytes, require
from benchmarks.report import figure, say, spread, table
from benchmarks.stage import pythons_by_host
from benchmarks.trials import HOSTS, Stamps
from tests.support.helpers import wait_until

PATIENCE_S = 600
SETTLE_S = 3
TICK_S = 0.1


def long_queue(stage, report):
    hosts, longest = stage.hosts(HOSTS), stage.options.queued
    report.section(f"{longest:,} queued trials on {len(hosts)} hosts")
    short, long = (
        _queue(stage, hosts, count, longest // 100) for count in (longest // 10, longest)
    )
    units = {
        "Submit": " s",
        "`status`": " s",
        "`status` while they sleep": " s",
        "Supervisor's peak": " MB",
        "Time a trial": " ms",
        "Supervisor's CPU a trial": " ms",
        "Lab CPU a trial": " ms",
    }
    rows = [
        [name, *(figure(m[name]) + unit for m in (short, long))] for name, unit in units.items()
    ]
    table(["", f"{longest // 10:,} queued", f"{longest:,} queued"], rows)
    say(f"Costs are over {longest // 100:,} no-op trials, which go on running during `status`.")
    for name, bound in (("Submit", 10), ("`status`", 1), ("Supervisor's peak", 300)):
        report.target(name.lower(), long[name], "<", bound, unit=units[name])
    for name in ("Time a trial", "Supervisor's CPU a trial"):
        what = f"{name[0].lower()}{name[1:]}, against a tenth of the queue"
        report.target(what, long[name] / short[name], "≤", 1.5)


def _queue(stage, hosts, count, window):
    stamps, slow = Stamps(stage), stage.lab.shared / stage.unique("slow")
    with stage.launched(hosts, slots=1) as project:

        def reading(after):
            wait_until(lambda: stamps.count() >= after, PATIENCE_S)
            return stamps.count(), time.perf_counter(), cpu_s(project.supervisor), lab_cpu_s()

        work = f"[ ! -e /srv/{slow.name} ] || sleep 3600 # {{{{a}}}}-{{{{b}}}}\ntrue"
        submitted = project.sweep(stamps.around(work), count, "--detach")
        first = reading(2 * len(hosts))
        trials, *costs = (b - a for a, b in zip(first, reading(first[0] + window), strict=True))
        statuses = Series(project.fab("status") for _ in range(stage.options.repeats))
        slow.touch()  # as with real trials, which leave the cores of the client free
        calm = Series(project.fab("status") for _ in range(stage.options.repeats))
        peak = megabytes(project.supervisor)
        (sweep,) = json.loads(project.fab("status", "--json").text)["sweeps"]
        require(sum(sweep["counts"].values()) == count, f"the store has {sweep['counts']}")
        project.fab("cancel", "--yes")
    names = ("Time a trial", "Supervisor's CPU a trial", "Lab CPU a trial")
    return {
        "Submit": submitted.seconds,
        "`status`": statuses.median(),
        "`status` while they sleep": calm.median(),
        "Supervisor's peak": peak,
        **{name: 1000 * cost / trials for name, cost in zip(names, costs, strict=True)},
    }


def flood(stage, report):
    """Short trials share the loud one's host, so they share its agent and connection too."""
    hosts, size_mb = stage.hosts(1), 10 * stage.options.megabytes
    report.section(f"A trial that prints {size_mb:,} MB")
    quiet, loud = Stamps(stage), Stamps(stage)
    with stage.launched(hosts, slots=2) as project:

        def watch(is_over):
            began, statuses = time.time(), Series()
            with _peaks() as peak:
                while not (statuses and is_over()):
                    statuses.append(project.fab("status"))
            ends = [ended for _, _, ended in quiet.read() if ended > began]
            waits = [b - a for a, b in itertools.pairwise([began, *sorted(ends), time.time()])]
            return statuses, max(waits), peak[0], megabytes(project.supervisor)

        # Alone they would take both slots, so a sleeper holds the one that the flood will have.
        holder = project.sweep("sleep 3600 # {{a}}-{{b}}", 1, "--detach").facts["sweep"]
        project.sweep(quiet.around(f"sleep {TICK_S}"), 10_000, "--detach")
        wait_until(lambda: quiet.count() > 2)
        calm_until = time.monotonic() + SETTLE_S
        before = watch(lambda: time.monotonic() > calm_until)
        printing = f"yes 'step 7 loss=0.25 {'.' * 62}' | head -c {size_mb}000000"
        name = project.sweep(loud.around(printing), 1, "--detach").facts["sweep"]
        project.fab("cancel", "--name", holder, "--yes")
        deadline = time.monotonic() + PATIENCE_S
        during = watch(lambda: loud.count() or time.monotonic() > deadline)
        ((_, began, ended),) = loud.read(1)
        results = ("results", "--name", name, "--json")
        wait_until(lambda: json.loads(project.fab(*results).text)[0]["state"] == "succeeded")
        (log,) = hosts[0].home.glob(f".clustertool/*/sweeps/{name}/*/attempt-1.log")
        require(log.stat().st_size >= size_mb * 1_000_000, "the log is not whole")
        log.write_bytes(b"")  # or `shutdown` would fetch it
    headers = ["", "`status`", "Range", "Longest wait", "Largest on the node", "Supervisor's peak"]
    rows = [
        [when, f"{figure(statuses.median())} s", spread(statuses.values(), " s")]
        + [figure(value) + unit for value, unit in zip(rest, (" s", " MB", " MB"), strict=True)]
        for when, (statuses, *rest) in {"Before": before, "During": during}.items()
    ]
    table(headers, rows)
    say(
        f"It printed for {figure(ended - began)} s. The wait is between the ends of {TICK_S} s "
        "trials in the host's other slot."
    )
    growth = max(during[2] - before[2], during[3] - before[3])
    report.target("growth in memory", growth, "<", 50, unit=" MB")
    report.target("`status`, against before", during[0].median() / before[0].median(), "≤", 2)
    report.target("longest wait for another trial", during[1], "<", 1, unit=" s")


@contextlib.contextmanager
def _peaks():
    """Yields a list whose one item is the most that any of our processes on a host has held."""
    peak, is_over = [0.0], threading.Event()

    def look():
        while not is_over.wait(0.25):
            for pid in itertools.chain(*pythons_by_host().values()):
                with contextlib.suppress(OSError):
                    peak[0] = max(peak[0], megabytes(pid))

    looking = threading.Thread(target=look)
    looking.start()
    try:
        yield peak
    finally:
        is_over.set()
        looking.join()


def idle(stage, report):
    hosts, project = stage.hosts(), stage.whole_cluster()
    report.section(f"At rest on {len(hosts)} launched hosts")
    time.sleep(SETTLE_S)
    agents = list(pythons_by_host().values())
    require(len(agents) == len(hosts), f"{len(agents)} of {len(hosts)} hosts have an agent")

    def reading():
        groups = [[project.supervisor], *agents]
        return time.perf_counter(), *(sum(map(cpu_s, pids)) for pids in groups)

    first = reading()
    time.sleep(stage.options.seconds)
    seconds, *used = (b - a for a, b in zip(first, reading(), strict=True))
    supervisor, *shares = (100 * cpu / seconds for cpu in used)
    sizes = [sum(megabytes(pid, "VmRSS") for pid in pids) for pids in agents]
    rows = {
        "The supervisor": (supervisor, megabytes(project.supervisor, "VmRSS")),
        "The median agent": (statistics.median(shares), statistics.median(sizes)),
        "The most of any agent": (max(shares), max(sizes)),
    }
    table(
        ["", f"Of a core, over {seconds:.0f} s", "Resident"],
        [[name, f"{figure(cpu)}%", f"{figure(size)} MB"] for name, (cpu, size) in rows.items()],
    )
    report.target("the supervisor's share of a core", supervisor, "<", 3, unit="%")
    report.target("the largest agent", max(sizes), "<", 20, unit=" MB")
    report.target("the busiest agent's share of a core", max(shares), "<", 0.2, unit="%")
