"""The processor time of a test run, with that of its daemons and lab hosts."""

import contextlib
import os
from pathlib import Path

_powered_off_s = 0.0


def used_s():
    """Outside the lab's PID namespace, daemons are left out."""
    if os.getppid() != 1 or not Path("/proc/1/stat").exists():
        return sum(os.times()[:4])
    return _powered_off_s + sum(_by_pid(Path("/proc")).values())


def count_before_power_off(proc):
    """When a host's process 1 is killed, the kernel adds the others' times to no parent's."""
    global _powered_off_s
    _powered_off_s += sum(seconds for pid, seconds in _by_pid(proc).items() if pid != "1")


def _by_pid(proc):
    """Each with the children that it has reaped."""
    found = {}
    with contextlib.suppress(OSError):
        for pid in filter(str.isdigit, os.listdir(proc)):
            with contextlib.suppress(OSError):
                ticks = (proc / pid / "stat").read_bytes().rpartition(b") ")[2].split()[11:15]
                found[pid] = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return found
