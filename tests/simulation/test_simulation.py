"""The seeded simulation holds for our code, and fails for the same code with a bug planted."""

import collections
import math
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from agent.attempt import claims
from agent.checkpoints import directory, layouts
from clustertool.config.sweep_file import read_sweep
from clustertool.model.scaling import NodeUse
from clustertool.model.sweeps import AttemptEnd, EarlierRun, StopReason, Trial
from clustertool.providers.cloud.calls import Result
from clustertool.providers.cloud.fleet import health, reconciler
from clustertool.providers.cloud.master import scaling, workers
from clustertool.providers.cloud.master.backup import schedule
from clustertool.providers.cloud.master.budget import limits, spend
from clustertool.providers.cloud.master.failover import election, successor
from clustertool.scheduler import demand, retries, step, transitions
from clustertool.scheduler import events as e
from clustertool.scheduler.state import NodeState, SchedulerState
from clustertool.store.records import Store
from clustertool.supervisor import protocol as r
from tests.simulation import faults
from tests.simulation.cloud_cluster import CAN_HANG, ENDINGS
from tests.simulation.world import SCALING_SEEDS, SEARCH_SEEDS, SeedError, World, simulate
from tests.support.helpers import ROOT
from tests.support.scheduler_rig import CODE, Rig

SEEDS = range(300)


def test_the_promises_hold_through_every_kind_of_fault():
    tally = sum(map(simulate, SEEDS), collections.Counter())
    kinds = {*faults.ON_AWS, *faults.ON_OWN_HOSTS} - {faults.supervisor_kill, faults.lost_message}
    expected = {
        *(kind.__name__.replace("_", " ") for kind in kinds),
        *(f"supervisor kill {point}" for point in faults.KILL_POINTS),
        *("lost request", "lost reply", "lost reply from EC2", "torn checkpoints", "stalls"),
        *("master restored from a copy that is behind", "attempts recalled from their claims"),
        *(f"ended by {ending}" for ending in ENDINGS),
        *(f"ended with a hung {part}" for part in CAN_HANG),
    }
    assert expected - tally.keys() == set()


def test_the_promises_hold_for_searches_too():
    tally = sum(map(simulate, SEARCH_SEEDS[:100]), collections.Counter())
    expected = {
        *(f"sweeps by {name}, of the searches" for name in ("grid", "random", "bayes")),
        *("sweeps with two GPUs a trial", "trials pruned", "supervisor kill after a commit"),
        "master restored from a copy that is behind",
    }
    assert expected - tally.keys() == set()


def test_the_promises_hold_while_workers_follow_the_queue():
    tally = sum(map(simulate, SCALING_SEEDS[:50]), collections.Counter())
    expected = {
        *("workers given back", "workers that returned", "workers kept for their files"),
        *("master restored from a copy that is behind", "supervisor kill after a commit"),
    }
    assert expected - tally.keys() == set()


def test_a_store_that_was_restored_gets_the_reports_that_it_lacks():
    """Few seeds lose reports without that step, and this is one."""
    assert simulate(521)["master restored from a copy that is behind"]


def test_a_seed_replays_alike_in_another_process():
    def trace(hash_seed):
        script = "from tests.simulation.world import *\nfor n in range(15): simulate(n, True)"
        paths = os.pathsep.join([str(ROOT), str(ROOT / "remote")])
        env = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": paths}
        return subprocess.check_output([sys.executable, "-c", script], env=env, text=True)

    assert "FAULT" in (first := trace("1"))
    assert trace("2") == first


def test_a_sweep_that_could_not_be_prepared_on_hung_storage_starts_once_that_answers():
    rig = Rig(a=1)
    rig.submit(2)
    rig.send(e.StorageObserved("a", "its shared storage does not answer"))
    rig.end(AttemptEnd(fault="cannot start trials: Input/output error"))
    rig.send(e.StorageObserved("a", ""))
    assert rig.counts() == {"queued": 1, "running": 1}


def test_actions_go_to_the_node_that_was_asked_though_the_attempt_proves_to_have_run_elsewhere():
    rig = Rig(a=1, b=0)
    rig.submit(1)
    (attempt,) = rig.alive.values()
    recalled = AttemptEnd(
        exit=0, origin=EarlierRun(node="b", folder=attempt.folder, fence=attempt.fence)
    )
    one_batch = [
        e.NodeConnected("a"),
        e.SweepCancelled("s", None, StopReason.CANCELLED),
        e.AttemptEnded(attempt.key, recalled),
    ]
    actions = [a for event in one_batch for a in step.step(rig.scheduler, event, 0).actions]
    assert attempt.node == "b"
    sent = [(type(action), action.node) for action in actions if isinstance(action, e.OnAttempt)]
    assert sent == [(e.Start, "a"), (e.Stop, "a"), (e.Forget, "a")]


def test_a_cluster_that_is_done_a_second_time_is_closed_without_delay(monkeypatch):
    closed_at = []

    def run(world):
        world.rented = None
        world.disk.write(replace(world.disk.read(), nodes=world._own_hosts()))
        world.start_supervisor(on_done=lambda *_: closed_at.append(world.now))
        for hook in ("sync", "sync again"):
            keys = {"command": "x", "on_finish": [hook], "shutdown_when_done": True}
            world.supervisor.ask(r.Submit("s", read_sweep(keys).plan, CODE, {}, None, False))
            for _ in range(10):
                world._advance()

    monkeypatch.setattr(World, "run", run)
    simulate(0)
    assert len(closed_at) == 2


BUGS = {}


def bug(owner, name, breaks, seeds=SEEDS):
    """The function stands in for `owner.name`, and gets the real one as its first argument."""

    def plant(wrong):
        real = getattr(owner, name)
        BUGS[wrong.__name__] = owner, name, lambda *a, **k: wrong(real, *a, **k), breaks, seeds

    return plant


@bug(transitions, "next_state", breaks="one writer a folder")
def a_moved_trial_keeps_its_folder(real, trial, attempt, end, plan):
    return real(trial, attempt, replace(end, survivors=False), plan)


@bug(NodeState, "unused_slots", breaks="one trial a slot")
def giving_up_an_attempt_frees_its_slot(real, node):
    used = {a.places[0].slots[0] for a in node.attempts.values() if not a.abandoned}
    return [slot for slot in range(len(node.slots or ())) if slot not in used]


@bug(transitions.Transitions, "close", breaks="one accepted result")
def a_late_result_is_accepted(real, turn, attempt, node, end):
    real(turn, attempt, node, end)
    if attempt.abandoned and end.exit == 0 and not end.stopped:
        attempt.outcome = "succeeded"
        turn.record(attempt)


@bug(Store, "record", breaks="no trial is lost")
def a_return_to_the_queue_is_not_stored(real, store, changes):
    def is_return(change):
        return isinstance(change, Trial) and change.attempts and change.state == "queued"

    real(store, [change for change in changes if not is_return(change)])


@bug(step._Step, "_connect", breaks="the sweep finishes")
def a_lost_start_is_not_sent_again(real, turn, node, event):
    real(turn, node, event)
    actions = turn.outcome.actions
    actions[:] = [
        a for a in actions if not isinstance(a, e.Start) or a.attempt.key in event.tickets
    ]


@bug(SchedulerState, "is_lost", breaks="unreachable is not dead")
def a_silent_node_is_lost_at_once(real, scheduler, node, now):
    return real(scheduler, node, now + scheduler.node_lost_s)


@bug(SchedulerState, "network_works", breaks="unreachable is not dead")
def our_own_network_is_never_suspected(real, scheduler):
    return True


@bug(retries, "_after_loss", breaks="the right end")
def one_loss_fails_a_trial(real, trial, *rest):
    trial.losses_since_save += retries.MAX_LOSSES_SINCE_SAVE
    return real(trial, *rest)


@bug(step._Step, "finish_sweeps", breaks="hooks come last")
def hooks_wait_only_for_the_queue(real, turn):
    for sweep in turn.scheduler.sweeps.values():
        running, sweep.running = sweep.running, {}
        real(turn)
        sweep.running = running


@bug(claims, "claim_or_recall", breaks="no attempt starts twice")
def claims_are_ignored(real, spec, record):
    return None


@bug(directory, "is_whole", breaks="no resume from a torn checkpoint")
def every_checkpoint_is_trusted(real, *arguments):
    return True


@bug(layouts, "position_of", breaks="the newest checkpoint")
def checkpoints_are_ordered_as_text(real, path):
    return tuple(path.encode())


@bug(workers, "members_of", breaks="one writer a folder")
def an_instance_that_is_shutting_down_counts_as_dead(real, master, nodes, records, ranks, _):
    ending = frozenset(record.machine.id for record in records if record.machine.is_ending)
    return replace(real(master, nodes, records, ranks, ()), dead=ending)


@bug(health, "reason_to_dismiss", breaks="no instance leaks")
def a_second_instance_for_a_node_is_kept(real, record, holder, *rest):
    return real(record, record, *rest)


@bug(election, "masters_in", breaks="one master at a time")
def a_master_that_is_shutting_down_counts_as_gone(real, machines):
    return real(machine for machine in machines if not machine.is_ending)


@bug(limits, "take_over_ledger", breaks="the ledger comes first")
def a_new_generation_is_left_out_of_the_ledger(real, master):
    last = master.budget.ledger.generation
    real(master)
    master.budget.ledger = replace(master.budget.ledger, generation=last)


@bug(successor, "status", breaks="the ledger comes first")
def the_ledger_hears_of_a_successor_only_afterwards(real, master):
    return real(master) if master.fleet.master().machine else ""


@bug(limits, "_renew_deadlines", breaks="deadlines are renewed")
def deadlines_are_set_only_once(real, master):
    if not master.budget.deadlines:
        real(master)


@bug(spend, "rate_of", breaks="the limit holds")
def workers_are_left_out_of_the_spend(real, machine, spot):
    return 0 if machine.rank else real(machine, spot)


@bug(schedule, "ask_for_backup", breaks="the master itself stops the cluster")
def a_shutdown_waits_for_a_backup_that_hangs(real, master, limit_s, with_tables=False):
    return real(master, math.inf, with_tables)


@bug(reconciler, "dismiss_all", breaks="the master itself stops the cluster")
def the_master_is_terminated_first(real, fleet, but):
    for record in fleet.inventory.records.values():
        record.dismissed |= record.machine.id == but


@bug(scaling, "observe", breaks="nothing is lost with a worker", seeds=SCALING_SEEDS[:300])
def a_worker_that_cannot_be_looked_at_is_taken_for_unused(real, master, result):
    real(master, Result(result.action, result.value or NodeUse()))


@bug(demand, "_may_come", breaks="the sweep finishes", seeds=SCALING_SEEDS[:300])
def a_worker_that_was_given_back_is_not_counted_on(real, scheduler, node, now):
    return real(scheduler, node, now) and not node.is_released


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_and_the_seed_is_named(name, monkeypatch):
    owner, attribute, wrong, promise, seeds = BUGS[name]
    monkeypatch.setattr(owner, attribute, wrong)
    others = []
    for seed in seeds:
        try:
            simulate(seed)
        except SeedError as error:
            others.append(str(error))
            if f"{promise}:" in others[-1]:
                assert others[-1].endswith(f"make simulate ARGS='--trace {seed}'")
                print(f"{name}: seed {seed}")
                return
    pytest.fail(f"No seed broke `{promise}`. Other failures: {others[:3]}")
