"""One AWS account, with the knobs that tests turn."""

import json
import subprocess
import threading
from datetime import timedelta
from pathlib import Path

from moto.core.model_instances import reset_model_data
from moto.s3.models import s3_backends

from tests.cloud import iam, kms, launches, parameters  # noqa: F401 - they register handlers
from tests.cloud.environment import ACCOUNT, REGION, credentials, point_at
from tests.cloud.faults import Fault, Faults, Hook
from tests.cloud.host import TROUBLES, InstanceHost, unroutable_attempts
from tests.cloud.images import images_in
from tests.cloud.instances import KEY_REFUSED, RECLAIMED
from tests.cloud.listings import now
from tests.cloud.market import Market
from tests.cloud.network import Region


class Cloud:
    def __init__(self, server, folder, monkeypatch):
        self.boots_hosts = True
        self.caches_pip = True  # see guest/cached_pip.py
        self.lag = 2  # Describe calls that miss a new instance
        self.transition_polls = 1  # that see pending, shutting-down, creating or deleting
        self.status_polls = 2  # that see a running instance's checks initializing
        self.hold_checks = False
        self.profile_lag = 1  # launches that refuse a new instance profile
        self.page_size = 100
        self.disk_price = 0.08
        self.gb_prices = {"efs_read": 0.03, "efs_written": 0.06, "efs_month": 0.30}
        self.gb_prices |= {"zones": 0.01, "out": 0.09}
        self.trims_to_quota = True  # else a request for more is refused whole; AWS promises neither
        self.efs_bytes = 6144
        self.simulated_organisation = []  # policies that only IAM's simulator applies
        self.disk_key = kms.DiskKey()

        self.server, self.endpoint, self.folder = server, server.endpoint, folder
        self.images = {(i.alias, i.arch): i.id for i in images_in(REGION).values()}
        self.calls, self.problems = [], []
        self.lock, self.closed = threading.RLock(), False
        self.faults, self.market = Faults(), Market()
        self.user_policies, self.unpropagated = {}, {}
        self.iam = iam.fresh_backend()
        s3_backends[ACCOUNT]["global"].reset()
        self._monkeypatch = monkeypatch
        self._my_address = "203.0.113.7"
        self._regions, self._troubles, self._timers = {}, [], []
        self._unroutable = unroutable_attempts(Path("/proc/net/snmp"))
        # Two file systems, so that a mount has a device of its own, as an NFS mount has.
        for name in ("disks", "efs"):
            (folder / name).mkdir(parents=True)
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", "mode=700", name, folder / name], check=True
            )
        point_at(monkeypatch, self.endpoint)
        server.cloud = self

    def close(self):
        with self.lock:
            self.closed, self.server.cloud = True, None
            for timer in self._timers:
                timer.cancel()
            for host in self.hosts():
                host.power_off()
        subprocess.run(["umount", "--lazy", self.folder / "disks", self.folder / "efs"], check=True)
        reset_model_data()
        if unroutable_attempts(Path("/proc/net/snmp")) > self._unroutable:
            self.problems.append("the test or its children tried an address outside the lab")

    # Callers

    def act_as(self, user):
        for name, value in credentials(user).items():
            self._monkeypatch.setenv(name, value)

    def restrict(self, user, *documents):
        self.user_policies[user] = [json.loads(d) if isinstance(d, str) else d for d in documents]

    def client(self, service, region=REGION, caller="test"):
        """As `test`, it is exempt from lag, faults, throttling and the call log."""
        return self.server.client(service, region, caller)

    @property
    def my_address(self):
        return self._my_address

    @my_address.setter
    def my_address(self, address):
        with self.lock:
            self._my_address = address
            self.apply_rules()

    # Faults

    def fail(self, op, code, times=1, after=False, message="Injected by a test.", **which):
        """Without a code, the connection is dropped."""
        fault = Fault(op=op, code=code, times=times, after=after, message=message, **which)
        return self.faults.add(fault)

    def before(self, op, callback, **which):
        return self.faults.add(Hook(op=op, moment="before", callback=callback, **which))

    def after(self, op, callback, **which):
        return self.faults.add(Hook(op=op, moment="after", callback=callback, **which))

    @property
    def throttled(self):
        return self.faults.throttled

    def called(self, op):
        return [call for call in self.calls if op in (call.op, call.name)]

    # The market

    def set_capacity(self, count, type=None, zone=None, market=None):
        """How many more may be launched; None is no limit. `zone` may be a whole region."""
        self._set(self.market.capacity, (type, zone, market), count)

    def set_price(self, usd_per_hour, type=None, zone=None, market=None):
        """None is unknown."""
        self._set(self.market.prices, (type, zone, market), usd_per_hour)

    def _set(self, table, key, value):
        with self.lock:
            table.pop(key, None)  # the latest entry wins
            table[key] = value

    def price(self, type, zone=None, market="on-demand"):
        return self.market.price(type, zone, market)

    def set_quota(self, vcpus, family=None, market=None, region=None):
        keys = [
            key
            for key in self.market.quotas
            if all(
                one in (None, part) for one, part in zip((region, family, market), key, strict=True)
            )
        ]
        assert keys, f"there is no quota for {family} {market}"
        self.market.quotas.update(dict.fromkeys(keys, vcpus))

    def withdraw(self, type, zone=None):
        self.market.withdrawn.add((type, zone))

    # The network

    def subnets(self):
        """The default subnets' ids, by zone."""
        with self.lock:
            subnets = self.region().subnets().values()
        return {s["AvailabilityZone"]: s["SubnetId"] for s in subnets if s["DefaultForAz"]}

    def private_subnet(self, zone=f"{REGION}a"):
        with self.lock:
            return self.region(zone[:-1]).add_private_subnet(zone)

    def remove_default_vpc(self):
        """The VPC stays, as an ordinary one."""
        with self.lock:
            region = self.region()
            region.backend.default_vpc.is_default = False
            for id in region.subnets():
                region.backend.get_subnet(id).default_for_az = False

    def efs_folder(self, id):
        return self.folder / "efs" / id

    # Instances

    def instances(self, live=True, tags=None):
        """As DescribeInstances gives them once they have settled, oldest first."""
        with self.lock:
            return [
                instance.describe(instance.state)
                for instance in self._instances()
                if not (live and instance.state == "terminated")
                and (tags or {}).items() <= instance.tags.items()
            ]

    def host(self, id):
        host = self.instance(id).host
        assert host, f"{id} has no host, as boots_hosts was off"
        return host

    def hosts(self):
        return [instance.host for instance in self._instances() if instance.host]

    def user_data(self, id):
        return self.instance(id).launch.user_data.decode()

    def next_boots(self, trouble, times=1, tags=None):
        assert trouble in (*TROUBLES, "impaired"), trouble
        self._troubles += [(trouble, tags or {})] * times

    def give_notice(self, id, seconds=120):
        """It is reclaimed after that long. Until then, only its metadata service tells."""
        assert self.instance(id).spot_request, "only spot instances get notices"
        self.host(id).give_notice(now() + timedelta(seconds=seconds))
        self._timers.append(threading.Timer(seconds, self.reclaim, [id]))
        self._timers[-1].start()

    def reclaim(self, id):
        """At once, with or without a notice before."""
        with self.lock:
            self.instance(id).end(RECLAIMED)

    def impair(self, id, impaired=True):
        self.instance(id).impaired = impaired

    def backdate(self, id, seconds):
        self.instance(id).launched -= timedelta(seconds=seconds)

    def settle(self):
        """Let a while pass: all that is lagging or on its way arrives."""
        with self.lock:
            self.unpropagated.clear()
            for instance in self._instances():
                instance.polls_unlisted = instance.polls_initializing = 0
            for region in self._regions.values():
                for each in (
                    region.instances | region.file_systems | region.mount_targets
                ).values():
                    each.polls_in_transit = 0

    def forget_terminated(self):
        for instance in self._instances():
            instance.vanished = instance.state == "terminated"

    def leftovers(self):
        """By kind, what a fresh account lacks. Empty kinds are left out, so clean is `{}`."""
        with self.lock:
            roles = self.iam.roles.values()
            found = {
                "roles": [role.name for role in roles if "/aws-service-role/" not in role.path],
                "profiles": list(self.iam.instance_profiles),
            }
            for region in self._regions.values():
                for kind, names in self._leftovers_in(region).items():
                    found.setdefault(kind, []).extend(names)
        return {kind: names for kind, names in found.items() if names}

    def leftovers_in(self, region):
        with self.lock:
            found = self._leftovers_in(self.region(region))
        return {kind: names for kind, names in found.items() if names}

    def _leftovers_in(self, region):
        return {
            "instances": [id for id, i in region.instances.items() if i.state != "terminated"],
            "volumes": list(region.volumes),
            "spot_requests": [k for k, r in region.spot_requests.items() if r["State"] == "active"],
            "groups": [
                g["GroupName"] for g in region.groups().values() if g["GroupName"] != "default"
            ],
            "key_pairs": list(region.backend.key_pairs),
            "parameters": [name for name, versions in region.ssm._parameters.items() if versions],
            "file_systems": [id for id, each in region.file_systems.items() if not each.deleted],
            "mount_targets": [id for id, each in region.mount_targets.items() if not each.deleted],
        }

    def report(self):
        """For a test that has failed."""
        calls = "".join(f"{c.caller} {c.op} {c.error or ''}\n" for c in self.calls[-40:])
        return f"--- last calls\n{calls}" + "".join(host.report() for host in self.hosts())

    # For the handlers

    def region(self, name=REGION):
        with self.lock:
            if name not in self._regions:
                self._regions[name] = Region(self.server, name)
            return self._regions[name]

    def _instances(self):
        with self.lock:
            return [i for region in self._regions.values() for i in region.instances.values()]

    def instance(self, id):
        return {instance.id: instance for instance in self._instances()}[id]

    def knows(self, caller):
        if caller.startswith("i-"):
            return any(instance.id == caller for instance in self._instances())
        return bool(caller)

    def start(self, instance, call):
        trouble = None
        if planned := [each for each in self._troubles if each[1].items() <= instance.tags.items()]:
            self._troubles.remove(planned[0])
            trouble = planned[0][0]
        instance.impaired, instance.doomed = trouble == "impaired", trouble == "reclaimed"
        if not self.disk_key.serves(self, instance, call.caller):
            instance.end(KEY_REFUSED)
            return
        if call.exempt:  # what a test sets up has been there for a while
            instance.polls_in_transit = instance.polls_unlisted = instance.polls_initializing = 0
        if self.boots_hosts:
            instance.host = InstanceHost(self, instance, trouble)
            instance.host.boot()

    def apply_rules(self):
        for host in self.hosts():
            host.apply_rules()
