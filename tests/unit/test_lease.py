"""Who may run the supervisor where machines share a home, and what ends it afterwards."""

import os
import subprocess
import sys
import time

import pytest

from clustertool.supervisor.hosting import lease
from clustertool.supervisor.hosting.lease import Claim, Lease, Sighting, Verdict, judge

OWN = Claim("login1", "boot", 7)
HERE, REBOOTED, OTHER = OWN._replace(pid=8), Claim("login1", "old", 8), Claim("login2", "x", 8)
LONG_S = lease.EXPIRY_S

CONTENDER = """
import pathlib, sys
from clustertool.supervisor.hosting.lease import Lease
lease = Lease(pathlib.Path(sys.argv[1]), "login1")
print("ready", flush=True), input()
print(lease.acquire(), flush=True)
import select
while not select.select([0], [], [], 0.1)[0]:
    lease.renew()
"""
GUARDED = """
import signal
from clustertool.supervisor.server import set_up_process
set_up_process()
signal.pause()
"""


def seen(is_alive=False, is_renewed=False, watched_s=0.0, age_s=0.0):
    return Sighting(is_alive, is_renewed, watched_s, age_s)


@pytest.mark.parametrize(
    ("claim", "sighting", "verdict"),
    [
        (HERE, seen(is_alive=True), Verdict.HELD),
        (HERE, seen(), Verdict.FREE),
        # One that hangs keeps it until its supervisor has certainly ended.
        (HERE, seen(is_alive=True, watched_s=20, age_s=40), Verdict.UNKNOWN),
        (HERE, seen(is_alive=True, watched_s=20, age_s=LONG_S), Verdict.FREE),
        (REBOOTED, seen(), Verdict.UNKNOWN),
        (REBOOTED, seen(watched_s=lease.WATCH_S), Verdict.FREE),
        (REBOOTED, seen(is_renewed=True), Verdict.HELD),  # another machine of the same name
        (OTHER, seen(watched_s=lease.VALID_S, age_s=lease.VALID_S), Verdict.UNKNOWN),
        (OTHER, seen(watched_s=lease.WATCH_S, age_s=LONG_S), Verdict.FREE),
        # Clocks that differ, either way.
        (OTHER, seen(age_s=3600), Verdict.UNKNOWN),
        (OTHER, seen(is_renewed=True, age_s=3600), Verdict.HELD),
        (OTHER, seen(watched_s=LONG_S, age_s=-3600), Verdict.FREE),
        (OTHER._replace(pid=lease.RESERVED), seen(watched_s=10), Verdict.UNKNOWN),
        (OTHER._replace(pid=lease.RELEASED), seen(), Verdict.FREE),
    ],
)
def test_a_claim_is_free_only_when_its_supervisor_has_ended(claim, sighting, verdict):
    assert judge(claim, OWN, sighting) is verdict


def test_of_many_that_start_at_once_one_gets_it_and_the_next_when_that_has_died(tmp_path):
    command, pipes = [sys.executable, "-c", CONTENDER, tmp_path], subprocess.PIPE
    crowd = [subprocess.Popen(command, stdin=pipes, stdout=pipes, bufsize=0) for _ in range(6)]
    assert {one.stdout.readline() for one in crowd} == {b"ready\n"}
    for one in crowd:
        one.stdin.write(b"\n")
    assert sorted(one.stdout.readline() for one in crowd) == [b"False\n"] * 5 + [b"True\n"]
    late = Lease(tmp_path, "login1")
    assert (late.acquire(), late.renew()) == (False, False)
    for one in crowd:
        one.communicate()
    assert (late.acquire(), late.renew()) == (True, True)


def test_a_claim_that_a_power_cut_emptied_blocks_nobody(tmp_path):
    (tmp_path / "9").touch()
    assert Lease(tmp_path, "login1").acquire()
    assert os.listdir(tmp_path) == ["10"]


@pytest.mark.parametrize("watchdog", ["dies", "hangs"])
def test_a_supervisor_ends_when_its_watchdog(watchdog):
    theirs, ours = os.pipe()
    env = os.environ | {lease.DEADLINES: str(theirs)}
    process = subprocess.Popen([sys.executable, "-c", GUARDED], env=env, pass_fds=[theirs])
    with open(theirs), open(ours, "wb") as pipe:
        lease.extend(ours, time.monotonic() + (3600 if watchdog == "dies" else -lease.VALID_S))
        if watchdog == "dies":
            pipe.close()
        assert process.wait(lease.VALID_S - 1) == 1
