"""Commands on many hosts, one host's long output, and start-up."""

import base64
import json
import os
import re
import sys

from benchmarks.measure import Contender, megabytes, require
from benchmarks.report import comparison, say
from benchmarks.stage import PEERS, PEERS_PYTHON, addresses, ratio
from tests.support.helpers import FAB

LAUNCHED, UNLAUNCHED = "clustertool, launched", "clustertool, not launched"
WARM_PDSH, THREADING_GROUP = "pdsh over ControlMaster", "Fabric ThreadingGroup, cold"
NAMING = "uname -sn"  # no error message or prefix reads "Linux node7"
LINE_BYTES = 100


def run_command(stage, report):
    hosts, launched = stage.hosts(), stage.whole_cluster()
    unlaunched, everyone = stage.project(hosts), addresses(hosts)
    stage.open_masters(hosts)

    def answering(name, run, **options):
        def checked():
            sample = run()
            answers = sorted(re.findall(r"Linux (node\d+)", sample.text))
            wanted = sorted(host.name for host in hosts)
            require(answers == wanted, f"{name}: {len(answers)} answers from {len(hosts)} hosts")
            return sample

        return Contender(name, checked, **options)

    def ours(project):
        return lambda: project.fab("run-command", "--command", NAMING)

    def script(python, name):
        return lambda: stage.run(python, PEERS / name, stage.lab.key, NAMING, *everyone)

    def clush(config):
        options = ["--nostdin", "-S", "-f", len(hosts), "-o", f"-F {config}"]
        return lambda: stage.run("clush", *options, "-w", ",".join(everyone), NAMING)

    for rtt_ms in stage.links():
        report.section(f"`run-command` on {len(hosts)} hosts", rtt_ms)
        most = stage.options.slow_repeats if rtt_ms else None
        peers = {
            "pdsh, cold": lambda: _pdsh(stage, stage.cold_config, hosts, NAMING),
            "clush, cold": clush(stage.cold_config),
            "parallel-ssh, cold": script(PEERS_PYTHON, "parallel_ssh.py"),
            THREADING_GROUP: script(sys.executable, "threading_group.py"),
        }
        series = stage.compare(
            [
                answering(LAUNCHED, ours(launched), warms_up=True),
                answering(WARM_PDSH, lambda: _pdsh(stage, stage.warm_config, hosts, NAMING)),
                answering("clush over ControlMaster", clush(stage.warm_config), most=most),
                answering(UNLAUNCHED, ours(unlaunched), most=most),
                *(answering(name, run, most=most) for name, run in peers.items()),
            ]
        )
        comparison(series)
        say("ThreadingGroup and parallel-ssh check no host key; the others do.")
        warm, cold = ratio(series, [WARM_PDSH], LAUNCHED), ratio(series, peers, LAUNCHED)
        report.target("launched: speed against pdsh over ControlMaster", warm, "≥", 2, 2.7)
        report.target("launched: speed against the best cold peer", cold, "≥", 6)
        fabric = ratio(series, [THREADING_GROUP], UNLAUNCHED)
        report.target("not launched: speed against ThreadingGroup", fabric, ">", 1)
        best = ratio(series, peers, UNLAUNCHED)
        report.target(
            "not launched: time against the best cold peer", best and 1 / best, "≤", 1.15, 1
        )


def list_idle(stage, report):
    hosts, launched = stage.hosts(), stage.whole_cluster()
    stage.open_masters(hosts)

    def ours():
        sample = launched.fab("list-idle-instances", "--json")
        idle = {node["name"] for node in json.loads(sample.text)}
        require(idle == set(addresses(hosts)), f"{len(idle)} of {len(hosts)} hosts are idle")
        return sample

    def pdsh():
        sample = _pdsh(stage, stage.warm_config, hosts, "ps -eo pid,user,pcpu,args")
        answered = set(re.findall(r"^(\S+): +PID ", sample.text, re.M))
        require(answered == set(addresses(hosts)), f"pdsh: {len(answered)} hosts answered")
        return sample

    for rtt_ms in stage.links():
        report.section(f"`list-idle-instances` on {len(hosts)} launched hosts", rtt_ms)
        peer = f"{WARM_PDSH}, running ps"
        series = stage.compare([Contender(LAUNCHED, ours), Contender(peer, pdsh)])
        comparison(series)
        report.target("speed against pdsh", ratio(series, [peer], LAUNCHED), "≥", 1, 2)


def long_output(stage, report):
    (host,) = hosts = stage.hosts(1)
    size_mb, streamed = stage.options.megabytes, f"{LAUNCHED}, --stream"
    lines = size_mb * 1_000_000 // LINE_BYTES
    line = base64.b64encode(os.urandom(LINE_BYTES))[: LINE_BYTES - 1] + b"\n"
    (stage.lab.shared / "long").write_bytes(line * lines)
    stage.open_masters(hosts)
    peak_file = stage.folder / "peak"

    def printing(name, *command, project=None, copies=1):
        def run():
            words = ["time", "-f", "%M", "-o", peak_file, *command, "cat" + " /srv/long" * copies]
            sample = stage.run(*words, folder=project and project.folder)
            with sample.output.open("rb") as output:
                arrived = sum(text.endswith(line) for text in output)
            require(arrived == lines * copies, f"{name}: {arrived} of {lines * copies} lines")
            sample.facts["peak"] = int(peak_file.read_text()) * 1024 / 1e6
            if project is launched:
                sample.facts["supervisor"] = megabytes(launched.supervisor)
            return sample

        return Contender(name, run)

    with stage.launched(hosts) as launched:
        ours, stream = (
            [FAB, "run-command", "--command"],
            [FAB, "run-command", "--stream", "--command"],
        )
        contenders = [
            printing(LAUNCHED, *ours, project=launched),
            printing(streamed, *stream, project=launched),
            printing(UNLAUNCHED, *ours, project=stage.project(hosts)),
            printing("ssh", "ssh", "-F", stage.cold_config, host.address),
            printing("ssh over ControlMaster", "ssh", "-F", stage.warm_config, host.address),
        ]
        memory = [("Peak", "peak", " MB"), ("Supervisor's peak", "supervisor", " MB")]
        for rtt_ms in stage.links():
            report.section(f"{size_mb} MB of output from one host", rtt_ms)
            series = stage.compare(contenders, stage.options.slow_repeats if rtt_ms else None)
            comparison(series, more=memory)
            report.target("time against ssh", ratio(series, [LAUNCHED], "ssh"), "≤", 2, 1.2)
        report.section(f"Memory for {size_mb} and {5 * size_mb} MB of output, with --stream")
        sizes = {f"{n * size_mb} MB": n for n in (1, 5)}
        series = stage.compare(
            [printing(name, *stream, project=launched, copies=n) for name, n in sizes.items()], 1
        )
        comparison(series, more=memory)
        small, large = sizes
        for whose, fact in (("fab", "peak"), ("the supervisor", "supervisor")):
            report.target(f"growth of {whose}", ratio(series, [large], small, fact), "≤", 1.25)
    (stage.lab.shared / "long").unlink()


def start_up(stage, report):
    ours, empty = stage.project(), stage.project()
    (empty.folder / "fabfile.py").write_text("")

    def listing():
        sample = ours.fab("--list")
        require("run-command" in sample.text, "the tasks were not listed")
        return sample

    def nothing():
        sample = stage.run(FAB, "--list", folder=empty.folder, statuses=(1,))
        require("No tasks" in sample.output.with_suffix(".errors").read_text(), "fab broke")
        return sample

    report.section("`fab --list`")
    runs = {"clustertool": listing, "an empty fabfile": nothing}
    contenders = [Contender(name, run, warms_up=True) for name, run in runs.items()]
    series = stage.compare(contenders, 5 * stage.options.repeats)
    comparison(series)
    slowdown = ratio(series, ["clustertool"], "an empty fabfile")
    report.target("time against an empty fabfile", slowdown, "≤", 1.15)


def _pdsh(stage, config, hosts, command):
    options = ["-S", "-R", "ssh", "-l", "ubuntu", "-f", len(hosts)]
    env = {"PDSH_SSH_ARGS_APPEND": f"-F {config}"}
    return stage.run("pdsh", *options, "-w", ",".join(addresses(hosts)), command, env=env)
