"""What `fab` asks of a supervisor on a node, beyond what it asks of any, and why it may fail to."""

from __future__ import annotations

from msgspec import Struct

from clustertool.store.cluster_state import Deployment
from clustertool.store.replica import Position
from clustertool.supervisor.client import NotLaunchedError

NOT_DEPLOYED = "The master is up, but `launch` did not get to its end. Run: fab launch"
TAKING_OVER = "A new master is taking over"  # the start of a message


class Deploy(Struct, tag=True):
    """Its files have been sent. Agents that are ready stay, unless the cluster file has changed."""

    deployment: Deployment


class GetDeployment(Struct, tag=True):
    pass


class GetRows(Struct, tag=True):
    after: Position


class GetBucketVersion(Struct, tag=True):
    url: str


Query = GetDeployment | GetRows | GetBucketVersion


class NoMasterError(NotLaunchedError):
    """It is certain that there is none."""


class NoAnswerError(NotLaunchedError):
    """There may be one, but its supervisor cannot be reached."""


class HandoverError(NoAnswerError):
    """There is none at work, but one is on its way, with no help from here."""

    def __init__(self, stage: str) -> None:
        super().__init__(f"{TAKING_OVER}: {stage}.\nSweeps go on by themselves in a few minutes.")
        self.stage = stage
