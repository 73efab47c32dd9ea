"""What a trial costs: its overhead, the gap before the next, and the share of time that is work."""

import functools
import itertools
import json
import statistics
import tempfile

from benchmarks.measure import Contender, require
from benchmarks.report import comparison, say
from benchmarks.stage import PEERS, PEERS_PYTHON, ratio
from tests.support.lab import UNSHARE

OURS, PARALLEL, RAY = "clustertool", "GNU parallel over ControlMaster", "Ray Tune, on one host"
HOSTS = 8
GAP_RTT_MS = 50


class Stamps:
    """Each trial notes its host, start and end in a shared file. The hosts share one clock."""

    def __init__(self, stage):
        self.path = stage.lab.shared / stage.unique("stamps")
        self.path.touch()
        self.path.chmod(0o666)

    def around(self, work):
        note = f"echo $HOSTNAME $began $EPOCHREALTIME >>/srv/{self.path.name}"
        return f"began=$EPOCHREALTIME; {work}; {note}"

    def count(self):
        return self.path.read_bytes().count(b"\n")

    def read(self, expected=None):
        rows = [line.split() for line in self.path.read_text().split("\n")[:-1]]
        require(expected in (None, len(rows)), f"{len(rows)} trials ran, not {expected}")
        return sorted((host, float(began), float(ended)) for host, began, ended in rows)


def no_op(stage, report):
    hosts, count = stage.hosts(HOSTS), stage.options.trials
    few = stage.options.slow_repeats
    stage.open_masters(hosts)

    def rated(name, run, trials, **options):
        def with_rate():
            sample = run(trials)
            sample.facts |= {"trials": trials, "rate": trials / sample.seconds}
            sample.facts["cpu"] = 1000 * sample.lab_cpu_s / trials
            return sample

        return Contender(name, with_rate, **options)

    def ray(trials):
        sample, stamps = _ray(stage, trials, len(hosts), 0)
        sample.facts["running"] = trials / _span_s(stamps)
        return sample

    with stage.launched(hosts, slots=1) as project:
        ours = functools.partial(project.finish_sweep, "true {{a}}-{{b}}")
        parallel = functools.partial(_parallel, stage, hosts, 1, "true")
        for rtt_ms in stage.links():
            report.section(f"{count:,} no-op trials on {len(hosts)} hosts of one slot", rtt_ms)
            contenders = [rated(OURS, ours, count), rated(PARALLEL, parallel, max(8, count // 5))]
            contenders += [] if rtt_ms else [rated(RAY, ray, max(8, count // 20), most=few)]
            series = stage.compare(contenders, few if rtt_ms else None)
            more = [("Trials", "trials", ""), ("CPU a trial", "cpu", " ms")]
            comparison(series, "rate", "/s", [*more, ("Once started", "running", "/s")])
            speed = ratio(series, [OURS], PARALLEL, "rate")
            report.target("rate against GNU parallel", speed, "≥", 5, 10)


def gap(stage, report):
    hosts = stage.hosts(HOSTS)
    count = 15 * len(hosts)
    stage.open_masters(hosts)

    def gaps_of(run):
        stamps = Stamps(stage)
        sample = run(stamps.around("sleep 0.2"), count)
        gaps = [b[1] - a[2] for a, b in itertools.pairwise(stamps.read(count)) if a[0] == b[0]]
        slow = statistics.quantiles(gaps, n=20, method="inclusive")[-1]
        sample.facts |= {"gap": statistics.median(gaps), "slow": slow, "longest": max(gaps)}
        return sample

    with stage.launched(hosts, slots=1) as project:
        runs = {OURS: project.finish_sweep, PARALLEL: functools.partial(_parallel, stage, hosts, 1)}
        for rtt_ms in stage.links([max(stage.options.rtt_ms) or GAP_RTT_MS]):
            report.section("From a trial's end to the next one's start in its slot", rtt_ms)
            series = stage.compare(
                [Contender(name, functools.partial(gaps_of, run)) for name, run in runs.items()],
                stage.options.slow_repeats,
            )
            more = [("95th percentile", "slow", " s"), ("Longest", "longest", " s")]
            comparison(series, "gap", more=more)
            say(f"Of {count} trials of 0.2 s on {len(hosts)} hosts, by the trials' own clocks.")
            if OURS in series:
                report.target("median gap", series[OURS].median("gap"), "<", 0.1, unit=" s")


def one_second(stage, report):
    hosts, rounds = stage.hosts(HOSTS), stage.options.seconds
    slots = 2 * len(hosts)
    stage.open_masters(hosts)

    def judged(sample, stamps):
        ideal_s = len(stamps) / slots
        sample.facts["running"] = 100 * ideal_s / _span_s(stamps)
        sample.facts |= {"whole": 100 * ideal_s / sample.seconds, "trials": len(stamps)}
        return sample

    def over_ssh(run, count):
        stamps = Stamps(stage)
        return judged(run(stamps.around("sleep 1"), count), stamps.read(count))

    with stage.launched(hosts, slots=2) as project:
        count, parallel = rounds * slots, functools.partial(_parallel, stage, hosts, 2)
        fewer = max(1, rounds // 2) * slots
        contenders = [
            Contender(OURS, lambda: over_ssh(project.finish_sweep, count)),
            Contender(PARALLEL, lambda: over_ssh(parallel, fewer)),
            Contender(RAY, lambda: judged(*_ray(stage, fewer, slots, 1))),
        ]
        for rtt_ms in stage.links():
            report.section(f"One-second trials on {slots} slots", rtt_ms)
            series = stage.compare(
                contenders[:2] if rtt_ms else contenders, stage.options.slow_repeats
            )
            more = [("Trials", "trials", ""), ("As a whole process", "whole", "%")]
            comparison(series, "running", "%", more)
            say(
                "Of the ideal throughput, from the first trial's start to the last one's end. Ray "
                "starts its workers meanwhile, so it would do better over a longer sweep."
            )
            if OURS in series:
                share = series[OURS].median("running")
                report.target("throughput, first start to last end", share, "≥", 97, 99, "%")


def _span_s(stamps):
    return max(ended for _, _, ended in stamps) - min(began for _, began, _ in stamps)


def _parallel(stage, hosts, slots, command, count):
    log = stage.folder / stage.unique("joblog")
    logins = ",".join(f"{slots}/{host.address}" for host in hosts)
    options = ["--will-cite", "--plain", "--ssh", f"ssh -F {stage.warm_config}", "--joblog", log]
    words = [*options, "-S", logins, f"{command} # {{}}", ":::", *range(count)]
    sample = stage.run("parallel", *words, env={"PARALLEL_HOME": str(stage.folder)})
    exits = [line.split("\t")[6] for line in log.read_text().splitlines()[1:]]
    require(exits == ["0"] * count, f"GNU parallel: {exits.count('0')} of {count} jobs succeeded")
    return sample


def _ray(stage, count, slots, seconds):
    """In namespaces of its own, with nothing but loopback. Its sockets need a short path."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        inside = ["bash", "-c", 'ip link set lo up && "$@"; exit $?', "bash"]
        script = [PEERS_PYTHON, PEERS / "ray_tune.py", home, count, slots, seconds]
        sample = stage.run(*UNSHARE, *inside, *script)
    stamps = json.loads(sample.text.splitlines()[-1])
    require(len(stamps) == count, f"Ray Tune: {len(stamps)} of {count} trials have a result")
    return sample, stamps
