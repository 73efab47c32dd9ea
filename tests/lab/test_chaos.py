"""100 real trials on 8 real hosts, while hosts, links and our own processes fail.

`CHAOS_SEED` picks other faults, and `-s` shows the figures.
"""

import collections
import json
import os
import random
import signal
import time
from pathlib import Path

import pytest

from tests.support.faults import kill_one
from tests.support.helpers import PATIENCE_S, is_alive, wait_until
from tests.support.lab import trainee

HOSTS, SLOTS, TRIALS, STEPS, STEP_S = 8, 2, 100, 60, 0.2
TIMEOUTS = {"connect": 3, "silence": 3, "node_lost": 8}
FAULTS = 4 * [
    *("power_off", "reboot", "short_partition", "long_partition"),
    *("kill_supervisor", "kill_agent", "kill_runner"),
]


class Chaos:
    """Each fault is a generator. It yields the conditions that it waits for before it goes on."""

    def __init__(self, lab, project, sweep, seed):
        self.chance = random.Random(seed)
        self._lab, self._project, self._sweep = lab, project, sweep
        self._under_way = {}  # each with its host and its condition
        self._is_unsupervised = False

    def begin(self, kind):
        host = self.chance.choice(wait_until(self._targets))
        self._under_way[getattr(self, kind)(host)] = host, lambda: True
        self.go_on()

    def go_on(self):
        """True once every fault is over."""
        for fault, (host, condition) in list(self._under_way.items()):
            if condition():
                self._under_way[fault] = host, next(fault, None)
                if not self._under_way[fault][1]:
                    del self._under_way[fault]
        return not self._under_way

    def power_off(self, host):
        host.power_off()
        yield from self._until_given_up(host)
        host.reboot()

    def reboot(self, host):
        host.reboot()
        yield lambda: True

    def short_partition(self, host):
        host.disconnect()
        yield after(self.chance.uniform(1, TIMEOUTS["node_lost"] - 2))
        host.reconnect()

    def long_partition(self, host):
        host.disconnect()
        yield from self._until_given_up(host)
        host.reconnect()

    def kill_supervisor(self, host):
        yield lambda: not self._is_unsupervised
        self._sweep.status()
        pid = self._project.daemon_pid("supervisor")
        os.kill(pid, signal.SIGKILL)
        self._is_unsupervised = True
        wait_until(lambda: not is_alive(pid))
        yield after(self.chance.uniform(0, 4))
        self._sweep.status()  # any command starts it again
        self._is_unsupervised = False

    def kill_agent(self, host):
        yield lambda: kill_one(host, "agent")

    def kill_runner(self, host):
        yield lambda: kill_one(host, "attempts/*/claim")

    def _until_given_up(self, host):
        yield after(TIMEOUTS["node_lost"])
        yield (
            lambda: (
                not any(
                    (result.state, result.node) == ("running", host.name)
                    for result in self._sweep.results()
                )
            )
        )

    def _targets(self):
        self.go_on()
        troubled = [host for host, _ in self._under_way.values()]
        return [h for h in self._lab.hosts if h not in troubled and h.runs("trainee.py")]


def after(seconds):
    end = time.monotonic() + seconds
    return lambda: time.monotonic() >= end


def audit_of(folder):
    """What the script itself noted, by its seed."""
    return {
        int(path.name): [(what, int(step)) for what, step, _ in map(str.split, lines)]
        for path in folder.iterdir()
        for lines in [path.read_text().split("\n")[:-1]]
    }


@pytest.mark.timeout(900)
def test_a_hundred_trials_come_through_28_faults_with_one_right_result_each(lab, project):
    seed, began, audit = (
        int(os.environ.get("CHAOS_SEED", 0)),
        time.monotonic(),
        lab.shared / "audit",
    )
    audit.mkdir()
    audit.chmod(0o777)
    lab.start(HOSTS)
    project.write("trainee.py", Path(trainee.__file__).read_text())
    cluster = project.on(lab, slots=SLOTS, shared={"path": "/srv"}, timeouts=TIMEOUTS)
    sweep = cluster.submit(
        {
            "command": f"python3 trainee.py {{{{seed}}}} {STEPS} {STEP_S} /srv/audit",
            "resume_args": "--resume {{checkpoint}}",
            "parameters": {"seed": list(range(TRIALS))},
            "keep_checkpoints": 2,
            "on_finish": ["echo ran >>/srv/hook"],
        }
    )

    def steps_done():
        chaos.go_on()
        time.sleep(0.2)
        return sum(path.read_text().count("step ") for path in audit.iterdir())

    # Paced by the work done, so that on a machine of any speed each fault meets running trials.
    chaos = Chaos(lab, project, sweep, seed)
    for number, kind in enumerate(chaos.chance.sample(FAULTS, len(FAULTS)), 1):
        due = 0.8 * TRIALS * STEPS * number / len(FAULTS)
        wait_until(lambda due=due: steps_done() >= due)
        chaos.begin(kind)
    wait_until(chaos.go_on)
    results = sweep.wait(4 * PATIENCE_S)
    wait_until(lambda: not any(host.runs("trainee.py") for host in lab.hosts))
    wait_until(lambda: not list(lab.folder.glob("*/home/ubuntu/.clustertool/*/nodes/*/attempts/*")))

    noted = audit_of(audit)
    counts = collections.Counter(what for lines in noted.values() for what, _ in lines)
    history = [attempt for result in results for attempt in result.history]
    figures = {
        "seed": seed,
        "seconds": round(time.monotonic() - began),
        "faults": collections.Counter(FAULTS),
        "attempts": len(history),
        "resumed": sum(bool(attempt.checkpoint) for attempt in history),
        "fenced": len(list(lab.shared.glob("test-*/sweeps/sweep/????????????.*"))),
        "set aside": sum("is incomplete" in note for a in history for note in a.notes),
        "restored": sum("was restored" in note for a in history for note in a.notes),
        "steps redone": counts["step"] - TRIALS * STEPS,
    }
    print(json.dumps(figures))

    assert [(r.params, r.history) for r in results if r.state != "succeeded"] == []
    assert (counts["second-writer"], counts["torn"]) == (0, 0)
    assert {r.params["seed"]: r.metrics["digest"] for r in results} == {
        n: trainee.digest_after(n, STEPS) for n in range(TRIALS)
    }
    for result in results:
        assert [a.outcome for a in result.history].count("succeeded") == 1
        starts = [step for what, step in noted[result.params["seed"]] if what == "began"]
        assert len(starts) <= result.attempts
    for curve in sweep.curves():
        steps, digests = curve.series("digest", "step")
        assert steps == list(range(1, STEPS + 1)), curve.result.history
        n = curve.result.params["seed"]
        assert digests == [trainee.digest_after(n, int(step)) for step in steps]
    assert figures["resumed"], "no fault met a trial"
    assert figures["fenced"], "no trial moved from a silent node"
    assert (lab.shared / "hook").read_text() == "ran\n"

    project.fab("shutdown")
    assert [host.runs("python") for host in lab.hosts] == [[]] * HOSTS
