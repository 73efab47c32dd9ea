"""What can go wrong. Each fault returns False if there is nothing for it to happen to."""

from tests.simulation.cloud import RECLAIMED

KILL_POINTS = ("before a commit", "after a commit", "between two actions")


def inject(world):
    chance = world.chance
    machines = [machine for machine in world.machines.values() if machine.is_up]
    fault = chance.choice(world.faults)
    machine = chance.choice(machines) if machines else None
    seconds = chance.choice([4, 8, 12, 16, 40, 48, 60, 120])
    if machine and fault(world, machine, seconds) is not False:
        world.say(f"FAULT {fault.__name__}: {machine.name} {machine.id}, {seconds}s")
        if fault not in (supervisor_kill, lost_message):  # those count when they strike
            world.tally[fault.__name__.replace("_", " ")] += 1


def reboot(world, machine, seconds):
    world.power_off(machine)

    def boot():
        machine.is_up = machine.cut_until != float("inf")  # unless EC2 has ended it since

    world.later(seconds, boot)


def partition_of_one(world, machine, seconds):
    if machine is world.host:
        return False
    machine.cut_until = max(machine.cut_until, world.now + seconds)


def partition_of_all(world, machine, seconds):
    for other in world.machines.values():
        partition_of_one(world, other, seconds)
    world.checks.goes_offline(seconds)


def hung_mount(world, machine, seconds):
    if not world.config.shared:
        return False
    machine.hung_until = max(machine.hung_until, world.now + seconds)


def hung_file_server(world, machine, seconds):
    return False not in [hung_mount(world, other, seconds) for other in world.machines.values()]


def agent_kill(world, machine, seconds):
    is_there, machine.agent = bool(machine.agent), None
    return is_there


def runner_kill(world, machine, seconds):
    if not machine.processes:
        return False
    machine.kill(world.chance.choice(list(machine.processes)))


def lost_message(world, machine, seconds):
    kinds = ["lost request", "lost reply", *["lost reply from EC2"] * bool(world.rented)]
    world.armed.add(world.chance.choice(kinds))


def supervisor_kill(world, machine, seconds):
    world.armed.add(world.chance.choice(KILL_POINTS))


def full_disk(world, machine, seconds):
    world.disk.full_until = world.now + seconds


def laptop_sleep(world, machine, seconds):
    if world.host:
        return False
    world.asleep_until = world.now + seconds


def reclaim_with_notice(world, machine, seconds):
    if machine.notice:
        return False
    machine.notice = "terminate"
    world.later(max(seconds, 16), lambda: world.rented.cloud.end(machine.id, RECLAIMED))


def reclaim_without_notice(world, machine, seconds):
    world.rented.cloud.end(machine.id, RECLAIMED)


def stale_listings(world, machine, seconds):
    world.rented.cloud.stale_until = world.now + seconds


def no_capacity(world, machine, seconds):
    world.rented.cloud.full_until = world.now + seconds


def resize(world, machine, seconds):
    if not world.rented.master:
        return False
    world.rented.deploy(count=world.chance.randint(1, 3))


def failing_secret_store(world, machine, seconds):
    cloud = world.rented.cloud
    cloud.ledger_fails_until = max(cloud.ledger_fails_until, world.now + seconds)


ANYWHERE = (
    *(reboot, partition_of_one, partition_of_all, hung_mount, hung_file_server),
    *(agent_kill, runner_kill, lost_message, lost_message, supervisor_kill, supervisor_kill),
    full_disk,
)
ON_OWN_HOSTS = (*ANYWHERE, laptop_sleep)
ON_AWS = (*ANYWHERE, *2 * (reclaim_with_notice, reclaim_without_notice))
ON_AWS += (stale_listings, no_capacity, resize, failing_secret_store)
