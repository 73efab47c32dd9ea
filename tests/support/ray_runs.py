"""A Ray driver, and checks for what Ray leaves or sends."""

import shlex
import sys
from pathlib import Path

BIN = Path(sys.prefix).resolve() / "bin"
ACTIVATE = f"PATH={shlex.quote(str(BIN))}:$PATH"

# Asks every node about itself, through a module of the user's. With an argument, it then waits
# for that file, and on TERM asks again, as a driver does that saves.
DRIVER = """
import json, os, signal, sys, time
import ray
import asked

def ask():
    nodes = sorted(ray.nodes(), key=lambda node: node["NodeName"])
    pinned = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    task = ray.remote(asked.whoami)
    homes = [task.options(scheduling_strategy=pinned(n["NodeID"], False)).remote() for n in nodes]
    return [[home, node["Resources"].get("GPU", 0)] for home, node in zip(ray.get(homes), nodes)]

ray.init()
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
sys.stdout.write(f"nodes {json.dumps(ask())} started\\n")  # whole: Ray prints from a thread
while sys.argv[1:] and not os.path.exists(sys.argv[1]) and not stops:
    time.sleep(0.05)
sys.stdout.write(f"{'saved' if stops else 'score=1'} {len(ask())}\\n")
"""
ASKED = "import socket\ndef whoami():\n    return socket.gethostname()\n"


def stray_packets(snmp):
    """Tries at an address outside the lab, and at a name, since names are asked for by UDP."""
    lines = [line.split() for line in snmp.splitlines()]
    pairs = zip(lines[::2], lines[1::2], strict=True)
    counts = {row[0] + n: int(v) for row, values in pairs for n, v in zip(row[1:], values[1:])}  # noqa: B905
    return counts["Ip:OutNoRoutes"], counts["Udp:OutDatagrams"]


def on_ray(name, command="python src/driver.py", **keys):
    return {"name": name, "command": command, "nodes": 2, "launcher": "ray", **keys}


def traces(host):
    """Of a trial's Ray. The user's own keeps to /tmp/ray."""
    marked = "grep -alE '^CLUSTERTOOL_PART=' -z /proc/[0-9]*/environ 2>/dev/null"
    files = "find /tmp/ray-* /dev/shm/* -maxdepth 0 2>/dev/null"
    return host.run(f"{marked}; {files}; true").split() + host.runs("/tmp/ray-trial-")
