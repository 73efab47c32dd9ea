"""A second cloud, in memory: what `providers/NAME/provider.py` needs at the least."""

import time

from msgspec.structs import replace

from clustertool.providers.base import Template
from clustertool.providers.cloud.base import Caller, Cloud
from clustertool.providers.cloud.errors import CloudError
from clustertool.providers.cloud.instance import BY_API, CloudInstance
from clustertool.providers.cloud.provider import CloudProvider
from clustertool.providers.cloud.secret_store import SecretStore
from clustertool.providers.cloud.spec import ClusterSpec, InstanceType, RoleSpec, Subnet
from clustertool.providers.cloud.tags import belongs_to, resource_tags, with_tags
from clustertool.providers.cloud.terms import Terms

SPOT_PRICES = {("pup", "a"): 0.1, ("pup", "b"): 0.2, ("hound", "a"): 0.3, ("hound", "b"): 0.4}


class Region:
    """What a real cloud keeps on its own side."""

    def __init__(self):
        self.instances, self.firewalls, self.secrets = {}, {}, {}
        self.refusals, self.asked = {}, []  # by type, zone and market


class Toy(Cloud):
    name = "toy"
    terms = Terms(
        cloud="Toy",
        compute="Toy Compute",
        storage="Toy Files",
        secrets="Toy Secrets",
        example_region="north",
        instance_id=r"toy-[0-9a-f-]+",
    )
    held = Region()

    def caller(self):
        return Caller("alice@toy", "1", "alice")

    def resolve(self, config, identity, count, running):
        def role(machines):
            kinds = (
                InstanceType(n, "x86_64", 2, 0, ("a", "b"), 1) for n in machines.instance_types
            )
            return RoleSpec(machines, tuple(kinds), machines.disk_gb or 10)

        return ClusterSpec(
            region=self.region,
            identity=identity,
            tags=config.cloud.tags,
            subnets=tuple(Subnet(zone, zone, public=False) for zone in "ab"),
            image=config.cloud.image,
            user="toy",
            master=role(config.master.machines),
            workers=role(config.workers.machines),
            count=count,
            disk_usd_per_gb_month=0,
            limits=config.limits,
            boot_s=config.timeouts.launch_s,
        )

    def spot_prices(self, types):
        return SPOT_PRICES

    def start_request(self, spec, offer, role, count, tags, boot):
        return {"pool": offer.pool, "count": count, "tags": tags}

    def start(self, request):
        kind, zone, market = pool = tuple(request["pool"])
        self.held.asked.append(pool)
        if pool in self.held.refusals:
            raise CloudError("Toy refused.", self.held.refusals[pool])
        started, tags = [], request["tags"]
        for index in range(request["count"]):
            id = f"toy-{request['token']}-{index}"
            facts = {"type": kind, "zone": zone, "market": market, "token": request["token"]}
            machine = CloudInstance(id=id, rank=0, state="pending", launched=time.time(), **facts)
            started += [self.held.instances.setdefault(id, [with_tags(machine, tags, index), tags])]
        return [machine for machine, _ in started]

    def list_instances(self, identity):
        return [one for one, tags in self.held.instances.values() if belongs_to(identity, tags)]

    def terminate(self, ids):
        for entry in map(self.held.instances.get, ids):
            entry[0] = replace(entry[0], state="terminated", reason=BY_API, ended=time.time())
        return dict.fromkeys(ids, "shutting-down")

    def secret_store(self, identity, tags=None):
        return Secrets(self.held.secrets.setdefault(identity.id, {}))

    def searches(self, listing):
        def search():
            for machine, tags in self.held.instances.values():
                listing.add_instance(tags, machine)
            for tags in self.held.firewalls.values():
                listing.add_free_resource(tags)

        return [search]

    def create_resources(self, config, spec, public_key, ssh_sources):
        self.held.firewalls[spec.identity.id] = resource_tags(spec.identity, spec.tags)
        return replace(spec, exports={subnet.zone: config.nfs for subnet in spec.subnets})

    def remove_resources(self, config, identity, spec, delete_storage, leftovers):
        if self.held.firewalls.pop(identity.id, None):
            leftovers.going(["the firewall"], "it is still there")


class Secrets(SecretStore):
    def __init__(self, values):
        super().__init__(Toy.terms.secrets, "toy")
        self._values = values

    def _get(self, name):
        return self._values.get(name)

    def _all(self):
        return dict(self._values)

    def _create(self, name, value):
        return self._values.setdefault(name, value) is value

    def _replace(self, name, value):
        self._values[name] = value

    def _delete(self, names):
        for name in names:
            del self._values[name]


class ToyProvider(CloudProvider):
    cloud_type = Toy
    template = Template("name: {name}\nprovider: toy\ntoy: {{region: {region}}}\n")


PROVIDER = ToyProvider
