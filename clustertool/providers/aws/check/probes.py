"""What we assume about AWS, and how each assumption is put to the test.

A probe returns what it saw if the assumption held. Any error means that it failed, except
`Undecided`. They run in the order in which they are written, each once those that it names have
held.
"""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from clustertool.config.cloud import ON_DEMAND, SPOT
from clustertool.config.gpus import GpuRequest
from clustertool.errors import ClusterToolError
from clustertool.model.check import FAILED, OK, WARNING, Check
from clustertool.model.readiness import Readiness
from clustertool.model.text import dollars, duration
from clustertool.providers.aws.api import where
from clustertool.providers.aws.check.library import CheckedCluster
from clustertool.providers.aws.check.scratch_cluster import BUDGET_USD, LIMITS, ScratchCluster
from clustertool.providers.aws.cloud import Aws
from clustertool.providers.aws.fleet import prices
from clustertool.providers.aws.fleet.instance_types import gpu_catalogue
from clustertool.providers.aws.fleet.instances import describe_instances, look_up, read_instance
from clustertool.providers.aws.fleet.quotas import allowed_vcpus, quota_of
from clustertool.providers.aws.resources.images import find_images
from clustertool.providers.cloud import gpus
from clustertool.providers.cloud.instance import BY_API, CONSISTENT_S, CloudInstance
from clustertool.providers.cloud.tags import CLUSTER
from clustertool.util.waiting import rounds

T = TypeVar("T")

IMAGES = ("pytorch", "pytorch-2.13", "ubuntu", "ubuntu-22.04", "ubuntu-26.04", "amazon-linux")
USUAL_GPUS = ("T4", "L4", "A10G")
BALLAST_MIB = 32  # far more than the cluster itself writes to EFS
SHORT_IDLE = "10s"
STOP_S = 900  # longer than the usual idle limit, in case the short one was not applied
SWEEP = {
    "name": "check",
    "command": "bash train.sh {{x}}",
    "parameters": {"x": [2, 1]},
    "metric": {"name": "loss", "goal": "minimize"},
}
# It finds the service as the agent does.
_ASK_METADATA = """
import http.client, os, sys
url = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
if not url and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
    sys.exit("the image disables the metadata service")
def ask(method, path, *headers):
    host = (url or "169.254.169.254").split("//")[-1].strip("/")
    service = http.client.HTTPConnection(host, timeout=5)
    service.request(method, "/latest/" + path, headers=dict(headers))
    answer = service.getresponse()
    print(answer.status, end=" ")
    return answer.read().decode()
token = ask("PUT", "api/token", ("X-aws-ec2-metadata-token-ttl-seconds", "60"))
ask("GET", "meta-data/instance-id")
ask("GET", "meta-data/spot/instance-action", ("X-aws-ec2-metadata-token", token))
"""


class Undecided(ClusterToolError):
    """Something other than the assumption stood in the way."""


class Assumption(Struct, frozen=True):
    name: str
    text: str
    needs: tuple[str, ...]  # it is tried only if these held
    probe: Callable[[Probes], str]


ASSUMPTIONS: list[Assumption] = []


def _assumes(text: str, *needs: str) -> Callable[[T], T]:
    def register(probe: Any) -> Any:
        ASSUMPTIONS.append(Assumption(probe.__name__.replace("_", "-"), text, needs, probe))
        return probe

    return register


class Probes:
    def __init__(
        self, cloud: Aws, scratch: ScratchCluster, cluster: CheckedCluster, keys: dict[str, Any]
    ) -> None:
        self._cloud, self._api = cloud, cloud.api
        self._scratch, self._cluster, self._keys = scratch, cluster, keys
        self._tagged = (f"tag:{CLUSTER}", scratch.name)
        self._checks: dict[str, Check] = {}
        self._nodes: dict[str, Readiness] = {}

    @_assumes("SSM has each image alias under the name that we derive.")
    def images(self) -> str:
        missing = []
        for image in IMAGES:
            for architecture in ("x86_64", "arm64"):
                try:
                    find_images(self._api, image, [architecture], {})
                except ClusterToolError:
                    missing.append(f"{image} ({architecture})")
        _require(not missing, f"not found: {', '.join(missing)}")
        return f"{len(IMAGES)} aliases, for x86 and Arm"

    @_assumes("Our filters find the prices of spot, on-demand and gp3.")
    def prices(self) -> str:
        kind = self._keys["workers"]["instance_types"]
        spot = min(prices.spot_prices(self._api, [kind]).values(), default=None)
        full, disk = prices.on_demand_price(self._api, kind), prices.disk_price(self._api)
        seen = f"spot {dollars(spot)}, on-demand {dollars(full)}, a GB-month {dollars(disk)}"
        _require(spot and full and disk and spot <= full, seen)
        return seen

    @_assumes("Our filters find the prices of EFS and of data transfer.")
    def traffic_prices(self) -> str:
        tariff = prices.tariff(self._api, pays_for_traffic=True, pays_for_storage=True)
        seen = ", ".join(f"{k} ${usd:g}" for k, usd in asdict(tariff).items() if k != "assumed")
        _require(not tariff.assumed, f"some of these are assumed: {seen}")
        return seen

    @_assumes("Service Quotas knows our codes for the standard, G and P quotas.")
    def quotas(self) -> str:
        asked = [quota_of(kind, market) for kind in "mgp" for market in (SPOT, ON_DEMAND)]
        unknown = [quota.code for quota in asked if allowed_vcpus(self._api, quota) is None]
        _require(not unknown, f"no answer for {', '.join(unknown)}")
        return f"{len(asked)} codes"

    @_assumes("EC2 describes its GPUs under the names that `gpu` takes, such as T4.")
    def gpu_names(self) -> str:
        catalogue = gpu_catalogue(self._api)
        if not catalogue:
            raise Undecided(f"{self._api.region} lists no GPUs")
        usual = [name for name in USUAL_GPUS if gpus.sizes_for(GpuRequest(name), catalogue)]
        _require(usual, f"it lists: {gpus.listing(catalogue)}")
        return gpus.listing(catalogue)

    @_assumes("Listing an unknown instance by a filter gives nothing, and no error.")
    def unknown_ids(self) -> str:
        _require(not look_up(self._api, ["i-0123456789abcdef0"]), "it listed something")
        return ""

    @_assumes("`doctor` passes, and a dry run of our request for instances is accepted.")
    def doctor(self) -> str:
        checks = self._cluster.doctor(SWEEP)
        self._checks = {check.name: check for check in checks}
        failed = [f"{c.name}: {c.detail}" for c in checks if c.result == FAILED]
        _require(not failed, "\n".join(failed))
        warned = ", ".join(check.name for check in checks if check.result == WARNING)
        return warned and f"with warnings about: {warned}"

    @_assumes("IAM's simulator allows each action on the resource that we give it.")
    def simulator(self) -> str:
        check = self._checks.get("permissions")
        if not check or check.result == WARNING:
            raise Undecided(check.detail if check else "`doctor` did not get that far")
        _require(check.result == OK, check.detail)
        return ""

    @_assumes(
        "The master boots our user data, shows the host key that we gave it, mounts EFS, installs "
        "the supervisor and passes its status checks.",
        "doctor",
    )
    def master(self) -> str:
        self._scratch.expect_in_aws()
        try:
            self._nodes = {node.node: node for node in self._cluster.launch(on_change=self._see)}
        except ClusterToolError:
            if "master" not in self._nodes or not self._nodes["master"].pending:
                raise
        return self._ready("master")

    @_assumes("The master can start a worker with the policy that we give its role.", "master")
    def worker(self) -> str:
        return self._ready("worker-1")

    @_assumes("Instances are listed by their tags, each with its client token.", "worker")
    def listings(self) -> str:
        live = [machine for machine in self._machines() if machine.is_live]
        names = sorted(machine.name for machine in live)
        _require(names == ["master", "worker-1"], f"listed: {', '.join(names) or 'none'}")
        _require(all(machine.token for machine in live), "a client token is missing")
        return ""

    @_assumes("Spot requests are one-time, and are tagged as they are made.", "worker")
    def spot_requests(self) -> str:
        key = "SpotInstanceRequests"
        found = self._api.all("ec2:DescribeSpotInstanceRequests", key, Filters=where(self._tagged))
        kinds = [request["Type"] for request in found]
        _require(len(kinds) >= 2 and set(kinds) == {"one-time"}, f"found: {kinds}")
        return ""

    @_assumes("Each instance has one disk, which is tagged, encrypted and gp3.", "worker")
    def disks(self) -> str:
        disks = [(v["VolumeType"], v["Encrypted"]) for v in self._volumes() if v["Attachments"]]
        described = describe_instances(self._api, self._tagged)
        attached = sum(len(one.get("BlockDeviceMappings", ())) for one in described)
        _require(
            disks == [("gp3", True)] * 2 and attached == 2, f"{attached} in use; tagged {disks}"
        )
        return ""

    @_assumes(
        "The metadata service gives a token, refuses a request without one, and answers 404 "
        "while there is no spot notice.",
        "worker",
    )
    def metadata(self) -> str:
        statuses = self._run(f"python3 -c {shlex.quote(_ASK_METADATA)}", "worker-1")
        if statuses == "200 401 200":
            raise Undecided("the worker has had a spot notice")
        _require(statuses == "200 401 404", f"it answered {statuses}")
        return ""

    @_assumes("EFS takes hard links, and one node reads what another has written.", "worker")
    def storage(self) -> str:
        folder = f"cd ~/shared/{self._scratch.name}-*/"
        self._run(f"{folder} && echo shared >first && ln first second && rm first", "worker-1")
        _require(self._run(f"{folder} && cat second", "master") == "shared", "the contents differ")
        self._run(f"{folder} && head -c {BALLAST_MIB}M /dev/urandom >ballast", "master")
        return ""

    @_assumes("A sweep of two trials runs, and the right one wins.", "master")
    def sweep(self) -> str:
        results = self._cluster.submit(SWEEP).wait(CONSISTENT_S)
        _require(results.ok, "; ".join(f"{one.state} {one.reason}" for one in results))
        _require(results.best and results.best.params == {"x": 1}, "the wrong trial won")
        return ""

    @_assumes("`cost` knows the spend and the price of an hour.", "master")
    def cost(self) -> str:
        cost = self._cluster.cost()
        seen = f"{dollars(cost.spent_usd)} so far, at {dollars(cost.usd_per_hour)} an hour"
        _require(cost.usd_per_hour and 0 < (cost.spent_usd or 0) < BUDGET_USD, seen)
        return seen

    @_assumes("At its deadline a node powers off, which terminates a spot instance.", "worker")
    def deadline(self) -> str:
        worker = next(m for m in self._machines() if m.rank and m.is_live)
        # For ever, since the master moves the deadline too.
        loop = "while sleep 1; do /usr/local/sbin/clustertool-deadline 1; done"
        self._run(
            f"sudo -n setsid -f sh -c {shlex.quote(loop)} </dev/null >/dev/null 2>&1", worker.id
        )

        def ended() -> CloudInstance | None:
            found = look_up(self._api, [worker.id])
            return next((one for one in found if not one.is_live), None)

        machine = _await(ended, "it still runs", CONSISTENT_S)
        if machine.is_reclaimed:
            raise Undecided("EC2 reclaimed it first")
        seen = f"{machine.state}, as {machine.reason or 'EC2 gives no reason'}"
        _require(machine.is_ending and machine.reason != BY_API, seen)
        return seen

    @_assumes("With nothing to do, the cluster counts as idle and shuts itself down.", "master")
    def idle_shutdown(self) -> str:
        self._scratch.write(self._keys | {"limits": LIMITS | {"idle_shutdown": SHORT_IDLE}})
        # The new limit may end the cluster before `launch` has seen it ready.
        with self._scratch.open() as cluster, contextlib.suppress(ClusterToolError):
            cluster.launch(wait_for_checks=False)
        _await(lambda: all(m.is_ending for m in self._machines()), "it still runs", STOP_S)
        why = self._cluster.cost().stopped
        _require("idle" in why, f"it stopped because {why or 'its instances ended'}")
        return why

    @_assumes(
        "The master can terminate itself, and EC2 still lists it, with its tags and its end time.",
        "idle-shutdown",
    )
    def ended_instances(self) -> str:
        masters = [machine for machine in self._machines() if not machine.rank]
        _require(masters, "it is not listed")
        last = max(masters, key=lambda machine: machine.launched)
        _require(last.reason == BY_API, f"it ended as {last.reason}")
        _require(last.ended, "there is no time that we can read")
        return ""

    @_assumes("A node's NFS counters show what it writes to EFS.", "storage", "idle-shutdown")
    def traffic_meter(self) -> str:
        """Only now, as the master records its count once a minute, and at the end."""
        counted = self._cluster.cost().traffic_bytes.get("efs_written", 0) / 2**20
        seen = f"{counted:.1f} MiB counted, for {BALLAST_MIB} MiB and the cluster's own files"
        _require(counted >= BALLAST_MIB, seen)
        return seen

    @_assumes("Disks are deleted with their instances.", "idle-shutdown")
    def disks_deleted(self) -> str:
        _await(lambda: not self._volumes(), "a disk is still there", CONSISTENT_S)
        return ""

    @_assumes("A new master finds the results and the files on EFS.", "sweep", "idle-shutdown")
    def collect(self) -> str:
        results = self._scratch.results
        with self._scratch.open() as cluster, cluster.collecting(results) as unsaved:
            (best,) = cluster.sweep().fetch(best=True, output=results / "best")
        _require(not (unsaved or best.error), "; ".join([*unsaved, best.error or ""]))
        texts = [path.read_text() for path in best.folder.rglob("out.txt")]
        _require(texts == ["loss=1\n"], "the winner's file did not come")
        return ""

    @_assumes("`shutdown --delete-storage` removes all that was made, in one go.", "collect")
    def shutdown(self) -> str:
        with self._scratch.open() as cluster:
            report = cluster.shutdown(delete_storage=True, output=self._scratch.results)
        _require(report.ok, "; ".join(f"{name}: {why}" for name, why in report.leftovers.items()))
        name = self._scratch.name
        _await(lambda: not self._cloud.find_clusters(name), "it is listed", CONSISTENT_S)
        return ""

    def _see(self, node: Readiness) -> None:
        self._nodes[node.node] = node

    def _ready(self, name: str) -> str:
        node = self._nodes[name]
        if node.pending:  # EC2 has no capacity
            raise Undecided(node.stage)
        _require(node.ready, node.stage)
        return ""

    def _run(self, command: str, host: str) -> str:
        (result,) = self._cluster.run(command, host, timeout_s=120)
        said = result.stderr.strip().rpartition("\n")[2]
        _require(result.ok, result.error or f"exit {result.exit}: {said}")
        return result.stdout.strip()

    def _machines(self) -> list[CloudInstance]:
        return [read_instance(one) for one in describe_instances(self._api, self._tagged)]

    def _volumes(self) -> list[dict[str, Any]]:
        found = self._api.all("ec2:DescribeVolumes", "Volumes", Filters=where(self._tagged))
        return [volume for volume in found if volume["State"] not in ("deleting", "deleted")]


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ClusterToolError(otherwise)


def _await(look: Callable[[], T | None], otherwise: str, limit_s: float) -> T:
    for _ in rounds(limit_s, longest_pause_s=3):
        if seen := look():
            return seen
    raise ClusterToolError(f"{otherwise} after {duration(limit_s)}")
