"""The promises, judged by what really happens in the world and by what the store says of it."""

import collections
import contextlib
import json
import math
import zipfile

from clustertool.model.sweeps import SweepStage
from clustertool.results.curves import curve_of, rows_by_attempt
from clustertool.scheduler.retries import MAX_LOSSES_SINCE_SAVE
from tests.support.lab.trainee import digest_after

SWEEP = "s"


class BrokenPromiseError(Exception):
    pass


def require(condition, promise, *details):
    if not condition:
        raise BrokenPromiseError(" ".join([f"{promise}:", *map(str, details)]))


class Checks:
    def __init__(self, world):
        self._world = world
        self._writers, self._slots = {}, {}
        self._started = set()
        self._accepted = {}  # attempt numbers by trial, in the store that is in use
        self._ever_accepted = {}
        self._given_up = set()
        self._progress = {}  # by trial: its latest run, that one's machine, and its last good step
        self._hook_rounds = set()
        self._offline = (0.0, 0.0)
        self._commits = -1

    @contextlib.contextmanager
    def writing_in(self, folder, spec):
        key = spec["key"]
        require(key not in self._started, "no attempt starts twice", key)
        require(folder not in self._writers, "one writer a folder", key, self._writers.get(folder))
        finished = self._ever_accepted.get(spec["trial"], math.inf)
        require(spec["number"] <= finished, "finished work is not redone", key)
        self._started.add(key)
        self._writers[folder] = key
        self._world.tally["attempts run"] += 1
        try:
            yield
        finally:
            del self._writers[folder]

    @contextlib.contextmanager
    def running(self, machine, spec):
        slots = {(machine.id, gpu) for gpu in spec["env"]["CUDA_VISIBLE_DEVICES"].split(",")}
        require(len(slots) == self._world.plan.gpus, "the GPUs that it asked for", spec["key"])
        if self._world.scaling:
            self._world.scaling.trial_starts(machine)
        for slot in slots:
            require(slot not in self._slots, "one trial a slot", spec["key"], self._slots.get(slot))
            self._slots[slot] = spec["key"]
        try:
            yield
        finally:
            for slot in slots:
                del self._slots[slot]

    def loaded(self, path, spec):
        require(zipfile.is_zipfile(path), "no resume from a torn checkpoint", spec["key"], path)
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("state.json"))

    def resumed(self, machine, spec, step):
        self._world.say(f"{spec['key']} runs on {machine.id} from step {step}")
        number, last, good = self._progress.get(spec["trial"], (0, machine, 0))
        if spec["number"] > number:
            can_see = self._world.config.shared or last is machine
            is_due = can_see and not spec["rejected"]
            require(step >= good or not is_due, "the newest checkpoint", spec["key"], step, good)
            self._progress[spec["trial"]] = spec["number"], machine, step

    def saved(self, spec, step):
        number, machine, _ = self._progress[spec["trial"]]
        if number == spec["number"]:
            self._progress[spec["trial"]] = number, machine, step

    def hooks_run(self, round):
        unfinished = self._world.disk.unfinished()
        require(not unfinished, "hooks come last", unfinished)
        self._hook_rounds.add(round)

    def goes_offline(self, seconds):
        """A lone remote node is lost whatever silenced it, and on `aws` any may be alone."""
        world = self._world
        if not (world.rented or (world.host and len(world.machines) == 2)):
            noticed_s = 2 * world.config.timeouts.silence_s
            self._offline = world.now + noticed_s, world.now + seconds

    def store_was_restored(self):
        self._accepted.clear()
        self._commits = -1

    def after_step(self):
        world = self._world
        if self._commits == world.disk.commits:
            return
        self._commits = world.disk.commits
        scheduler = world.disk.scheduler_state(world.now)
        sweep = scheduler.sweeps[SWEEP]
        is_all = sweep.trials.keys() <= world.jobs.keys()
        is_all &= len(sweep.trials) + sweep.undrawn >= len(world.jobs)
        require(is_all, "no trial is lost", *sweep.trials)
        require(world.disk.settings(SWEEP).keys() == sweep.trials.keys(), "the store knows all")
        # What a restored store starts in ignorance of an attempt may be one too many.
        most = (
            not world.tally["master restored from a copy that is behind"]
            and world.plan.max_parallel
        )
        require(not most or len(sweep.running) <= most, "max_parallel", *sweep.running)
        current = collections.Counter(
            a.trial for a in scheduler.attempts.values() if not a.abandoned
        )
        for id, trial in sweep.trials.items():
            require(current[id] == (trial.state == "running"), "no trial is lost", trial)
            if trial.state == "succeeded" or id in self._accepted:
                accepted = self._accepted.setdefault(id, trial.attempts)
                is_kept = (trial.state, trial.attempts) == ("succeeded", accepted)
                require(is_kept, "one accepted result", trial)
                self._ever_accepted[id] = accepted
        if world.supervisor and not world.supervisor.is_troubled:
            live = world.supervisor.scheduler
            for stored, held in [
                (sweep.record, live.sweeps[SWEEP].record),
                (sweep.trials, live.sweeps[SWEEP].trials),
                (scheduler.attempts, live.attempts),
            ]:
                require(stored == held, "the store knows all", stored, "\n", held)
        for attempt in scheduler.attempts.values():
            if attempt.abandoned and attempt.key not in self._given_up:
                self._given_up.add(attempt.key)
                self._judge_giving_up(attempt)

    def at_the_end(self):
        world = self._world
        for result in world.disk.results(SWEEP):
            job = world.jobs[result.trial]
            world.tally[f"trials {result.state}"] += 1
            require(self._is_deserved(result, job), "the right end", job, result)
            successes = sum(attempt.outcome == "succeeded" for attempt in result.history)
            require(successes == (result.state == "succeeded"), "one accepted result", result)
            if successes:
                self._judge_curve(result, job)
        self._judge_rungs()
        (record,) = world.disk.sweeps()
        has_run = (
            record.ending.stage is SweepStage.OVER and record.ending.round in self._hook_rounds
        )
        require(has_run, "hooks run", record.ending)

    def _judge_rungs(self):
        world, halving = self._world, self._world.plan.method.halving
        for trial in (
            world.disk.scheduler_state(world.now).sweeps[SWEEP].trials.values() if halving else ()
        ):
            right = [world.jobs[trial.id].loss_at(count) for count in halving.rungs]
            # A gap in the curve makes a report later than its count, and never earlier.
            is_right = all(a <= b for a, b in zip(trial.rungs, right, strict=False))
            require(is_right, "no report counts twice", trial)
            world.tally["rungs judged"] += len(trial.rungs)

    def _judge_curve(self, result, job):
        disk = self._world.disk
        attempts = disk.attempts(SWEEP, result.trial)
        stretches = rows_by_attempt(attempts, lambda attempt: disk.points(attempt.key))
        steps, digests = curve_of(result, stretches).series("digest", "step")
        require(steps == sorted(set(steps)), "no doubled steps", result.trial, steps)
        right = [digest_after(job.seed, step) for step in steps]
        require(digests == right, "the right values", job, digests)
        is_whole = steps == list(range(1, job.steps + 1))
        is_last = result.metrics.get("step") == job.steps
        require(is_whole and is_last, "the whole curve", steps, result)

    def _is_deserved(self, result, job):
        if result.state == "stalled":
            return job.mishap == "stalls" and self._world.plan.clocks.on_stall == "stop"
        if result.state == "pruned":
            return self._world.plan.method.halving and job.seed > 0  # the best one never is
        if result.state != "failed":
            return result.state == "succeeded"
        if result.reason.startswith("lost"):
            self._world.tally["trials failed, of those: lost too often"] += 1
            return result.attempts >= MAX_LOSSES_SINCE_SAVE
        on_broken = [m for m in self._world.machines.values() if m.is_broken]
        has_met_it = on_broken and any(a.node == on_broken[0].name for a in result.history)
        crashes = job.mishap == "crashes" and (job.is_always or not self._world.plan.retries)
        return result.reason.startswith("exit") and (crashes or has_met_it)

    def _judge_giving_up(self, attempt):
        world = self._world
        if attempt.stopping or attempt.outcome != f"{attempt.node} stopped answering":
            return
        machines = [m for m in world.machines.values() if m.name == attempt.node]
        silent_s = max(world.now - machine.heard_at for machine in machines)
        is_blip = (
            silent_s < world.config.timeouts.node_lost_s and attempt.key in self._slots.values()
        )
        is_our_network = self._offline[0] < world.now < self._offline[1]
        require(not (is_blip or is_our_network), "unreachable is not dead", attempt.key, silent_s)
