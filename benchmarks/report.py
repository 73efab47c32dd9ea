"""Markdown, printed as it is measured."""

import math
import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil
from tabulate import tabulate

from benchmarks.stage import PEERS_PYTHON
from tests.support.helpers import ROOT

_SIGNS = {"≥": float.__ge__, ">": float.__gt__, "≤": float.__le__, "<": float.__lt__}
_VERSION_FLAGS = {
    "OpenSSH": ["ssh", "-V"],
    "pdsh": ["pdsh", "-V"],
    "clush": ["clush", "--version"],
    "GNU parallel": ["parallel", "--version"],
    "rsync": ["rsync", "--version"],
}


def figure(value):
    """Three significant digits, and no exponent."""
    if isinstance(value, int):
        return f"{value:,}"
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{min(decimals, 4)}f}"


def spread(values, unit):
    return "" if len(values) < 2 else f"{figure(min(values))} to {figure(max(values))}{unit}"


def table(headers, rows):
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n", flush=True)


def say(text):
    print(text, end="\n\n", flush=True)


def comparison(series, fact=None, unit=" s", more=()):
    """Ratios are to the first contender. `more` are further columns: heading, fact and unit."""
    if not series:
        return
    first = next(iter(series.values())).median(fact)
    rows = [
        [
            name,
            figure(samples.median(fact)) + unit,
            spread(samples.values(fact), unit),
            len(samples),
            f"{samples.median(fact) / first:.2f}",
            f"{samples.lab_cpu_s:.2f} s",
            *(
                figure(samples.median(key)) + suffix if key in samples[0].facts else ""
                for _, key, suffix in more
            ),
        ]
        for name, samples in series.items()
    ]
    headers = ["", "Median", "Range", "Samples", "Ratio", "Lab CPU"]
    table(headers + [heading for heading, _, _ in more], rows)


class Report:
    def __init__(self):
        self.has_failed = False
        self._title = ""
        self._targets = []

    def section(self, title, rtt_ms=0):
        self._title = title + (f", at {rtt_ms:g} ms round trip" if rtt_ms else "")
        say(f"### {self._title}")

    def target(self, what, value, sign, must, aim=None, unit="x"):
        """A value of None is for a contender that was skipped."""
        if value is None:
            return

        def reaches(bound):
            return _SIGNS[sign](float(value), float(bound))

        verdict = "met" if reaches(must) else "**missed**"
        verdict += ", and the aim" if aim and reaches(aim) else ""
        bounds = f"{sign} {must:g}{unit}" + (f" (aim {aim:g}{unit})" if aim else "")
        self._targets.append([self._title, what, figure(value) + unit, bounds, verdict])
        say(f"- {what}: {figure(value)}{unit}, against {bounds}: {verdict}")

    def failure(self, row, error):
        self.has_failed = True
        self._targets.append([row, "", "", "", "**failed**"])
        say(f"**`{row}` failed.**\n\n```\n{error}\n```")

    def summary(self):
        if not self._targets:
            return
        say("### Targets")
        table(["Work", "Measure", "Result", "Target", ""], self._targets)


def describe_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = psutil.virtual_memory().total / 2**30
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    say(
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, {system}, Linux {platform.release()}; load {os.getloadavg()[0]:.1f} "
        "at the start. Clients and hosts share the cores; Lab CPU is the time of them all."
    )
    commit = _output(["git", "-C", ROOT, "describe", "--always", "--dirty"]).strip()
    versions = {"clustertool": commit, "Python": platform.python_version()}
    versions |= {"Fabric": version("fabric"), "paramiko": version("paramiko")}
    for name, command in _VERSION_FLAGS.items():
        versions[name] = re.search(r"\d[\w.]+", _output(command))[0]
    for name in ("parallel-ssh", "Ray"):
        code = f"from importlib.metadata import version; print(version('{name}'))"
        versions[name] = _output([PEERS_PYTHON, "-c", code]).strip()
    say(", ".join(f"{name} {number}" for name, number in versions.items()) + ".")


def _output(command):
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout + done.stderr
