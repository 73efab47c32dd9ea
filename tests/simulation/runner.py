"""An attempt on its node. Claims, checkpoints and clocks are the agent's code, on real files."""

import functools
import io
import json
import os
import zipfile

import msgspec

from agent import lifecycle
from agent.attempt import claims
from agent.attempt.watchdog import Watchdog, WatchdogLimits
from agent.checkpoints import resuming
from agent.checkpoints.directory import CheckpointDirectory
from agent.checkpoints.watcher import CheckpointWatcher
from agent.files import node_path
from tests.support.lab.trainee import advance

SAVE_EVERY = 3


def run_attempt(machine, record, spec):
    if not record.claim():
        return
    record.write_ticket(spec["ticket"])
    yield from machine.storage()
    os.environ["HOME"] = str(machine.home)
    lifecycle._fetch_lost_points(spec, record)
    if recalled := claims.claim_or_recall(spec, record):
        machine.world.tally["attempts recalled from their claims"] += 1
        record.write_end(recalled)
        return
    folder = node_path(spec["folder"])
    predecessors = [node_path(path) for path in spec["predecessors"]]
    with machine.world.checks.writing_in(folder, spec):
        yield from machine.storage()
        run = _Run(machine, record, spec, folder, predecessors)
        with machine.world.checks.running(machine, spec):
            end = yield from run.train()
        yield from machine.storage()
        result = {**end, "pulse": record.pulse()}
        (folder / f"result-{spec['number']}.json").write_text(json.dumps(result))
    record.write_end(end)


class _Run:
    def __init__(self, machine, record, spec, folder, predecessors):
        self._machine, self._record, self._spec, self._folder = machine, record, spec, folder
        self._world = world = machine.world
        self._job = world.jobs[spec["trial"]]
        self._pulse = {"began": world.now}
        self._watchdog = Watchdog(WatchdogLimits(**spec["limits"]), spec["metric"], world.now)
        self._step, self._digest = 0, self._job.seed
        self._is_saving = False
        self._metrics = folder / f"metrics-{spec['number']}.jsonl"
        (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        if spec["number"] > 1:
            found = resuming.resume(folder, spec["number"], "", spec["rejected"], predecessors)
            world.tally["torn checkpoints"] += sum("is incomplete" in n for n in found.notes)
            if own := found.checkpoint:
                self._pulse.update(checkpoint=own.path, stamp=own.stamp, saved_at=own.saved_at)
                self._step, self._digest = world.checks.loaded(folder / own.path, spec)
        world.checks.resumed(machine, spec, self._step)

    def train(self):
        world, watchdog, program = self._world, self._watchdog, self._program()
        self._publish()
        while not (request := self._reason_to_stop()) or self._may_finish_its_save():
            before = world.now
            yield
            if self._machine.is_hung:
                watchdog.excuse(world.now - before, world.now)
            elif (status := next(program)) is not None:
                return {"exit": status, "seconds": self._seconds(), "tail": "Error" * status}
            self._publish()
        graces = [5, 15] if request["reason"] == "moved" else [0, 0, 1, 5]  # slow where it is risky
        for _ in range(world.chance.choice(graces)):
            yield
        return {
            "exit": world.chance.choice([0, 143]),
            "stopped": True,
            "cause": request["reason"],
            "seconds": self._seconds(),
        }

    def _program(self):
        """Yields None for each step, and then its exit status."""
        job, world = self._job, self._world
        if self._machine.is_broken:
            yield 1
        while self._step < job.steps:
            yield from [None] * (job.ticks_a_step - 1)
            self._step += 1
            self._digest = advance(self._digest, self._step)
            values = {"step": self._step, "digest": self._digest, "loss": job.loss_at(self._step)}
            self._watchdog.saw_row(values, False, world.now)
            for path in (self._record.points, self._metrics):
                with open(path, "ab", buffering=0) as file:
                    file.write(
                        b"%s\n"
                        % msgspec.json.encode({"seconds": self._seconds(), "values": values})
                    )
            match job.mishap_at(self._step):
                case "crashes":
                    yield 2
                case "stalls":
                    world.tally["stalls"] += 1
                    while True:
                        yield None
            if self._step % SAVE_EVERY == 0:
                yield from self._save()
            yield None
        yield 0

    def _save(self):
        name = "ckpt.pt" if self._job.overwrites else f"step-{self._step}.pt"
        data = _checkpoint(self._step, self._digest)
        self._write(name, data[: len(data) // 2])
        self._is_saving = True
        yield None
        self._write(name, data)
        self._is_saving = False
        if self._job.overwrites:
            CheckpointWatcher(CheckpointDirectory(self._folder), 0, set, lambda note: None).look()
        self._pulse["has_saved"] = True
        self._watchdog.saw_checkpoint(self._world.now)
        self._world.checks.saved(self._spec, self._step)

    def _write(self, name, data):
        path = f"{self._folder}/checkpoints/{name}"
        with open(path, "wb") as file:
            file.write(data)
        os.utime(path, (self._world.now, self._world.now))

    def _may_finish_its_save(self):
        return self._is_saving and not self._machine.is_hung

    def _reason_to_stop(self):
        notice = self._machine.notice
        if verdict := ("noticed", notice) if notice else self._watchdog.verdict(self._world.now):
            self._record.ask_to_stop(*verdict)
        return self._record.stop_request()

    def _publish(self):
        watchdog = self._watchdog
        self._pulse.update(has_reported=watchdog.has_reported, is_under_way=watchdog.is_under_way)
        self._record.write_pulse(self._pulse)

    def _seconds(self):
        return self._world.now - self._pulse["began"]


@functools.cache
def _checkpoint(step, digest):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("state.json", json.dumps([step, digest]))
    return data.getvalue()
