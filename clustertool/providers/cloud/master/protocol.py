"""What `fab` asks of a supervisor on a master, beyond what it asks of any."""

from __future__ import annotations

from msgspec import Struct, field

from clustertool.model.readiness import Readiness
from clustertool.model.scaling import ScalingStatus
from clustertool.providers.cloud.fleet.state import FleetNode
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h

BY_USER = "fab shutdown is under way"


class Survey(Struct, frozen=True):
    spec: ClusterSpec = field(name="site")
    workers: list[FleetNode]
    nodes: list[Readiness]
    staged: bool
    problem: str = ""  # with the cloud, or the master's disk
    closing: str = ""  # why
    succession: str = ""  # how it stands, once the master has had a spot notice
    refusal: str = ""  # what new work is told, if it is closing. The first release gave none.
    scaling: ScalingStatus = field(default_factory=ScalingStatus)

    @property
    def closing_text(self) -> str:
        return (
            self.refusal or f"The cluster is closing, because {self.closing}. To go on: fab launch"
        )


class Closed(Struct, frozen=True):
    machines: list[CloudInstance]  # some may be too new for the listings
    is_quiet: bool
    problem: str = ""  # why it cannot stop the trials, or record how they end


class CloudDeploy(h.Deploy, tag="Deploy"):
    """With what only `launch` gives. A plain `h.Deploy` is read as one without."""

    master: CloudInstance | None = None
    spec: ClusterSpec | None = field(default=None, name="site")
    signers: tuple[str, ...] | None = ()  # whose backup a new master may take; None is anyone's


class GetSurvey(r.Message[Survey]):
    is_use: bool = False  # a command is about to use the nodes, so the cluster is not idle
    hosts: tuple[str, ...] = ()  # which, in the words of `--hosts`, so that they are not released


class Close(r.Message[Closed]):
    """Start no more instances and stop the trials. Asked again, it tells whether they have."""


MasterRequest = r.Request | CloudDeploy | GetSurvey | h.GetDeployment | h.GetRows | Close
Request = MasterRequest | h.GetBucketVersion


def closing_text(why: str, is_by_user: bool) -> str:
    if is_by_user:
        return "The cluster is being shut down. To finish that: fab shutdown. To go on: fab launch"
    return f"The cluster is shutting itself down, because {why}. In a minute or two: fab launch"
